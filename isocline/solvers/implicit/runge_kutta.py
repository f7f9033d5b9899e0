"""The step that all implicit Runge-Kutta methods share. A family says how to solve its stages.

The unknowns are the slopes in P k_i = f(t + c_i h, y + h Σ a_ij k_j), so nothing is divided by the
step. The slope k_0 is the last one of the step before.
"""

import abc
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import implicit_in, vary_like
from ...linalg.systems.stepping import LinearSolver, Matrix
from ...nonlinear.newton import Roundoff
from ...system.projection import Projection
from ...system.system import System
from ..base import AbstractTableauSolver
from ..stages import Stages, slopes_at
from ..stepper import StepResult, StepSpan, unless_outside
from ..tableaux.implicit import ImplicitTableau
from .base import AbstractImplicitSolver, solve_step
from .jacobian_reuse import JacobianCache, Reuse, SolvedStages


class StepInputs(NamedTuple):
    """All that the stages of a step depend on."""

    system: System
    span: StepSpan
    y: Array
    slope: Array

    @property
    def h(self) -> Array:
        return self.span.h.astype(self.y.dtype)


class ImplicitState(NamedTuple):
    slope: Array  # from the stage equation: in a stiff component, far smoother than the field
    field_value: Array
    predictor: Any  # what the family predicts its stages from
    cache: JacobianCache


class AbstractImplicitRungeKutta(AbstractTableauSolver, AbstractImplicitSolver):
    @property
    @abc.abstractmethod
    def tableau(self) -> ImplicitTableau: ...

    @abc.abstractmethod
    def _factorise(self, system: System, jacobian: Matrix, h: Array) -> tuple[LinearSolver, ...]:
        """What the iteration solves with. The first is P − hγJ."""

    @abc.abstractmethod
    def _solve_stages(
        self, inputs: StepInputs, predictor: Any, cache: JacobianCache, wanted: Array
    ) -> SolvedStages:
        """Never differentiated."""

    @abc.abstractmethod
    def _stage_tangents(self, inputs: StepInputs, slopes: Array, change: StepInputs) -> Array:
        """The change of the slopes, from their equations and with the Jacobian at each stage."""

    def _predictor(self, slopes: Array, h: Array) -> Any:
        return None

    def start(self, system: System, t: Array, y: Array, slope: Array) -> ImplicitState:
        value = system.field_at(t, y, slope)
        predictor = self._predictor(self._blank(y), jnp.ones((), y.dtype))
        cache = JacobianCache.nothing(system, functools.partial(self._factorise, system))
        return ImplicitState(slope, lax.stop_gradient(value), predictor, cache)

    def after_projection(
        self, projection: Projection, state: ImplicitState
    ) -> tuple[ImplicitState, Array]:
        value = projection.slope
        # In the other stiff components, the stage's own slope is better than the field's.
        slope = value + projection.project_tangent(state.slope - value)
        state = state._replace(slope=slope, field_value=lax.stop_gradient(value))
        return state, 1 + projection.tangent_cost

    def attempt(self, system: System, span: StepSpan, y: Array, state: ImplicitState) -> StepResult:
        inputs = StepInputs(system, span, y, state.slope)
        frozen, known = lax.stop_gradient((inputs, state))
        solved, cache = solve_step(
            *frozen[:3],
            lambda: (known.field_value, 0),
            known.cache,
            Reuse.of(system),
            functools.partial(self._solve_stages, frozen, known.predictor),
            functools.partial(self._factorise, frozen.system),
            frozen.h,
            self._blank(frozen.y),
        )
        slopes = implicit_in(self._stage_tangents, inputs, solved.slopes)
        error, end_value = self._estimate(*system.gauge.tracked((inputs, slopes)), cache.factors[0])

        k = Stages(list(slopes))
        predictor = self._predictor(solved.slopes, frozen.h)
        return StepResult(
            increment=inputs.h * k.combine(self.tableau.b),
            error=error,
            stages=k,
            state_if_accepted=ImplicitState(
                k.vectors[len(self.tableau.c) - 1],
                end_value,
                predictor,
                cache.after_step(system, Reuse.of(system), solved.newton, len(self.tableau.c) - 1),
            ),
            state_if_rejected=state._replace(cache=cache.for_later(system)),
            stats=solved.stats.with_evaluations(1 + len(self.tableau.probes)),
            failure=solved.failure,
            roundoff=self._roundoff(frozen, cache),
        )

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        return span.h.astype(y.dtype) * result.stages.combine_each(self.tableau.dense_weights), 0

    def _blank(self, y: Array) -> Array:
        return vary_like(jnp.zeros((len(self.tableau.b), y.size), y.dtype), y)

    def _roundoff(self, inputs: StepInputs, cache: JacobianCache) -> Roundoff:
        h_gamma = inputs.h * self.tableau.gamma
        return inputs.system.mass.roundoff(h_gamma, cache.jacobian, cache.factors[0], inputs.y)

    def _estimate(
        self, inputs: StepInputs, slopes: Array, linear_solver: LinearSolver
    ) -> tuple[Array, Array]:
        """The error of a step, and the field at its end.

        Solving with P − hγJ keeps the embedded estimate bounded in stiff components: Hairer &
        Wanner, (IV.8.19). But that hides how far the interpolant strays from their slow manifold,
        which its defect inside the step shows.
        """
        (system, span, y, _), h, tableau, k = inputs, inputs.h, self.tableau, Stages(list(slopes))
        ts = [span.end, *(span.at(probe.theta) for probe in tableau.probes)]
        weights = [tableau.b, *(probe.value for probe in tableau.probes)]
        at_end, *inside = slopes_at(system, ts, [y + h * k.combine(w) for w in weights])
        defects = [
            p.gain * tableau.gamma * (f - system.mass.matvec(k.combine(p.slope)))
            for p, f in zip(tableau.probes, inside)
        ]
        embedded = system.mass.matvec(k.combine(tableau.e))
        step = y, h * k.combine(tableau.b), lambda x: linear_solver.solve_inexact(x)[0]
        errors = (jnp.abs(system.gauge.error(h * x, *step)) for x in (embedded, *defects))
        error, at_end = functools.reduce(jnp.maximum, errors), lax.stop_gradient(at_end)
        return lax.optimization_barrier(unless_outside(error, at_end)), at_end
