"""A solve in three parts: how it begins, the loop's problem, and how its outputs are put together.

A plan holds only arrays, so an adjoint can differentiate each part in any of them.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import all_finite, select, vary_like
from ..._plumbing.schedules import Schedule
from ...errors import causes
from ...solvers.base import Stats
from ...solvers.interpolant import Interpolant
from ...solvers.warm_start import SolverState, has_form_of, resumed
from ...system.consistent_init import slope_at
from ..common.input_checks import Fault
from ..common.time import Interval
from ..common.tstops import GivenTStops
from ..controllers.base import AbstractStepSizeController, Setting
from ..events.log import Events, listed
from ..loop.loop import integrate
from ..loop.reinit import one_sided_time, open_watch
from ..loop.state import RUNNING, LoopState, Problem, StepState
from ..loop.step import zero_dense_coeffs
from ..output.dense import DenseInterpolation, dense_interpolation
from ..output.progress import AbstractProgressMeter
from ..output.recorders import EventOutcome, Recording, Segment, Step
from ..output.saving import Saving, beside_start
from ..output.step_log import AttemptLog, Attempts, attempts_of
from .arguments import WarmStart


class Outputs(NamedTuple):
    """The parts of a solution that have derivatives."""

    saved: list[tuple[Array, PyTree]]  # times and values, for each `SubSaveAt`
    interpolation: DenseInterpolation | None
    events: Events | None
    attempts: Attempts | None
    solver_state: SolverState | None


class InitialState(NamedTuple):
    """Where the first step starts from."""

    step_state: StepState
    slope: Array
    before: Array | None = None  # the state before any effect at the start
    cause: Array | None = None  # if that effect or a condition failed


class Integrator(eqx.Module):
    setting: Setting
    problem: Problem
    savings: list[Saving]
    fault: Fault  # found in the input
    warm_start: WarmStart
    given_y0: Array  # which says whether the solve goes on from where an earlier one ended
    meter: AbstractProgressMeter | None
    # For adjoints that make solves of their own.
    given_controller: AbstractStepSizeController
    given_tstops: GivenTStops
    dense: bool = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    saves_solver_state: bool = eqx.field(static=True)
    schedule: Schedule = eqx.field(static=True)

    def execute(self) -> tuple[Outputs, LoopState]:
        initial = self.initial()
        end, recordings = self.run(initial)
        return self.finish(initial, end.step_state, end.accepted, recordings), end

    def run(self, initial: InitialState) -> tuple[LoopState, list[Recording]]:
        return integrate(self.problem, *self.begin(initial), self.meter)

    def initial(self) -> InitialState:
        problem, y0, earlier = self.problem, self.setting.y0, self.warm_start
        system, solver, interval = problem.system, problem.solver, problem.interval
        tstop = None if problem.tstops is None else jnp.int32(1)
        step_state = StepState(interval.start, y0, jnp.zeros_like(y0), None, tstop)
        t = one_sided_time(problem, step_state)
        slope = slope_at(system, t, interval.probe, y0)
        solver_state = solver.start(system, t, y0, slope)
        if earlier.solver_state is not None:
            point = interval.start.value, self.given_y0, interval.direction
            solver_state = resumed(
                solver, solver_state, earlier.solver_state, *point, earlier.made_jump
            )
        step_state = step_state._replace(solver_state=solver_state)
        if problem.conditions is None:
            return InitialState(step_state, slope)
        opened, before = open_watch(problem, vary_like(step_state, y0), slope)
        return InitialState(opened.step_state, opened.slope, before, opened.cause)

    def begin(self, initial: InitialState) -> tuple[LoopState, list[Recording]]:
        problem, step_state = self.problem, initial.step_state
        h_abs, controller_state, evaluations = self._first_control(initial)
        status = causes.STEP_LIMIT if problem.max_steps == 0 else jnp.int32(RUNNING)
        status = jnp.where(all_finite(initial.slope), status, causes.NONFINITE_STEP)
        status = jnp.where(problem.interval.length == 0, causes.NONE, status)
        if initial.cause is not None:
            status = jnp.where(self.has_ended_by_event(step_state), causes.NONE, status)
            status = jnp.where(initial.cause == causes.NONE, status, initial.cause)
        zero = jnp.int32(0)
        loop_state = LoopState(
            step_state=step_state,
            h_abs=lax.stop_gradient(h_abs),
            controller_state=controller_state,
            status=jnp.where(self.fault.cause == causes.NONE, status, self.fault.cause),
            attempts=zero,
            accepted=zero,
            stats=Stats.none_like(zero)._replace(evaluations=jnp.int32(1 + evaluations)),
        )
        return loop_state, [
            recorder.empty(self._prelude(initial)) for recorder in problem.recorders
        ]

    def finish(
        self, initial: InitialState, last: StepState, accepted: Array, recordings: list[Recording]
    ) -> Outputs:
        """The outputs of a solve that got to `last`."""
        problem, prelude = self.problem, self._prelude(initial)
        system, interval, tangent = problem.system, problem.interval, prelude.segment
        # With no step between them, nothing else makes the last state depend on `t1`.
        is_instant = interval.length == 0
        t = select(is_instant, interval.end, last.t)
        y = beside_start(tangent, select(is_instant, t, interval.start))
        y = jnp.where(is_instant, y, last.y)

        remaining = iter(recordings)
        saved = [
            saving.assemble(remaining, tangent, t.value, y, accepted) for saving in self.savings
        ]
        dense, events = None, None
        if self.dense:
            covered = Interval(interval.start, t, interval.direction, interval.eps)
            segments, given_tstops = next(remaining).entries, problem.has_discontinuities
            dense = dense_interpolation(
                system, segments, accepted, tangent, covered, y if given_tstops else None
            )
        if problem.conditions is not None:
            events = listed(problem.conditions, system.layout, next(remaining), prelude)
        is_logged = any(isinstance(recorder, AttemptLog) for recorder in problem.recorders)
        attempts = attempts_of(next(remaining)) if is_logged else None
        return vary_like(Outputs(saved, dense, events, attempts, self._solver_state(last)), y)

    def has_ended_by_event(self, step_state: StepState) -> Array:
        conditions, event_state = self.problem.conditions, step_state.event_state
        if conditions is None or event_state is None:
            return jnp.array(False)
        return conditions.ends(event_state.info.fired)

    def _first_control(self, initial: InitialState) -> tuple[Array, PyTree, int]:
        setting, earlier = self.setting._replace(y0=initial.step_state.y), self.warm_start
        controller, state = self.problem.controller, lax.stop_gradient(earlier.controller_state)
        h_abs, history, evaluations = controller.start(*lax.stop_gradient((setting, initial.slope)))
        if state is None or not controller.is_adaptive:
            return h_abs, history, evaluations
        if not has_form_of((state._length, state._history), (h_abs, history)):
            raise ValueError(
                "`controller_state` is from another kind of controller, or from a solve of another "
                "precision. Pass the one that this solve goes on from, or leave it out."
            )
        if setting.dt0 is None:  # but a multistep method with no past needs a shorter step
            has_history = self.problem.solver.has_history(initial.step_state.solver_state)
            h_abs = jnp.where(
                has_history & (state._length > 0), controller.bounded(state._length), h_abs
            )
        return h_abs, state._history, evaluations

    def _solver_state(self, last: StepState) -> SolverState | None:
        if not self.saves_solver_state:
            return None
        heading = self.problem.interval.direction
        if last.event_state is not None:  # the stepper went on to the end of the step
            heading = jnp.where(last.event_state.info.is_truncated, 0, heading)
        return SolverState.of(self.problem.solver, last.solver_state, last.t.value, last.y, heading)

    def _prelude(self, initial: InitialState) -> Step:
        """A step of no length along the tangent at the start, with any event there."""
        (t, y0, *_, event_state), h = initial.step_state, self.problem.interval.direction
        increment = h.astype(y0.dtype) * initial.slope
        interpolant = Interpolant(
            y0, y0 + increment, increment, zero_dense_coeffs(self.problem.solver, y0)
        )
        event = None
        if event_state is not None and initial.before is not None:
            event = EventOutcome(initial.before, y0, event_state.info.fired, jnp.array(False))
        return Step(Segment(t, h, interpolant), t, event)
