"""Replacing operations at any depth of a traced program."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

Path = tuple[JaxprEqn, ...]  # the calls, loops and branches around an operation, and then itself

# These hold a program of their own, yet are one operation.
_INDIVISIBLE = ("scatter", "reduce", "select_and", "pallas")


def rewritten(value: Any, change: Callable[[Path], JaxprEqn], around: Path = ()) -> Any:
    """With each operation changed; `value` itself if none is, so that shared calls stay shared."""
    if isinstance(value, Jaxpr):
        equations = [_rewritten_equation((*around, own), change) for own in value.eqns]
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if type(value).__name__ == "ClosedJaxpr":  # newer versions of JAX have merged it into `Jaxpr`
        jaxpr = rewritten(value.jaxpr, change, around)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, tuple):
        parts = [rewritten(part, change, around) for part in value]
        if not _are_same(parts, value):
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def _are_same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those))


def _rewritten_equation(path: Path, change: Callable[[Path], JaxprEqn]) -> JaxprEqn:
    equation = path[-1]
    name, params = equation.primitive.name, equation.params
    holds_programs = any(True for _ in jaxprs_in_params(params)) or name == "custom_linear_solve"
    if not holds_programs or name.startswith(_INDIVISIBLE):
        return change(path)
    new = {key: rewritten(value, change, path) for key, value in params.items()}
    return equation if _are_same(new.values(), params.values()) else equation.replace(params=new)
