"""Radau IIA of order 5. Hairer & Wanner, Solving ODEs II, section IV.8."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg.systems.stepping import LinearSolver, Matrix, factorise, linear_solver_of
from ...nonlinear.newton import Correction
from ...nonlinear.root_finders import VeryChord
from ...system.jacobian import linearise
from ...system.projection import Projection
from ...system.system import System
from ..base import Stats, direct_only
from ..stages import combined, slopes_at
from ..tableaux.implicit import ImplicitTableau, lagrange_basis, radau_tableau
from .base import most_iterations_field, root_finder_field
from .collocation import Coupled, coupled_matrix, mode_solvers, solve_by_modes
from .jacobian_reuse import JacobianCache, SolvedStages
from .runge_kutta import AbstractImplicitRungeKutta, ImplicitState, StepInputs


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
    evaluations_after_projection = (1, 2)

    @property
    def tableau(self) -> ImplicitTableau:
        return radau_tableau()

    def _factorise(
        self, system: System, jacobian: Matrix, h: Array
    ) -> tuple[LinearSolver, LinearSolver]:
        return mode_solvers(system.reduced_mass, jacobian, h)

    def _predictor(self, slopes: Array, h: Array) -> tuple[Array, Array]:
        return slopes[1:], h

    def after_projection(self, projection: Projection, state: ImplicitState) -> ImplicitState:
        slopes, h = state.predictor  # they would lead a component that has come to rest off again
        return super().after_projection(
            projection, state._replace(predictor=(projection.project_tangent(slopes), h))
        )

    def _solve_stages(
        self, inputs: StepInputs, predictor: tuple, cache: JacobianCache, wanted: Array
    ) -> SolvedStages:
        newton, a, h = inputs.system.newton, self.tableau.a[1:, 1:], inputs.h
        assert newton is not None

        def correct(k: Array) -> Correction:
            residuals, at_stages = self._evaluated(inputs, k)
            if newton.full_newton:
                linear_solver = linear_solver_of(self._coupled_matrix(inputs, at_stages))
                change, failure = (
                    linear_solver.solve(residuals.ravel()).reshape(k.shape),
                    linear_solver.failure,
                )
            else:
                change = solve_by_modes(cache.factors, residuals)
                failure = jnp.maximum(*(linear_solver.failure for linear_solver in cache.factors))
            move = h * combined(a, change)
            return Correction(
                h * residuals,
                change,
                move,
                at_stages.y + move,
                inputs.y,
                lambda move: combined(np.linalg.inv(a), move) / h,
                failure,
            )

        # Over a fixed step, which may be far too long for it, extrapolation could land anywhere.
        guess = (
            jnp.zeros_like(predictor[0])
            if newton.full_newton
            else self._extrapolated(predictor[0], predictor[1], h)
        )
        constraints = None if newton.full_newton else self._constraints(inputs, cache)
        k, outcome = newton.solve(correct, guess, inputs.y, wanted, constraints)
        renewals = outcome.iterations * int(newton.full_newton)
        stats = Stats(3 * outcome.iterations, 3 * renewals, renewals, outcome.linear_iterations)
        return SolvedStages(jnp.concatenate([inputs.slope[None], k]), outcome, stats)

    def _stage_tangents(self, inputs: StepInputs, slopes: Array, change: StepInputs) -> Array:
        _, moved, at_stages = jax.jvp(
            lambda inputs: self._evaluated(inputs, slopes[1:]), (inputs,), (change,), has_aux=True
        )
        changes = factorise(self._coupled_matrix(inputs, at_stages)).solve(moved.ravel())
        return jnp.concatenate([change.slope[None], changes.reshape(moved.shape)])

    def _evaluated(self, inputs: StepInputs, k: Array) -> tuple[Array, _AtStages]:
        """The residuals f − P k of the three stages."""
        ts = [inputs.span.at(float(c)) for c in self.tableau.c[1:]]
        stages = inputs.y[None] + inputs.h * combined(self.tableau.a[1:, 1:], k)
        values = jnp.stack(slopes_at(inputs.system, ts, list(stages)))
        return values - jax.vmap(inputs.system.mass_matvec)(k), _AtStages(
            jnp.stack(ts), stages, values
        )

    def _coupled_matrix(self, inputs: StepInputs, stages: _AtStages) -> Matrix:
        system, mass = inputs.system, inputs.system.reduced_mass

        def jacobian(at: _AtStages) -> Matrix:
            return linearise(system, at.t, inputs.span.h, at.y, at.field).jacobian

        if system.jacobian_form is None:
            return coupled_matrix(mass, lax.map(jacobian, stages), inputs.h)
        assert system.newton is not None
        jacobians = [jacobian(_AtStages(*at)) for at in zip(*stages)]
        is_algebraic = system.mass and system.mass.is_algebraic
        return Coupled(mass, jacobians, inputs.h, stages.y, system.newton, is_algebraic)

    def _extrapolated(self, slopes: Array, last_h: Array, h: Array) -> Array:
        """The slopes of the last step's collocation polynomial at this step's nodes."""
        nodes = self.tableau.c[1:]
        constant, linear, square = combined(
            np.array([p.coef for p in lagrange_basis(nodes)]).T, slopes
        )
        theta = 1 + jnp.asarray(nodes, h.dtype)[:, None] * (h / last_h)
        return constant[None] + theta * (linear[None] + theta * square[None])
