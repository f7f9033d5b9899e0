"""Radau IIA of order 5. Hairer & Wanner, Solving ODEs II, section IV.8."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg.systems.stepping import Divisor, Matrix, divisor_of, factorise
from ...nonlinear.newton import Correction
from ...nonlinear.root_finders import VeryChord
from ...system.jacobian import linearise
from ...system.projection import Cut
from ...system.system import System
from ..base import Work, direct_only
from ..stages import combined, slopes_at
from ..tableaux.implicit import ImplicitTableau, lagrange_basis, radau_tableau
from .base import most_iterations_field, root_finder_field
from .collocation import Coupled, coupled_matrix, divide_by_modes, mode_divisors
from .jacobian_reuse import Kept, Solved
from .runge_kutta import AbstractImplicitRungeKutta, Point, State


class _AtStages(NamedTuple):
    t: Array
    y: Array
    field: Array


class Radau5(AbstractImplicitRungeKutta):
    """Radau IIA: order 5(3), L-stable, with a cubic interpolant. For tight tolerances."""

    root_finder: VeryChord | None = root_finder_field()
    root_find_max_steps: int | None = most_iterations_field()
    linear_solver: None = eqx.field(default=None, converter=direct_only, kw_only=True)
    takes_mass_matrix = True
    evaluations_after_cut = (1, 2)

    @property
    def tableau(self) -> ImplicitTableau:
        return radau_tableau()

    def _factorise(self, system: System, jacobian: Matrix, h: Array) -> tuple[Divisor, Divisor]:
        return mode_divisors(system.projector, jacobian, h)

    def _history(self, slopes: Array, h: Array) -> tuple[Array, Array]:
        return slopes[1:], h

    def after_cut(self, cut: Cut, state: State) -> State:
        slopes, h = state.history  # they would lead a component that has come to rest off again
        return super().after_cut(cut, state._replace(history=(cut.drained(slopes), h)))

    def _solve_stages(self, point: Point, history: tuple, kept: Kept, wanted: Array) -> Solved:
        newton, a, h = point.system.newton, self.tableau.a[1:, 1:], point.h
        assert newton is not None

        def correct(k: Array) -> Correction:
            residuals, at_stages = self._evaluated(point, k)
            if newton.is_persistent:
                divisor = divisor_of(self._coupled_matrix(point, at_stages))
                change, failure = (
                    divisor.divide(residuals.ravel()).reshape(k.shape),
                    divisor.failure,
                )
            else:
                change = divide_by_modes(kept.factors, residuals)
                failure = jnp.maximum(*(divisor.failure for divisor in kept.factors))
            move = h * combined(a, change)
            return Correction(
                h * residuals,
                change,
                move,
                at_stages.y + move,
                point.y,
                lambda move: combined(np.linalg.inv(a), move) / h,
                failure,
            )

        # Over a fixed step, which may be far too long for it, extrapolation could land anywhere.
        guess = (
            jnp.zeros_like(history[0])
            if newton.is_persistent
            else self._extrapolated(history[0], history[1], h)
        )
        constraints = None if newton.is_persistent else self._constraints(point, kept)
        k, outcome = newton.solve(correct, guess, point.y, wanted, constraints)
        renewals = outcome.iterations * int(newton.is_persistent)
        work = Work(3 * outcome.iterations, 3 * renewals, renewals, outcome.linear_iterations)
        return Solved(jnp.concatenate([point.slope[None], k]), outcome, work)

    def _stage_tangents(self, point: Point, slopes: Array, change: Point) -> Array:
        _, moved, at_stages = jax.jvp(
            lambda point: self._evaluated(point, slopes[1:]), (point,), (change,), has_aux=True
        )
        changes = factorise(self._coupled_matrix(point, at_stages)).solve(moved.ravel())
        return jnp.concatenate([change.slope[None], changes.reshape(moved.shape)])

    def _evaluated(self, point: Point, k: Array) -> tuple[Array, _AtStages]:
        """The residuals f − P k of the three stages."""
        ts = [point.span.at(float(c)) for c in self.tableau.c[1:]]
        stages = point.y[None] + point.h * combined(self.tableau.a[1:, 1:], k)
        values = jnp.stack(slopes_at(point.system, ts, list(stages)))
        return values - jax.vmap(point.system.times_mass)(k), _AtStages(
            jnp.stack(ts), stages, values
        )

    def _coupled_matrix(self, point: Point, stages: _AtStages) -> Matrix:
        system, mass = point.system, point.system.projector

        def jacobian(at: _AtStages) -> Matrix:
            return linearise(system, at.t, point.span.h, at.y, at.field).jacobian

        if system.algebra is None:
            return coupled_matrix(mass, lax.map(jacobian, stages), point.h)
        assert system.newton is not None
        jacobians = [jacobian(_AtStages(*at)) for at in zip(*stages)]
        is_algebraic = system.mass and system.mass.is_algebraic
        return Coupled(mass, jacobians, point.h, stages.y, system.newton, is_algebraic)

    def _extrapolated(self, slopes: Array, last_h: Array, h: Array) -> Array:
        """The slopes of the last step's collocation polynomial at this step's nodes."""
        nodes = self.tableau.c[1:]
        constant, linear, square = combined(
            np.array([p.coef for p in lagrange_basis(nodes)]).T, slopes
        )
        theta = 1 + jnp.asarray(nodes, h.dtype)[:, None] * (h / last_h)
        return constant[None] + theta * (linear[None] + theta * square[None])
