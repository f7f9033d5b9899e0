"""Coefficients of the explicit Runge-Kutta methods."""

import dataclasses
import functools

import numpy as np

from .load import dense_weights_of, error_order_of, read_method, require


@dataclasses.dataclass(frozen=True, eq=False)
class ExplicitTableau:
    """An explicit Runge-Kutta method.

    The first `len(b)` stages make the step, and the next is the slope at its end, which the
    following step starts from. Any further ones serve only the interpolant.
    """

    order: int
    error_order: int | None
    c: np.ndarray
    a: np.ndarray
    b: np.ndarray
    e: np.ndarray | None
    dense_weights: np.ndarray  # rows by stages

    def __post_init__(self) -> None:
        require("its matrix is not strictly lower triangular", np.triu(self.a), 0)
        require("its rows do not sum to c", self.a.sum(axis=1), self.c)
        require("its weights do not sum to 1", self.b.sum(), 1)
        require("its error weights do not sum to 0", 0 if self.e is None else self.e.sum(), 0)

    @property
    def uses_end_slope(self) -> bool:
        """Whether the error estimate or the interpolant does."""
        return len(self.c) > len(self.b)

    @functools.cached_property
    def stability_limit(self) -> float:
        """Where the stability polynomial R(z) leaves [−1, 1] on the negative real axis."""
        a = self.a[: len(self.b), : len(self.b)]
        powers = [self.b @ np.linalg.matrix_power(a, k).sum(axis=1) for k in range(len(a))]
        z = np.arange(0.01, 2 * len(a) ** 2 + 1, 0.01)
        return float(z[np.argmax(np.abs(np.polyval(np.array([*powers[::-1], 1]), -z)) > 1)])


@functools.cache
def explicit_tableau(name: str) -> ExplicitTableau:
    data = read_method(name)
    # The slope at the end of the step has weight zero where the file lists it as a stage.
    stages = data["stages"] - data["fsal"]
    return ExplicitTableau(
        order=data["order"],
        error_order=error_order_of(data),
        c=np.array(data["c"]),
        a=np.array(data["A"]),
        b=np.array(data["b"][:stages]),
        e=None if data["e"] is None else np.array(data["e"]),
        dense_weights=dense_weights_of(data["B"]),
    )
