"""A solver from the user's own coefficients."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from .._plumbing import as_any_array, require_instance
from .base import AbstractAdaptiveSolver, AbstractSolver
from .explicit import AbstractExplicitRungeKutta
from .implicit.esdirk import AbstractESDIRK
from .tableaux.explicit import ExplicitTableau
from .tableaux.implicit import HERMITE_PROBES, ImplicitTableau
from .tableaux.load import dense_weights_of, require
from .tableaux.order_conditions import continuous_weights, hermite_weights, order_of

_HERMITE_ORDER = 3


@dataclasses.dataclass(frozen=True, init=False)
class ButcherTableau:
    """The coefficients of a Runge-Kutta method, for `runge_kutta`. See also `from_matrix`.

    Args:
        c: The times of the stages after the first, as shares of the step.
        b_sol: The weights of the stages.
        b_error: The weights of the error estimate, which sum to zero; or None.
        a_lower: For each stage after the first, the weights of the earlier ones.
        a_diagonal: For an implicit method, the weight of each stage in itself.
        a_predictor: Accepted for Diffrax programs. Predictors are derived from `c`.
        c1: The time of the first stage.
    """

    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    e: tuple[float, ...] | None

    def __init__(
        self,
        c: Any,
        b_sol: Any,
        b_error: Any,
        a_lower: Sequence,
        a_diagonal: Any = None,
        a_predictor: Any = None,
        c1: float = 0.0,
    ):
        stages = len(a_lower) + 1
        diagonal = np.zeros(stages) if a_diagonal is None else a_diagonal
        a = np.diag(_numbers(diagonal, "a_diagonal", (stages,)))
        for i, weights in enumerate(a_lower, start=1):
            a[i, :i] = _numbers(weights, f"a_lower[{i - 1}]", (i,))
        b = _numbers(b_sol, "b_sol", (stages,))
        e = np.zeros(stages) if b_error is None else _numbers(b_error, "b_error", (stages,))
        require("its rows do not sum to `c`", a.sum(1), np.r_[c1, _numbers(c, "c", (stages - 1,))])
        require("its weights do not sum to 1", b.sum(), 1)
        require("its error weights do not sum to 0", e.sum(), 0)
        object.__setattr__(self, "a", tuple(map(tuple, a.tolist())))
        object.__setattr__(self, "b", tuple(b.tolist()))
        object.__setattr__(self, "e", tuple(e.tolist()) if e.any() else None)

    @classmethod
    def from_matrix(cls, a: Any, b: Any, b_embedded: Any = None) -> "ButcherTableau":
        """From a textbook's square matrix `a`, its weights `b`, and those of an embedded method."""
        stages = max(as_any_array(b, "b").size, 1)
        b, a = _numbers(b, "b", (stages,)), _numbers(a, "a", (stages, stages))
        if np.triu(a, 1).any():
            raise ValueError("`a` must be lower triangular. For a full matrix there is `Radau5`.")
        e = None if b_embedded is None else b - _numbers(b_embedded, "b_embedded", (stages,))
        rows = [a[i, :i] for i in range(1, stages)]
        return cls(a.sum(1)[1:], b, e, rows, np.diag(a), c1=a[0, 0])

    @property
    def c(self) -> np.ndarray:
        return np.sum(self.a, axis=1)[1:]

    @property
    def b_sol(self) -> np.ndarray:
        return np.array(self.b)

    @property
    def b_error(self) -> np.ndarray:
        return np.array(self.e or np.zeros(len(self.b)))

    @property
    def a_lower(self) -> tuple[np.ndarray, ...]:
        return tuple(np.array(weights[:i]) for i, weights in enumerate(self.a) if i)

    @functools.cached_property
    def order(self) -> int:
        """The highest order whose conditions the weights meet to nine digits."""
        return order_of(np.array(self.a), np.array(self.b))

    @functools.cached_property
    def error_order(self) -> int | None:
        """The power of the step in the error estimate, if there is one."""
        if self.e is None:
            return None
        return min(self.order, order_of(np.array(self.a), np.subtract(self.b, self.e))) + 1


def runge_kutta(tableau: ButcherTableau, *, order: int | None = None) -> AbstractSolver:
    """The solver for a `tableau`. Its orders and its interpolant are worked out from that.

    An implicit method must be diagonally implicit and stiffly accurate: its weights are its last
    row. Without error weights it takes fixed steps, unless it is wrapped in `HalfSolver`.

    Args:
        tableau: The coefficients.
        order: The order that you expect. A mistyped coefficient is then an error.
    """
    require_instance(tableau, "tableau", ButcherTableau, "ButcherTableau.from_matrix(a, b)")
    if order is not None and order != tableau.order:
        raise ValueError(
            f"`order` is {order}, but the coefficients give order {tableau.order}. Look for a "
            "mistyped one, and give each to at least ten digits."
        )
    if np.diag(tableau.a).any():
        _implicit(tableau)
        return _OwnImplicit(coefficients=tableau)
    return (_OwnExplicit if tableau.e is None else _OwnEmbedded)(coefficients=tableau)


class _OwnExplicit(AbstractExplicitRungeKutta):
    coefficients: ButcherTableau = eqx.field(static=True, kw_only=True)

    @property
    def tableau(self) -> ExplicitTableau:
        return _explicit(self.coefficients)


class _OwnEmbedded(_OwnExplicit, AbstractAdaptiveSolver):
    pass


class _OwnImplicit(AbstractESDIRK):
    coefficients: ButcherTableau = eqx.field(static=True, kw_only=True)

    @property
    def tableau(self) -> ImplicitTableau:
        return _implicit(self.coefficients)

    @property
    def has_error_estimate(self) -> bool:
        return self.coefficients.e is not None


@functools.cache
def _explicit(given: ButcherTableau) -> ExplicitTableau:
    a, b, e = np.array(given.a), given.b_sol, given.b_error
    if not np.allclose(a[-1], b, rtol=0, atol=1e-14):  # append the slope at the end of the step
        a, b, e = np.pad(np.vstack([a, b]), ((0, 0), (0, 1))), np.r_[b, 0], np.r_[e, 0]
    best = (continuous_weights(a, b, order) for order in range(given.order, _HERMITE_ORDER, -1))
    dense = next((weights for weights in best if weights is not None), hermite_weights(b))
    return ExplicitTableau(
        given.order,
        given.error_order,
        np.r_[a.sum(1)[:-1], 1],
        a,
        b[:-1],
        e if given.e else None,
        dense_weights_of(dense.tolist()),
    )


@functools.cache
def _implicit(given: ButcherTableau) -> ImplicitTableau:
    a, e = np.array(given.a), given.b_error
    if not np.allclose(a[-1], given.b, rtol=0, atol=1e-14) or np.any(np.diag(a)[1:] <= 0):
        raise ValueError(
            "An implicit `tableau` must have its weights as its last row, and a positive diagonal "
            "after the first stage."
        )
    if a[0, 0]:  # prepend the slope at the start of the step
        a, e = np.pad(a, ((1, 0), (1, 0))), np.r_[0, e]
    dense_coeffs = dense_weights_of(hermite_weights(a[-1]).tolist())
    error_order, c = given.error_order or given.order, np.r_[a.sum(1)[:-1], 1]
    return ImplicitTableau(
        given.order, error_order, float(a[-1, -1]), c, a, a[-1], e, dense_coeffs, HERMITE_PROBES
    )


def _numbers(given: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(given, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite real numbers of shape {shape}, not {given!r}.")
    return array
