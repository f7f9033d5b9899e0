"""The linear algebra behind the solvers. It has no public names."""

__all__: list[str] = []
