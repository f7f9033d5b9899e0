"""One attempt: how far to go, and where the stepper gets."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import select, when
from ...solvers.base import AbstractSolver, Attempt, Interior, Span, within
from ...solvers.interpolant import Interpolant
from ...system.nonnegative import at_least_zero, lifted, repaid
from ...system.projection import Cut
from ..common.time import Time
from ..common.tstops import limits_before
from ..output.recorders import Piece, Step
from .state import Position, Problem, Progress, Stride

# A step is stretched to a stop that it misses by rounding alone, and never by more than this share.
_STRETCH_ULPS = 4
_MOST_STRETCH = 1 / 16


def take_stride(
    problem: Problem,
    progress: Progress,
    running: Array,
    is_looked_into: Callable[[Time], list[Array]],
) -> Stride:
    """Attempts the next step. Its interior is worked out only if something would look there."""
    system, solver, here = problem.system, problem.solver, progress.position
    h, end, lands = plan_step(problem, progress, running)
    is_last, limits = lands & next_stop(problem, here)[1], limits_before(problem.stops, here.stop)
    first, last = within(limits, here.t.value), within(limits, end.value)
    span = Span(first, here.t.offset, h, last, is_last, limits)
    attempt = solver.attempt(system, span, here.y, here.stepper)
    there = _move(here, attempt, end)
    ends = there.y, attempt.increment
    is_searched = problem.conditions is not None and problem.conditions.has_real
    if system.nonnegative is not None:
        attempt, there = _cut_off(problem, here, attempt, there, span)
        if not is_searched:  # lifting the curve too would move its zero
            ends = there.y, attempt.increment

    inside = Interior(straight(solver, here.y), jnp.int32(0))
    compute = functools.partial(solver.interior, system, span, here.y, attempt)
    if is_searched:
        inside = compute()
    elif wishes := is_looked_into(end):
        inside = when(running & functools.reduce(jnp.logical_or, wishes), compute, inside, here.y)

    curve = Interpolant(here.y, *ends, inside.bends)
    work = attempt.work._replace(evaluations=attempt.work.evaluations + inside.evaluations)
    return Stride(Step(Piece(here.t, h, curve), end), there, attempt, work, lands, is_last)


def next_stop(problem: Problem, position: Position) -> tuple[Time, Array]:
    """The time that the next step must not pass, and whether the solve ends there."""
    stops = problem.stops
    if stops is None or position.stop is None:
        return problem.interval.end, jnp.array(True)
    return stops.times.at(position.stop), position.stop >= stops.last


def plan_step(problem: Problem, progress: Progress, running: Array) -> tuple[Array, Time, Array]:
    """The signed step to attempt, the time at which it ends, and whether that is a stop."""
    interval, t, length = problem.interval, progress.position.t, progress.length
    stop, _ = next_stop(problem, progress.position)
    largest_time = jnp.maximum(jnp.abs(interval.start.value), jnp.abs(stop.value))
    remaining = interval.distance(t, stop)
    rounding = _STRETCH_ULPS * interval.eps * largest_time
    lands = (length >= remaining - rounding) & (length >= remaining * (1 - _MOST_STRETCH))
    h = jnp.where(lands, stop.since(t), interval.direction * length)
    h = jnp.where(running, h, 0)
    return h, select(lands, stop, t.plus(h)), lands


def _move(here: Position, attempt: Attempt, end: Time) -> Position:
    """Adds the increment with compensation, so that those below the spacing of `y` add up."""
    addend = attempt.increment + here.dropped
    y = here.y + addend
    dropped = lax.stop_gradient(addend - (y - here.y))
    return here._replace(t=end, y=y, dropped=dropped, stepper=attempt.state_if_accepted)


def _cut_off(
    problem: Problem, here: Position, attempt: Attempt, there: Position, span: Span
) -> tuple[Attempt, Position]:
    """Lifts the components that must not be negative, and counts that as an error."""
    system = problem.system
    end = lax.stop_gradient(at_least_zero(there.y, system.nonnegative))
    shift = end - lax.stop_gradient(there.y)
    if attempt.error is not None:
        attempt = attempt._replace(error=jnp.maximum(jnp.abs(attempt.error), shift))
    if system.mass is not None:  # lifting would break the other equations
        return attempt, there
    cut, evaluations = Cut(system, span.end, span.h.astype(end.dtype), here.y, end, shift), 0
    if not problem.control.adaptive:
        cut, evaluations = repaid(cut)
    y, is_cut, solver = lifted(cut, there.y), jnp.any(shift > 0), problem.solver
    cut = cut._replace(y=y)
    stepper = when(is_cut, lambda: solver.after_cut(cut, there.stepper), there.stepper, y)
    always, each = solver.innermost.evaluations_after_cut
    evaluations += always * is_cut.astype(jnp.int32) + each * cut.has_run_out.sum(dtype=jnp.int32)
    attempt = attempt._replace(
        increment=attempt.increment + (y - there.y),
        work=attempt.work._replace(evaluations=attempt.work.evaluations + evaluations),
    )
    return attempt, there._replace(
        y=y, dropped=jnp.where(cut.lift > 0, 0, there.dropped), stepper=stepper
    )


def straight(solver: AbstractSolver, y: Array) -> Array:
    """The bends of a straight line."""
    return jnp.zeros((solver.interpolant_degree - 1, y.size), y.dtype)
