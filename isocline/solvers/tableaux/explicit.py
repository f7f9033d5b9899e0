"""Method coefficients, read from `tableaux/` and checked as they load.

`tableaux/README.md` gives the file format and the sources.
"""

import dataclasses
import functools
import json
import math
from fractions import Fraction
from importlib import resources

import numpy as np

_CONSISTENCY_TOLERANCE = 1e-10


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


@functools.cache
def rosenbrock_tableau(name: str) -> RosenbrockTableau:
    data = read_method(name)
    b, dense_coeffs = np.array(data["b"]), _centred(data["H"], data["stages"])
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


def read_method(name: str) -> dict:
    return json.loads(
        (resources.files("isocline.solvers") / "tableaux" / f"{name}.json").read_text()
    )


def error_order_of(data: dict) -> int | None:
    embedded = data["embedded_order"]
    return None if embedded is None else min(data["order"], embedded) + 1


def dense_weights_of(weights: list[list]) -> np.ndarray:
    """The bend weights for b_i(θ) = Σ_l weights[i][l] θ^(l+1)."""
    # b_i(θ) − θ b_i = θ(1 − θ) Σ_l θ^l q_il, where q_il is minus the sum of weights[i][l + 1:].
    degree = len(weights[0])
    q = [[-sum(map(Fraction, row[k:])) for row in weights] for k in range(1, degree)]
    return _centred(q, len(weights))


def _centred(rows: list[list], stages: int) -> np.ndarray:
    """Rewrites coefficients of θ^l as those of (2θ − 1)^l, in exact arithmetic."""
    centred = np.zeros((len(rows), stages))
    for power, stage in np.ndindex(centred.shape):
        centred[power, stage] = sum(
            Fraction(row[stage]) * math.comb(k, power) / 2**k for k, row in enumerate(rows)
        )
    return centred


def require(fault: str, actual: np.ndarray | float, expected: np.ndarray | float) -> None:
    if not np.allclose(actual, expected, rtol=0, atol=_CONSISTENCY_TOLERANCE):
        raise ValueError(f"The tableau is inconsistent: {fault}.")
