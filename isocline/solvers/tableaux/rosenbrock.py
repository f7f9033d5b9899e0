"""Coefficients of the Rosenbrock methods."""

import dataclasses
import functools

import numpy as np

from .load import centred, read_method, require


@dataclasses.dataclass(frozen=True, eq=False)
class RosenbrockTableau:
    """A Rosenbrock method in the variables of Hairer & Wanner, Solving ODEs II, (IV.7.25).

    After the method's own `len(b)` stages comes one that measures the interpolant's error. A stiff
    component ends each step on its slow manifold however long the step is, so the embedded estimate
    says nothing of the interior. The defect `h f(p) − dp/dθ` of the interpolant `p` at θ = 1/2
    does: `(I − hγJ)⁻¹ γ` turns it into the distance from that manifold. Since `p` is linear in the
    stages, that is one more stage with its own rows of coefficients.

    The last row only evaluates the field at the end of the step. Its solve is not used.
    """

    order: int
    error_order: int
    gamma: float
    a: np.ndarray
    coupling: np.ndarray  # their C
    c: np.ndarray
    d: np.ndarray
    b: np.ndarray
    e: np.ndarray
    dense_weights: np.ndarray  # rows by stages

    def __post_init__(self) -> None:
        gammas = np.linalg.inv(np.eye(len(self.d)) / self.gamma - self.coupling)
        require("its matrices are not strictly lower", np.triu([self.a, self.coupling]), 0)
        require("its rows do not sum to d", gammas.sum(axis=1), self.d)
        require("its rows do not sum to c", self.a @ self.d, self.c)
        require("its weights do not sum to 1", self.b @ self.d[:-2], 1)

    @functools.cached_property
    def echo(self) -> float:
        """What a short step's interior stage shows of the start's distance from a constraint."""
        return float(np.linalg.solve(np.eye(len(self.a)) + self.a, np.ones(len(self.a)))[-2])

    @functools.cached_property
    def first_at_same_point(self) -> list[int]:
        """For each row of `a`, the first one that evaluates the field at the same point."""
        points = [(c, *a) for c, a in zip(self.c, self.a)]
        return [points.index(point) for point in points]


@functools.cache
def rosenbrock_tableau(name: str) -> RosenbrockTableau:
    data = read_method(name)
    b, dense_coeffs = np.array(data["b"]), centred(data["H"], data["stages"])
    midpoint, midpoint_slope = b / 2 + dense_coeffs[0] / 4, b + dense_coeffs[1] / 2
    return RosenbrockTableau(
        order=data["order"],
        error_order=min(data["order"], data["embedded_order"]) + 1,
        gamma=data["gamma"],
        a=np.pad(np.vstack([data["a"], midpoint, b]), ((0, 0), (0, 2))),
        coupling=np.pad(np.vstack([data["C"], -midpoint_slope]), ((0, 1), (0, 2))),
        c=np.array([*data["c"], 0.5, 1]),
        d=np.array([*data["d"], 0, data["gamma"]]),
        b=b,
        e=np.array(data["e"]),
        dense_weights=dense_coeffs,
    )
