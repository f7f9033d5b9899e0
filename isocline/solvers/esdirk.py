"""Singly diagonally implicit methods with an explicit first stage: one matrix, stage after stage.

Kennedy & Carpenter, Diagonally implicit Runge-Kutta methods for ordinary differential equations,
2016.
"""

import functools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import repeat, set_row, vary_like
from ..linalg.systems.stepping import Divisor, divisor_of, factorise
from .base import Work
from .implicit import AbstractImplicitSolver, Point, Solved, combined
from .implicit_tableau import ImplicitTableau, esdirk_tableau, lagrange_basis
from .jacobian import linearise
from .newton import Convergence, Correction
from .root_finders import VeryChord, tolerances_of
from .stages import entry

# A stage's slope is predicted from as many earlier ones as keep the weights' sizes below this sum.
_MOST_AMPLIFICATION = 6


class _DiagonallyImplicit(AbstractImplicitSolver):
    _method: ClassVar[str]

    @property
    def tableau(self) -> ImplicitTableau:
        return esdirk_tableau(self._method)

    def _matrix(self, jacobian: Array, h: Array) -> Array:
        return jnp.eye(len(jacobian), dtype=h.dtype) - h * self.tableau.gamma * jacobian

    def _factorise(self, jacobian: Array, h: Array) -> tuple[Divisor]:
        return (divisor_of(self._matrix(jacobian, h)),)

    def _solve_stages(self, point: Point, history: None, factors: tuple, wanted: Array) -> Solved:
        (system, span, y, _), h, tableau = point, point.h, self.tableau
        newton, h_gamma = system.newton, h * tableau.gamma
        assert newton is not None

        def stage(
            i: Array, carry: tuple[Array, Convergence, Array]
        ) -> tuple[Array, Convergence, Array]:
            slopes, worst, total = carry
            t = span.at(entry(tableau.c, i, span.h.dtype))
            known = y + h * combined(entry(np.tril(tableau.a, -1), i, y.dtype), slopes)

            def correct(k: Array) -> Correction:
                value, (divisor,) = system.field(t, known + h_gamma * k), factors
                if newton.is_persistent:
                    jacobian = linearise(system, t, span.h, known + h_gamma * k, value).jacobian
                    (divisor,) = self._factorise(jacobian, h)
                change = divisor.divide(value - k)
                return Correction(
                    h * (value - k),
                    change,
                    h_gamma * change,
                    known + h_gamma * (k + change),
                    known,
                    lambda move: move / h_gamma,
                )

            guess = combined(entry(_predictors(tableau), i, y.dtype), slopes)
            # A stiff slope over a long step would carry the guess far off, so that one starts at y.
            if newton.is_persistent:
                guess = (y - known) / h_gamma
            k, own = newton.solve(correct, guess, y, wanted & worst.converged)
            slopes = set_row(slopes, i, jnp.where(worst.converged, k, 0))
            worst = Convergence(own.converged, *map(jnp.maximum, own[1:], worst[1:]))
            return slopes, worst, total + own.iterations

        slopes = jnp.zeros((len(tableau.c), y.size), y.dtype).at[0].set(point.slope)
        zero = jnp.int32(0)
        start = slopes, Convergence(jnp.array(True), zero, jnp.zeros_like(h)), zero
        slopes, worst, total = repeat(1, len(tableau.c), stage, start, y)
        renewals = total if newton.is_persistent else zero
        return Solved(slopes, worst, Work(total, renewals, renewals))

    def _stage_tangents(self, point: Point, slopes: Array, change: Point) -> Array:
        tableau = self.tableau

        def stage(changes: Array, i: Array) -> tuple[Array, None]:
            def evaluated(point: Point, slopes: Array) -> tuple[Array, tuple[Array, Array]]:
                t = point.span.at(entry(tableau.c, i, point.span.h.dtype))
                y = point.y + point.h * combined(entry(tableau.a, i, point.y.dtype), slopes)
                return point.system.field(t, y), (t, y)

            value, moved, (t, y) = jax.jvp(
                evaluated, (point, slopes), (change, changes), has_aux=True
            )
            jacobian = linearise(point.system, t, point.span.h, y, value).jacobian
            return set_row(
                changes, i, factorise(self._matrix(jacobian, point.h)).solve(moved)
            ), None

        first = jnp.concatenate([change.slope[None], jnp.zeros_like(slopes[1:])])
        stages = jnp.arange(1, len(tableau.c), dtype=jnp.int32)
        return lax.scan(stage, vary_like(first, slopes), stages)[0]


@functools.cache
def _predictors(tableau: ImplicitTableau) -> np.ndarray:
    """For each stage, the weights that extend the nearest earlier slopes to its time."""
    c, weights = tableau.c, np.zeros_like(tableau.a)
    for i in range(1, len(c)):
        nearest = np.argsort(np.abs(c[:i] - c[i]), kind="stable")
        for count in range(1, min(i, 3) + 1):
            if len(set(c[nearest[:count]])) == count:
                own = [polynomial(c[i]) for polynomial in lagrange_basis(c[nearest[:count]])]
                if np.abs(own).sum() < _MOST_AMPLIFICATION:
                    weights[i, nearest[:count]] = own
    return weights


class ImplicitEuler(_DiagonallyImplicit):
    """Order 1, L-stable, with a linear interpolant."""

    root_finder: VeryChord | None = eqx.field(default=None, converter=tolerances_of)
    root_find_max_steps: int | None = eqx.field(default=None, static=True)
    _method = "implicit_euler"


class AbstractESDIRK(_DiagonallyImplicit):
    """A method with a cubic Hermite interpolant. `scan_kind` is accepted and changes nothing."""

    scan_kind: str | None = eqx.field(default=None, static=True)
    root_finder: VeryChord | None = eqx.field(default=None, converter=tolerances_of)
    root_find_max_steps: int | None = eqx.field(default=None, static=True)


class TRBDF2(AbstractESDIRK):
    """Bank et al. (1985): order 2, L-stable, with the estimate of Hosea & Shampine (1996)."""

    _method = "trbdf2"


class Kvaerno3(AbstractESDIRK):
    """Kværnø (2004): order 3(2), L-stable."""

    _method = "kvaerno3"


class Kvaerno4(AbstractESDIRK):
    """Kværnø (2004): order 4(3), L-stable. It evaluates the field 15% beyond the end of a step."""

    _method = "kvaerno4"


class Kvaerno5(AbstractESDIRK):
    """Kværnø (2004): order 5(4), L-stable. It evaluates the field 23% beyond the end of a step."""

    _method = "kvaerno5"
