"""One attempt: how far to go, and where the stepper gets."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import select
from ...errors import causes
from ...solvers.interpolant import Interpolant
from ...solvers.stepper import StepResult, StepSpan, dense_output_if_read, within
from ...system.dtypes import time_rounding
from ..common.time import Time
from ..common.tstops import limits_before, one_sided, stage_limits_before
from ..output.recorders import Segment, Step
from . import delayed, increments
from .problem import Problem
from .project import project
from .state import LoopState, StepState, TrialStep

# A step is stretched to a tstop that it misses by rounding alone, but by no more than this share.
_MOST_STRETCH = 1 / 16


def try_step(
    problem: Problem,
    loop_state: LoopState,
    running: Array,
    needs_dense_output: Callable[[Time], list[Array]],
) -> TrialStep:
    """Attempts the next step. Its dense output is worked out only if something would read it."""
    h, end, hits_tstop = next_step(problem, loop_state, running)
    if problem.delays is None:
        return _attempt(problem, loop_state, running, needs_dense_output, h, end, hits_tstop)
    current, outlook, evaluations = delayed.begin(problem, loop_state)
    tstop = next_tstop(problem, current)[0]
    outlook, h, end, hits_tstop = delayed.aimed(problem, outlook, h, end, hits_tstop, tstop)
    own = (
        delayed.seeing(problem, outlook.view.counting_from_now()),
        loop_state._replace(step_state=current),
    )
    trial = _attempt(*own, running, needs_dense_output, h, end, hits_tstop)
    return delayed.judged(problem, outlook, trial).with_evaluations(evaluations)


def _attempt(
    problem: Problem,
    loop_state: LoopState,
    running: Array,
    needs_dense_output: Callable[[Time], list[Array]],
    h: Array,
    end: Time,
    hits_tstop: Array,
) -> TrialStep:
    system, solver, current = problem.system, problem.solver, loop_state.step_state
    is_last = hits_tstop & next_tstop(problem, current)[1]
    limits = limits_before(problem.tstops, current.tstop)
    first, last = within(limits, current.t.value), within(limits, end.value)
    of_stages = stage_limits_before(problem.tstops, current.tstop)
    is_read = problem.events.locates_roots or problem.delays is not None
    if not is_read and (needs := needs_dense_output(end)):
        is_read = running & functools.reduce(jnp.logical_or, needs)
    span = StepSpan(first, current.t.offset, h, last, is_last, of_stages, is_read)

    if problem.delays is not None:
        span = delayed.counted_from(current.t, span)
    moments, chord, walk, failure = increments.over_step(problem, loop_state, h, end)
    span = span._replace(moments=moments)

    unprojected = solver.attempt(system, span, current.y, current.solver_state)
    if failure is not None:
        failure = jnp.where(failure == causes.NONE, unprojected.failure, failure)
        unprojected = unprojected._replace(failure=failure)
    if system.unseen_change is not None and unprojected.error is not None:
        check, point = lax.stop_gradient((system.unseen_change, (first, current.y, last)))
        error = jnp.maximum(jnp.abs(unprojected.error), jnp.abs(check(*point)))
        unprojected = unprojected._replace(error=error)
    moved = move(problem, current, unprojected, end)._replace(chord=chord)
    result, candidate = project(problem, span, current.y, unprojected, moved)

    dense = dense_output_if_read(solver, system, span, current.y, result)
    ends = (candidate.y, result.increment)
    if problem.events.locates_roots:  # projecting the interpolant too would move them
        ends = moved.y, unprojected.increment

    step = Step(Segment(current.t, h, Interpolant(current.y, *ends, dense[0])), end)
    return TrialStep(step, candidate, result, hits_tstop, is_last, walk).with_evaluations(dense[1])


def next_tstop(problem: Problem, step_state: StepState) -> tuple[Time, Array]:
    """The time that the next step must not pass, and whether the solve ends there."""
    tstops = problem.tstops
    if tstops is None or step_state.tstop is None:
        return problem.interval.end, jnp.array(True)
    return tstops.times.at(step_state.tstop), step_state.tstop >= tstops.last


def next_step(problem: Problem, loop_state: LoopState, running: Array) -> tuple[Array, Time, Array]:
    """The signed step to attempt, the time at which it ends, and whether that is a tstop."""
    interval, t, h_abs = problem.interval, loop_state.step_state.t, loop_state.h_abs
    tstop, _ = next_tstop(problem, loop_state.step_state)
    largest_time = jnp.maximum(jnp.abs(interval.start.value), jnp.abs(tstop.value))
    remaining = interval.distance(t, tstop)
    rounding = 2 * time_rounding(largest_time, interval.eps)  # of both ends
    hits_tstop = (h_abs >= remaining - rounding) & (h_abs >= remaining * (1 - _MOST_STRETCH))
    h = jnp.where(hits_tstop, tstop.since(t), interval.direction * h_abs)
    lands = hits_tstop
    if (chord := loop_state.step_state.chord) is not None:  # the rest of a step that an event cut
        rest = interval.distance(t, chord.end)
        resumes = (rest > 0) & (rest < remaining) & (h_abs >= rest * (1 - _MOST_STRETCH))
        h, tstop = jnp.where(resumes, chord.end.since(t), h), select(resumes, chord.end, tstop)
        lands, hits_tstop = hits_tstop | resumes, hits_tstop & ~resumes
    h = jnp.where(running, h, 0)
    return h, select(lands, tstop, t.plus(h)), hits_tstop


def move(problem: Problem, current: StepState, result: StepResult, end: Time) -> StepState:
    """Adds the increment with compensation, so that those below the spacing of `y` add up."""
    if _errs_beyond_rounding(problem):
        y, compensation = current.y + result.increment, current.compensation
    else:
        addend = result.increment + current.compensation
        y = current.y + addend
        compensation = lax.stop_gradient(addend - (y - current.y))
    return current._replace(
        t=end, y=y, compensation=compensation, solver_state=result.state_if_accepted
    )


def _errs_beyond_rounding(problem: Problem) -> bool:
    """N fixed steps of order 1 err by about 1 / N, and rounding by at most N epsilons."""
    is_double = problem.system.layout.dtype.itemsize == 8
    return is_double and not problem.controller.is_adaptive and problem.solver.order(None) == 1


def one_sided_time(problem: Problem, step_state: StepState) -> Array:
    """The time at which the next step first evaluates the field."""
    return one_sided(problem.tstops, step_state.tstop, step_state.t.value)
