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
from ...solvers.base import Work
from ...solvers.interpolant import Interpolant
from ...solvers.warm_start import SolverState, has_form_of, resumed
from ...system.consistent_init import slope_at
from ..common.input_checks import Fault
from ..common.time import Interval
from ..common.tstops import GivenTimes
from ..controllers.base import AbstractStepSizeController, Setting
from ..events.log import Events, listed
from ..loop.loop import integrate
from ..loop.reinit import open_watch, seen_time
from ..loop.state import RUNNING, Position, Problem, Progress
from ..loop.step import straight
from ..output.dense import DenseInterpolation, dense_output
from ..output.progress import AbstractProgressMeter
from ..output.recorders import Encounter, Piece, Recording, Step
from ..output.saving import Saving, beside_start
from ..output.step_log import AttemptLog, Attempts, attempts_of
from .arguments import Resumption


class Outputs(NamedTuple):
    """The parts of a solution that have derivatives."""

    saved: list[tuple[Array, PyTree]]  # times and values, for each `SubSaveAt`
    interpolation: DenseInterpolation | None
    events: Events | None
    attempts: Attempts | None
    solver_state: SolverState | None


class Origin(NamedTuple):
    """Where the first step starts from."""

    position: Position
    slope: Array
    before: Array | None = None  # the state before any effect at the start
    cause: Array | None = None  # if that effect or a condition failed


class Plan(eqx.Module):
    setting: Setting
    problem: Problem
    savings: list[Saving]
    fault: Fault  # found in the input
    resumption: Resumption
    given_y0: Array  # which says whether the solve goes on from where an earlier one ended
    meter: AbstractProgressMeter | None
    # For adjoints that make solves of their own.
    controller: AbstractStepSizeController
    breaks: GivenTimes
    dense: bool = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    saves_solver_state: bool = eqx.field(static=True)
    schedule: Schedule = eqx.field(static=True)

    def execute(self) -> tuple[Outputs, Progress]:
        origin = self.origin()
        end, recordings = self.run(origin)
        return self.finish(origin, end.position, end.accepted, recordings), end

    def run(self, origin: Origin) -> tuple[Progress, list[Recording]]:
        return integrate(self.problem, *self.begin(origin), self.meter)

    def origin(self) -> Origin:
        problem, y0, earlier = self.problem, self.setting.y0, self.resumption
        system, solver, interval = problem.system, problem.solver, problem.interval
        stop = None if problem.stops is None else jnp.int32(1)
        position = Position(interval.start, y0, jnp.zeros_like(y0), None, stop)
        t = seen_time(problem, position)
        slope = slope_at(system, t, interval.probe, y0)
        stepper = solver.start(system, t, y0, slope)
        if earlier.solver_state is not None:
            point = interval.start.value, self.given_y0, interval.direction
            stepper = resumed(solver, stepper, earlier.solver_state, *point, earlier.made_jump)
        position = position._replace(stepper=stepper)
        if problem.conditions is None:
            return Origin(position, slope)
        opened, before = open_watch(problem, vary_like(position, y0), slope)
        return Origin(opened.position, opened.slope, before, opened.cause)

    def begin(self, origin: Origin) -> tuple[Progress, list[Recording]]:
        problem, position = self.problem, origin.position
        length, controller, evaluations = self._first_control(origin)
        status = causes.STEP_LIMIT if problem.max_steps == 0 else jnp.int32(RUNNING)
        status = jnp.where(all_finite(origin.slope), status, causes.NONFINITE_STEP)
        status = jnp.where(problem.interval.length == 0, causes.NONE, status)
        if origin.cause is not None:
            status = jnp.where(self.has_ended_by_event(position), causes.NONE, status)
            status = jnp.where(origin.cause == causes.NONE, status, origin.cause)
        zero = jnp.int32(0)
        progress = Progress(
            position=position,
            length=lax.stop_gradient(length),
            controller=controller,
            status=jnp.where(self.fault.cause == causes.NONE, status, self.fault.cause),
            attempts=zero,
            accepted=zero,
            work=Work.none_like(zero)._replace(evaluations=jnp.int32(1 + evaluations)),
        )
        return progress, [recorder.empty(self._prelude(origin)) for recorder in problem.recorders]

    def finish(
        self, origin: Origin, last: Position, accepted: Array, recordings: list[Recording]
    ) -> Outputs:
        """The outputs of a solve that got to `last`."""
        problem, prelude = self.problem, self._prelude(origin)
        system, interval, tangent = problem.system, problem.interval, prelude.piece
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
            pieces, breaks = next(remaining).entries, problem.has_breaks
            dense = dense_output(system, pieces, accepted, tangent, covered, y if breaks else None)
        if problem.conditions is not None:
            events = listed(problem.conditions, system.layout, next(remaining), prelude)
        is_logged = any(isinstance(recorder, AttemptLog) for recorder in problem.recorders)
        attempts = attempts_of(next(remaining)) if is_logged else None
        return vary_like(Outputs(saved, dense, events, attempts, self._solver_state(last)), y)

    def has_ended_by_event(self, position: Position) -> Array:
        conditions, watch = self.problem.conditions, position.watch
        if conditions is None or watch is None:
            return jnp.array(False)
        return conditions.ends(watch.hit.fired)

    def _first_control(self, origin: Origin) -> tuple[Array, PyTree, int]:
        setting, earlier = self.setting._replace(y0=origin.position.y), self.resumption
        control, state = self.problem.control, lax.stop_gradient(earlier.controller_state)
        length, history, evaluations = control.start(*lax.stop_gradient((setting, origin.slope)))
        if state is None or not control.adaptive:
            return length, history, evaluations
        if not has_form_of((state._length, state._history), (length, history)):
            raise ValueError(
                "`controller_state` is from another kind of controller, or from a solve of another "
                "precision. Pass the one that this solve goes on from, or leave it out."
            )
        if setting.dt0 is None:  # but a multistep method with no past needs a shorter step
            has_past = self.problem.solver.has_past(origin.position.stepper)
            length = jnp.where(
                has_past & (state._length > 0), control.bounded(state._length), length
            )
        return length, state._history, evaluations

    def _solver_state(self, last: Position) -> SolverState | None:
        if not self.saves_solver_state:
            return None
        heading = self.problem.interval.direction
        if last.watch is not None:  # the stepper went on to the end of the step
            heading = jnp.where(last.watch.hit.is_cut, 0, heading)
        return SolverState.of(self.problem.solver, last.stepper, last.t.value, last.y, heading)

    def _prelude(self, origin: Origin) -> Step:
        """A step of no length along the tangent at the start, with any event there."""
        (t, y0, *_, watch), h = origin.position, self.problem.interval.direction
        increment = h.astype(y0.dtype) * origin.slope
        curve = Interpolant(y0, y0 + increment, increment, straight(self.problem.solver, y0))
        encounter = None
        if watch is not None and origin.before is not None:
            encounter = Encounter(origin.before, y0, watch.hit.fired, jnp.array(False))
        return Step(Piece(t, h, curve), t, encounter)
