"""What can end an accepted step other than its length: a stop, a jump or an event."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import row, select, this_member, when
from ...errors import causes
from ..common.time import Interval, Time
from ..controllers.base import Verdict
from ..events.conditions import any_of
from ..events.first_event import sight
from ..events.root_finding import glance
from ..events.sensitivity import cut
from ..events.state import Hit
from ..output.recorders import Encounter, Reach, Step
from .acceptance import shortest_step
from .reinit import Restart, can_restart, restart, seen_time, watch_after
from .state import Position, Problem, Progress, Stride
from .step import next_stop

# A step that a stop cut below this share of its length says nothing about the next.
_SLIVER = 0.25


class _Outcome(NamedTuple):
    there: Position
    before: Array  # the state before any effect
    stands: Array  # false if the step is rejected after all
    length: Array  # of the next attempt
    cause: Array
    evaluations: Array


def meet_breaks(
    problem: Problem, progress: Progress, stride: Stride, verdict: Verdict, running: Array
) -> tuple[Stride, Verdict]:
    """The attempt and its verdict, once stops and events have had their say."""
    here, accept = progress.position, running & verdict.accept
    there = _past_stop(problem, stride, stride.lands)
    verdict = _beside_stops(problem, progress, stride, verdict, there)
    length = verdict.length
    is_eventful = _is_jump(problem, here, stride.lands)
    if problem.conditions is not None:
        there, is_quiet = _glanced_at(problem, stride.step, there)
        is_eventful |= ~is_quiet

    def attend() -> _Outcome:
        return _attend(problem, progress, stride, length, this_member(accept & is_eventful))

    outcome = _Outcome(
        there, there.y, jnp.array(True), length, jnp.asarray(causes.NONE), jnp.int32(0)
    )
    if problem.conditions is not None or can_restart(problem):
        outcome = when(accept & is_eventful, attend, outcome, there.y)
    has_failed = outcome.cause != causes.NONE
    stride = _ended(problem, stride, outcome.there, outcome.before)
    return stride._replace(
        work=stride.work._replace(evaluations=stride.work.evaluations + outcome.evaluations),
        is_last=stride.is_last & ~has_failed,
    ), Verdict(
        verdict.accept & outcome.stands,
        outcome.length,
        select(outcome.stands, verdict.state, progress.controller),
        jnp.where(has_failed, outcome.cause, verdict.cause),
    )


def repeat_break(
    problem: Problem, here: Position, stride: Stride, hit: Hit | None, theta: Array | None
) -> Stride:
    """The accepted `stride`, ended as it is known to have been. This is what is differentiated."""
    met, restarted = _arrive(problem, here, stride, hit, theta)
    there = restarted.position
    if there.watch is not None and hit is not None:
        there = there._replace(watch=there.watch._replace(hit=hit))
    return _ended(problem, stride, there, met.y)


def reach_of(problem: Problem, position: Position, steps: Array, is_last: Array) -> Reach:
    """Saves at the time of an effect wait for the next step, and an event's own time is saved."""
    t, watch, interval = position.t, position.watch, problem.interval
    if problem.conditions is None or watch is None:
        return Reach(t, steps)
    slack = jnp.maximum(interval.slack(t.value), jnp.finfo(t.value.dtype).tiny)
    shift = jnp.where(
        is_last, slack, jnp.where(problem.conditions.acts(watch.hit.fired), -slack, 0)
    )
    return Reach(Time(t.value, t.offset + interval.direction * shift), steps, watch.events)


def ended_at_jump(problem: Problem, end: Progress) -> Array:
    """Whether a solve that goes on from `end` starts at an effect, or at a jump of the field."""
    last, conditions = end.position, problem.conditions
    has_jumped = _is_jump(
        problem, last, problem.interval.distance(last.t, problem.interval.end) == 0
    )
    if conditions is None or last.watch is None:
        return has_jumped
    return has_jumped | conditions.acts(last.watch.hit.fired)


def _past_stop(problem: Problem, stride: Stride, has_landed: Array) -> Position:
    there = stride.there
    if there.stop is None:
        return there
    return there._replace(stop=there.stop + (has_landed & ~stride.is_last).astype(jnp.int32))


def _is_jump(problem: Problem, here: Position, has_landed: Array) -> Array:
    stops = problem.stops
    if stops is None or stops.is_jump is None or here.stop is None:
        return jnp.array(False)
    return has_landed & row(stops.is_jump, here.stop)


def _beside_stops(
    problem: Problem, progress: Progress, stride: Stride, verdict: Verdict, there: Position
) -> Verdict:
    """The verdict, such that a step cut short by a stop does not hold back the later ones."""
    if problem.stops is None or not problem.control.adaptive:
        return verdict
    if problem.solver.is_multistep:  # it recovers slowly from a sliver, so it leaves none
        remaining = problem.interval.distance(there.t, next_stop(problem, there)[0])
        halves = verdict.accept & (verdict.length < remaining) & (remaining < 2 * verdict.length)
        length = jnp.where(halves, remaining / 2, verdict.length)
        return verdict._replace(length=lax.stop_gradient(length))
    is_sliver = jnp.abs(stride.step.piece.h) < _SLIVER * progress.length
    unchanged = verdict._replace(length=progress.length, state=progress.controller)
    return select(verdict.accept & is_sliver, unchanged, verdict)


def _glanced_at(problem: Problem, step: Step, there: Position) -> tuple[Position, Array]:
    """`there` with its watch if nothing happens in the step, and whether that is certain."""
    conditions, step, watch = lax.stop_gradient((problem.conditions, step, there.watch))
    assert conditions is not None and watch is not None
    is_quiet = jnp.array(True)
    if conditions.has_real:
        watch, is_quiet = glance(conditions, step, watch)
    is_quiet &= ~any_of(conditions.boolean(step.end.value, step.piece.curve.y1))
    if can_restart(problem):
        is_quiet &= ~watch.pending.any()
    watch = watch._replace(hit=Hit.at_end(conditions.nothing()))
    return there._replace(watch=watch), is_quiet


def _attend(
    problem: Problem, progress: Progress, stride: Stride, length: Array, wanted: Array
) -> _Outcome:
    here, conditions = progress.position, problem.conditions
    if conditions is None:
        met, restarted = _arrive(problem, here, stride, None, None, wanted)
        there, stands, cause = restarted.position, jnp.array(True), restarted.cause
        length = _after_restart(problem, restarted, length)
    else:
        seen = sight(*lax.stop_gradient((problem, here, stride.step)), stride.lands, wanted)
        stands = seen.stands
        met, restarted = _arrive(problem, here, stride, seen.hit, seen.theta, wanted & stands)
        watch = watch_after(problem, here, met, restarted, seen.hit, seen.bearing, seen.touched)
        watch = watch._replace(horizon=seen.horizon)
        there = restarted.position._replace(watch=watch)

        is_full = conditions.is_limited & (watch.events > conditions.capacity)
        cause = jnp.where(is_full, causes.EVENT_LIMIT, restarted.cause)
        is_nan = jnp.any(jnp.isnan(watch.bearing.values)) & (cause == causes.NONE)
        cause = jnp.where(stands, jnp.where(is_nan, causes.NONFINITE_CONDITION, cause), causes.NONE)
        cause = jnp.where(seen.cause == causes.NONE, cause, seen.cause)
        if problem.control.adaptive:  # steps need not outgrow the spacing of the events
            length = jnp.where(seen.hit.is_cut, jnp.minimum(length, progress.length), length)
        length = jnp.where(stands, _after_restart(problem, restarted, length), seen.retry)

    estimates = problem.control.adaptive and problem.solver.is_multistep
    evaluations = (1 + estimates) * restarted.happened.astype(jnp.int32)
    return _Outcome(there, met.y, stands, lax.stop_gradient(length), cause, evaluations)


def _arrive(
    problem: Problem,
    here: Position,
    stride: Stride,
    hit: Hit | None,
    theta: Array | None,
    wanted: Array | bool = True,
) -> tuple[Position, Restart]:
    """Where the step ends, and the restart from there."""
    conditions = problem.conditions
    has_landed = stride.lands if hit is None else stride.lands & ~hit.is_cut
    met = _past_stop(problem, stride, has_landed)
    restarts = _is_jump(problem, here, has_landed) & ~stride.is_last
    if conditions is None or hit is None or theta is None:
        return met, restart(problem, here, met, None, wanted & restarts)

    def cut_short() -> tuple[Time, Array, Array]:
        t, y = cut(problem.system, conditions, stride.step.piece, hit.leader, theta)
        return t, y, jnp.zeros_like(y)

    t, y, dropped = when(hit.is_cut, cut_short, (met.t, met.y, met.dropped), met.y)
    met = met._replace(t=t, y=y, dropped=dropped)
    restarts = conditions.acts(hit.fired) | (restarts & ~conditions.ends(hit.fired))
    return met, restart(problem, here, met, hit, wanted & restarts)


def _after_restart(problem: Problem, restarted: Restart, length: Array) -> Array:
    """A multistep method starts again at order 1, with a step to match."""
    if not (problem.control.adaptive and problem.solver.is_multistep and can_restart(problem)):
        return length
    problem, (position, slope, happened, _) = lax.stop_gradient((problem, restarted))
    interval = problem.interval
    start = Time(seen_time(problem, position), position.t.offset)
    rest = Interval(start, interval.end, interval.direction, interval.eps)
    fresh = problem.control.fresh_length(problem.system, rest, position.y, slope)
    return jnp.where(happened, jnp.maximum(fresh, shortest_step(problem, position)), length)


def _ended(problem: Problem, stride: Stride, there: Position, before: Array) -> Stride:
    conditions, watch = problem.conditions, there.watch
    if conditions is None or watch is None:
        return stride._replace(there=there)
    fired = watch.hit.fired
    step = Step(
        stride.step.piece, there.t, Encounter(before, there.y, fired, conditions.acts(fired))
    )
    is_last = (stride.is_last & ~watch.hit.is_cut) | conditions.ends(fired)
    return stride._replace(step=step, there=there, is_last=is_last)
