"""A solve in three parts: how it begins, the loop, and how its outputs are put together.

An `Integrator` holds only arrays, so an adjoint can differentiate each part in any of them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import all_finite, select, vary_like
from ..._plumbing.schedules import Schedule
from ...errors import causes
from ...solvers.interpolant import Interpolant
from ...solvers.stepper import Stats, zero_dense_coeffs
from ...solvers.warm_start import SolverState, has_form_of, resumed
from ...system.consistent_init import slope_at
from ...system.system import System
from ..common.input_checks import Fault
from ..common.time import Interval
from ..delays.breaking_points import Position
from ..loop import delayed, increments
from ..loop.coasting import can_coast, coast_until_done
from ..loop.loop import advance, until_done
from ..loop.problem import Problem
from ..loop.state import RUNNING, InitialState, LoopState, StepState
from ..loop.step import one_sided_time
from ..output.dense import DenseInterpolation, dense_interpolation
from ..output.recorders import Recording, Segment, Step
from ..output.saving import Saving, beside_start
from ..output.step_log import Attempts, attempts_of
from .arguments import Options


class Outputs(NamedTuple):
    """The parts of a solution that have derivatives."""

    saved: list[tuple[Array, PyTree]]  # times and values, for each `SubSaveAt`
    interpolation: DenseInterpolation | None
    events: tuple | None  # their times, states and masks
    attempts: Attempts | None
    solver_state: SolverState | None


class Integrator(eqx.Module):
    problem: Problem
    savings: list[Saving]
    y0: Array  # on any constraints
    given_y0: Array  # which says whether the solve goes on from where an earlier one ended
    dt0: Array | None
    fault: Fault  # found in the input
    options: Options
    schedule: Schedule = eqx.field(static=True)
    is_compiled: bool = eqx.field(default=False, static=True)  # for the compiled route
    is_thread: bool = eqx.field(default=False, static=True)  # and there, for a GPU
    summary: Any = None  # of this very solve, if the adjoint has been given one to start from

    @property
    def system(self) -> System:
        return self.problem.system

    @property
    def interval(self) -> Interval:
        return self.problem.interval

    def with_problem(self, **changes: Any) -> "Integrator":
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **changes))

    def without_meter(self) -> "Integrator":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, meter=None))

    def execute(self) -> tuple[Outputs, LoopState]:
        initial = self.initial_state()
        end, recordings = self.run(initial)
        return self.finish(initial, end.step_state, end.accepted, recordings), end

    def initial_state(self) -> InitialState:
        problem, solver, interval, y0 = self.problem, self.problem.solver, self.interval, self.y0
        tstop = None if problem.tstops is None else jnp.int32(1)
        state = StepState(interval.start, y0, jnp.zeros_like(y0), None, tstop)
        state = state._replace(chord=increments.first_chord(problem, state))
        state = state._replace(position=problem.delays and Position.first(problem.delays))
        t = one_sided_time(problem, state)
        slope = slope_at(self.system, t, interval.probe, y0)
        own = solver.start(self.system, t, y0, slope)
        (earlier, _, made_jump) = self.options.warm_start
        if earlier is not None:
            point = interval.start.value, self.given_y0, interval.direction
            own = resumed(solver.history, own, earlier, *point, made_jump)
        initial = InitialState(state._replace(solver_state=own), slope, jnp.int32(RUNNING))
        return problem.events.init(problem, initial)

    def begin(self, initial: InitialState) -> tuple[LoopState, list[Recording]]:
        """The loop's first carry."""
        h_abs, controller_state, evaluations = self._first_step(initial)
        status = causes.STEP_LIMIT if self.problem.max_steps == 0 else jnp.int32(RUNNING)
        status = jnp.where(all_finite(initial.slope), status, causes.NONFINITE_STEP)
        status = jnp.where(self.interval.length == 0, causes.NONE, status)
        status = jnp.where(initial.status == RUNNING, status, initial.status)
        zero, start = jnp.int32(0), self._empty_step(initial)
        loop_state = LoopState(
            step_state=initial.step_state,
            h_abs=lax.stop_gradient(h_abs),
            controller_state=controller_state,
            status=jnp.where(self.fault.cause == causes.NONE, status, self.fault.cause),
            attempts=zero,
            accepted=zero,
            stats=Stats.none_like(zero)._replace(evaluations=jnp.int32(1 + evaluations)),
            walk=increments.walk_from(self.problem, initial.step_state),
            past=delayed.first_past(self.problem.delays),
        )
        return loop_state, [recorder.empty(start) for recorder in self.problem.recorders]

    def run(self, initial: InitialState) -> tuple[LoopState, list[Recording]]:
        if self.options.meter is None and can_coast(self.problem):
            return coast_until_done(self.problem, *self.begin(initial), self.is_compiled)
        turn = functools.partial(advance, self.problem)
        return until_done(self.problem, turn, *self.begin(initial), self.options.meter)

    def finish(
        self, initial: InitialState, last: StepState, accepted: Array, recordings: list[Recording]
    ) -> Outputs:
        """The outputs of a solve that got to `last`."""
        problem, interval, start = self.problem, self.interval, self._empty_step(initial)
        recorded, tangent = problem.by_name(recordings), start.segment
        # With no step between them, nothing else makes the last state depend on `t1`.
        is_instant = interval.length == 0
        t = select(is_instant, interval.end, last.t)
        y = beside_start(tangent, select(is_instant, t, interval.start))
        y = jnp.where(is_instant, y, last.y)

        saved = [
            saving.assemble(recorded, tangent, t.value, y, accepted) for saving in self.savings
        ]
        dense = None
        if self.options.dense:
            (count, segments), covered = recorded["dense"], dataclasses.replace(interval, end=t)
            final = None if problem.events.is_empty else y
            dense = dense_interpolation(self.system, segments, count, tangent, covered, final)
        events = problem.events.listed(problem, recorded, start)
        attempts = attempts_of(recorded["attempts"]) if "attempts" in recorded else None
        return vary_like(Outputs(saved, dense, events, attempts, self._solver_state(last)), y)

    def _first_step(self, initial: InitialState) -> tuple[Array, PyTree, int]:
        """As `BoundController.start`, with what an earlier solve handed over."""
        controller, state = self.problem.controller, initial.step_state
        point = lax.stop_gradient((self.system, self.interval, state.y, initial.slope))
        h_abs, history, evaluations = controller.start(*point)
        earlier = lax.stop_gradient(self.options.warm_start.controller_state)
        if earlier is None or not controller.is_adaptive:
            return h_abs, history, evaluations
        if not has_form_of((earlier._length, earlier._history), (h_abs, history)):
            raise ValueError(
                "`controller_state` is from another kind of controller, or from a solve of another "
                "precision. Pass the one that this solve goes on from, or leave it out."
            )
        if self.dt0 is None:  # but a multistep method with no past needs a shorter step
            goes_on = (earlier._length > 0) & self.problem.solver.history.is_usable(
                state.solver_state
            )
            h_abs = jnp.where(goes_on, controller.bounded(earlier._length), h_abs)
        return h_abs, earlier._history, evaluations

    def _solver_state(self, last: StepState) -> SolverState | None:
        if "solver_state" not in self.options.hands_over:
            return None
        # In a truncated step, the stepper went on to the end.
        is_truncated = self.problem.events.landing(last).is_truncated
        heading = jnp.where(is_truncated, 0, self.interval.direction)
        history = self.problem.solver.history
        return SolverState.of(history, last.solver_state, last.t.value, last.y, heading)

    def _empty_step(self, initial: InitialState) -> Step:
        """A step that ends where it starts, along the tangent there, with any event there."""
        (t, y0, *_), h = initial.step_state, self.interval.direction
        increment = h.astype(y0.dtype) * initial.slope
        line = Interpolant(
            y0, y0 + increment, increment, zero_dense_coeffs(self.problem.solver, y0)
        )
        return Step(Segment(t, h, line), t, initial.event)
