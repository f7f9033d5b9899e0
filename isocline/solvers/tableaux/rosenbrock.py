"""Coefficients of the Rosenbrock methods."""

import dataclasses
import functools

import numpy as np

from .load import centred, read_method, require
from .order_conditions import order_of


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
    c: np.ndarray  # their α_i
    d: np.ndarray  # their γ_i
    b: np.ndarray  # their m
    e: np.ndarray
    dense_weights: np.ndarray  # rows by stages

    @functools.cached_property
    def residual_weight(self) -> float:
        """In a DAE: the multiple of the start's constraint residual that the extra stage holds.

        That is its value in the limit of a short step, so no shorter step would remove it.
        """
        return float(np.linalg.solve(np.eye(len(self.a)) + self.a, np.ones(len(self.a)))[-2])

    @functools.cached_property
    def first_at_same_point(self) -> list[int]:
        """For each row of `a`, the first one that evaluates the field at the same point."""
        points = [(c, *a) for c, a in zip(self.c, self.a)]
        return [points.index(point) for point in points]


@functools.cache
def rosenbrock_tableau(name: str) -> RosenbrockTableau:
    data = read_method(name)
    try:
        check_rosenbrock(data)
    except ValueError as error:
        error.add_note(f"See `{name}.json`, and the README beside it.")
        raise
    b, dense_coeffs = np.array(data["b"]), centred(data["H"], data["stages"])
    midpoint, midpoint_slope = b / 2 + dense_coeffs[0] / 4, b + dense_coeffs[1:2].sum(axis=0) / 2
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


def check_rosenbrock(data: dict) -> None:
    """Raises unless the contents of a file are a stiffly accurate method of the orders stated."""
    s, rows = data["stages"], max(len(data["H"]), 1)
    shapes = {"a": (s, s), "C": (s, s), "H": (rows, s)} | dict.fromkeys("cdbe", (s,))
    for key, shape in shapes.items():
        require(f"`{key}` does not have the shape {shape}", np.shape(data[key]) == shape, True)
    a, coupling, dense, c, d, b, e = (np.array(data[key], float) for key in shapes)
    require("`a` or `C` is not strictly lower triangular", np.triu([a, coupling]), 0)
    # Back to the variables of (IV.7.4), in which the order conditions are written.
    gammas = np.linalg.inv(np.eye(s) / data["gamma"] - coupling)
    require("`d` does not follow from `C` and `gamma`", gammas.sum(axis=1), d)
    require("`c` does not follow from `a` and `d`", a @ d, c)

    def order(weights: np.ndarray, theta: float = 1) -> int:
        return order_of(a @ gammas, weights @ gammas, gammas, theta)

    inside = [
        order(theta * b + theta * (1 - theta) * theta ** np.arange(rows) @ dense, theta)
        for theta in np.linspace(0, 1, rows + 2)[1:-1]
    ]
    found = {"order": order(b), "embedded_order": order(b - e), "dense_order": min(inside)}
    for key, value in found.items():
        require(f"its `{key}` is {data[key]}, but its coefficients give {value}", value, data[key])
    # The estimate in `stale_jacobian.py` takes the last stage for a Newton correction at the end.
    require("it is not stiffly accurate", np.r_[a[-1, :-1], 1, c[-1]], np.r_[b, 1])
