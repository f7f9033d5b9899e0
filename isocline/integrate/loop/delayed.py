"""What a step of a delay equation does before and after the stepper's attempt."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import cond_any, nan_to_num, row, select, straight_through
from ...errors import causes
from ...solvers.stepper import StepSpan, within
from ...system.consistent_init import slope_at
from ..common.time import Time
from ..common.tstops import one_sided
from ..controllers.base import StepDecision
from ..delays.breaking_points import Ends, Position, entered, next_breaking_point
from ..delays.equation import Delays
from ..delays.past import OPEN, SMOOTH, Past, Rows, View
from ..output.recorders import Segment
from .acceptance import unless_sliver
from .problem import Problem
from .state import LoopState, StepState, TrialStep

# A step is stretched to a breaking point that it would miss by less than this share.
_MOST_STRETCH = 2**-10
# Of the step. Below it the change over a delay is extrapolated better than the delayed value is.
_SHORT = 0.25
# Of the step: how far below zero its error may take a delay that reads the state.
_NEGATIVE_SHARE = 1e-3
_MEAN_MISS = 0.25  # of an extrapolation over a step, as a share of that at its end
_SAMPLES = 8  # of a variable delay, in a step that has been taken


class Outlook(NamedTuple):
    """The past as one step sees it."""

    view: View
    level: Array  # of its start
    lags: Array  # there
    ends: Ends
    aim: Array  # a mask of the end that the step is to reach, if any


def view_from(problem: Problem, loop_state: LoopState) -> View:
    assert problem.delays is not None and loop_state.past is not None
    (t, y, *_), pieces = loop_state.step_state, loop_state.step_state.position.pieces
    times, values, _ = loop_state.past.ring
    others = map(jnp.zeros_like, (problem.delays.blank.is_short, problem.delays.blank.offsets))
    return View(
        times, values, jnp.pad(jnp.stack(t), (0, 2)), y, loop_state.accepted[None], pieces, *others
    )


def as_in(problem: Problem, trial: TrialStep) -> Problem:
    """With the past that the attempt saw, if it has any."""
    return problem if problem.delays is None else seeing(problem, trial.outlook.view)


def seeing(problem: Problem, view: View) -> Problem:
    assert problem.delays is not None
    return dataclasses.replace(problem, system=problem.delays.seen_by(problem.system, view))


def counted_from(now: Time, span: StepSpan) -> StepSpan:
    """For a view that is `counting_from_now`."""
    zero = jnp.zeros_like(span.h)
    limits = None if span.limits is None else (span.limits - now.value) - now.offset
    return span._replace(start=within(limits, zero), offset=zero, end=span.h, limits=limits)


def begin(problem: Problem, loop_state: LoopState) -> tuple[StepState, Outlook, Array]:
    """The state once the delays have passed any breaking points, and the evaluations that took."""
    delays, current, interval = problem.delays, loop_state.step_state, problem.interval
    assert delays is not None and loop_state.past is not None
    before, levels = view_from(problem, loop_state), loop_state.past.ring.levels
    t = one_sided(problem.tstops, current.tstop, current.t.value)
    lags = delays.lags(t, current.y)
    pieces, level = entered(delays, interval, before, levels, current.position, lags)
    view, evaluations = before._replace(pieces=pieces), jnp.int32(0)

    def afresh() -> tuple[Array, Any, Array]:
        y = _with_saltation(problem, before, pieces, current.position.reached, t)
        system = seeing(problem, view._replace(y=y)).system
        slope = slope_at(system, t, interval.probe, y)
        return y, problem.solver.restart(system, t, y, slope, current.solver_state), jnp.int32(1)

    # The slope jumps a delay after the solution does, or with the delay itself.
    if delays.may_jump or delays.lags.has_branches:
        same = current.y, current.solver_state, evaluations
        has_jumped = ((level <= 1) | delays.lags.has_branches) & jnp.any(pieces != before.pieces)
        y, solver_state, evaluations = cond_any(has_jumped, afresh, same, current.y)
        current, view = current._replace(y=y, solver_state=solver_state), view._replace(y=y)
    ends = Ends.of(view, interval)
    return current, Outlook(view, level, lags, ends, jnp.zeros_like(ends.exist)), evaluations


def _with_saltation(problem: Problem, view: View, pieces: Array, reached: Array, t: Array) -> Array:
    """The state, with the derivative that a jump of the slope gives it if that moves in time.

    The last step followed one breaking point. Others that coincide with it move in their own ways.
    """
    delays, y = problem.delays, view.y
    assert delays is not None

    def slope(count: Array) -> Array:
        has_passed = jnp.arange(len(pieces), dtype=np.int32) < count
        own = view._replace(pieces=jnp.where(has_passed[:, None], pieces, view.pieces))
        return seeing(problem, own).system.field(t, y)

    slopes = lax.stop_gradient(jax.vmap(slope)(jnp.arange(len(pieces) + 1, dtype=np.int32)))
    lags, rates = jax.jvp(delays.lags, (t, y), (jnp.ones_like(t), slopes[0]))
    excess = Ends.of(view, problem.interval).excess(view.now, lags)
    excess, speed = (
        jnp.sum(jnp.where(reached, excess, 0), axis=1),
        lax.stop_gradient(abs(1 - rates)),
    )
    lateness = straight_through(-excess / jnp.where(speed > 0, speed, 1), jnp.zeros_like(excess))
    jumps = jnp.nan_to_num(slopes[:-1] - slopes[1:], posinf=0, neginf=0)
    return y + jnp.sum(lateness.astype(y.dtype)[:, None] * jumps, axis=0)


def aimed(
    problem: Problem, outlook: Outlook, h: Array, end: Time, hits_tstop: Array, tstop: Time
) -> tuple[Outlook, Array, Time, Array]:
    """The step, ended at any breaking point on its way. A tstop there stands for both."""
    delays, view = problem.delays, outlook.view
    assert delays is not None
    room = tstop.since(view.now) - problem.interval.slack(
        2 * (abs(end.value) + jnp.max(outlook.lags))
    )
    horizon = jnp.minimum(h * (1 + _MOST_STRETCH), room)
    own, aim = next_breaking_point(delays, view, outlook.ends, outlook.lags, horizon)
    is_aimed = jnp.any(aim)
    h, end = jnp.where(is_aimed, own, h), select(is_aimed, view.now.plus(own), end)
    is_short = delays.follows_state & (outlook.lags < _SHORT * h) & (view.pieces[:, 1] == OPEN)
    outlook = outlook._replace(view=view._replace(is_short=is_short), aim=aim)
    return outlook, h, end, hits_tstop & ~is_aimed


def judged(problem: Problem, outlook: Outlook, trial: TrialStep) -> TrialStep:
    """The attempt, with the errors and failures that come of its delays."""
    delays, view, result, end = problem.delays, outlook.view, trial.result, trial.step.end
    assert delays is not None
    (_, h, interpolant), ends = trial.step.segment, outlook.ends
    lags = delays.lags(one_sided(problem.tstops, trial.candidate.tstop, end.value), interpolant.y1)
    before, after = ends.excess(view.now, outlook.lags), ends.excess(end, lags)
    is_there = (after >= -ends.slack(problem.interval, end, lags)) & (after > before)
    reached = outlook.aim | is_there

    error = result.error if problem.controller.is_adaptive else None
    if error is not None:
        error = jnp.maximum(abs(error), _error_of_overlap(problem, view, trial, lags))
    if error is not None and delays.lags.reads(1):  # then the aim was taken from an extrapolation
        miss = jnp.where(reached, abs(after) / jnp.maximum(abs(after - before), abs(after)), 0)
        miss = jnp.max(nan_to_num(miss)).astype(error.dtype)
        error = jnp.maximum(error, lax.stop_gradient(miss * abs(interpolant.increment)))
    if error is not None and not delays.are_constant:
        given = lax.stop_gradient((problem, ends, trial.step.segment, before, after, lags))
        error = jnp.where(_strays(*given), jnp.nan, error)  # which asks for a shorter step

    least = problem.interval.slack(end.value) + delays.lags.reads(1) * _NEGATIVE_SHARE * h
    is_lost = jax.vmap(view.is_forgotten)(
        view.pieces, Time(view.now.value - outlook.lags, 0 * lags)
    )
    is_lost |= jax.vmap(view.is_forgotten)(view.pieces, Time(end.value - lags, 0 * lags))
    failure = jnp.where(jnp.any(lags < -least), causes.DELAY_TURNS_NEGATIVE, result.failure)
    failure = jnp.where(jnp.any(is_lost), causes.PAST_FORGOTTEN, failure)
    position = Position(view.pieces, reached, SMOOTH + 0 * outlook.level)
    return trial._replace(
        result=result._replace(error=error, failure=failure),
        candidate=trial.candidate._replace(position=position),
        outlook=outlook,
    )


def _strays(
    problem: Problem, ends: Ends, segment: Segment, before: Array, after: Array, lags: Array
) -> Array:
    """Whether a delayed time left its piece within the step. The field would not have shown it."""
    delays = problem.delays
    assert delays is not None

    def excess(share: Array) -> Array:
        t = segment.start.plus(share * segment.h)
        return ends.excess(t, delays.lags(t.value, segment.value(t)))

    shares = jnp.arange(1, _SAMPLES, dtype=segment.h.dtype) / _SAMPLES
    inner = highest = jax.vmap(excess)(shares)
    if not delays.lags.has_branches:  # the top of the parabola through each three
        samples = jnp.concatenate([before[None], inner, after[None]])
        slope, bend = (samples[2:] - samples[:-2]) / 2, 2 * inner - samples[2:] - samples[:-2]
        has_top = abs(slope) < bend
        highest = inner + jnp.where(has_top, slope**2 / (2 * jnp.where(has_top, bend, 1)), 0)
    allowed = jnp.maximum(before, 0) + ends.slack(
        problem.interval, segment.start.plus(segment.h), lags
    )
    # A step of a few roundings may cross a jump in the delay. The next then finds its piece.
    is_long = segment.h > _SAMPLES * problem.interval.slack(2 * segment.start.value)
    return is_long & jnp.any(highest > allowed[None])


def _error_of_overlap(problem: Problem, view: View, trial: TrialStep, lags: Array) -> Array:
    """A delay that is shorter than the step read an extrapolation, which the step can now test."""
    gauge, end = problem.system.gauge, trial.step.end
    head, segment, lags, end = gauge.tracked((view.head, trial.step.segment, lags, end))
    y, _, increment, _ = segment.interpolant
    overlaps = (lags < segment.h) & (view.pieces[:, 1] == OPEN)

    def miss(t: Time) -> Array:
        return head.value(t) - segment.value(t)

    def of_delay(lag: Array, is_short: Array, overlaps: Array) -> Array:
        own = jnp.where(overlaps, miss(end.plus(-jnp.where(overlaps, lag, 0))), 0)
        return own - jnp.where(is_short, miss(end), 0)

    def smaller() -> Array:
        misses = jax.vmap(of_delay)(lags, view.is_short, overlaps)
        t = one_sided(problem.tstops, trial.candidate.tstop, end.value)
        used, right = (
            seeing(problem, own).system.field(t, y + increment)
            for own in (view, view._replace(offsets=-misses))
        )
        effect = _MEAN_MISS * segment.h.astype(y.dtype) * gauge.tracked(used - right)
        effect, misses = (abs(gauge.error(x, y, increment)) for x in (effect, misses))
        # A stiff field forgets that effect. Delayed values within the tolerance are enough for any.
        scale, miss = problem.controller.scale(y, y + increment), jnp.max(misses, axis=0)
        return jnp.where(jnp.max(effect / scale) < jnp.max(miss / scale), effect, miss)

    return cond_any(jnp.any(overlaps | view.is_short), smaller, jnp.zeros_like(y), y)


def newest_row(trial: TrialStep) -> Rows:
    return Rows.of(trial.step.segment, trial.outlook.level)


def finish(
    problem: Problem, loop_state: LoopState, trial: TrialStep, decision: StepDecision, accept: Array
) -> tuple[Past, TrialStep, StepDecision]:
    """Once its events are known: the past with this step, and what that hands to the next."""
    assert loop_state.past is not None
    candidate, tstops, event = trial.candidate, problem.tstops, trial.step.event
    pieces, reached, level = candidate.position
    index = loop_state.step_state.tstop
    if tstops is not None and tstops.is_jump is not None and index is not None:
        level = jnp.where(trial.hits_tstop & row(tstops.is_jump, index), 1, level)
    if event is not None:
        level = jnp.where(event.has_acted, 0, level)
        reached &= ~jnp.asarray(problem.events.landing(candidate).is_truncated)
    trial = trial._replace(candidate=candidate._replace(position=Position(pieces, reached, level)))
    if problem.controller.is_adaptive and not problem.solver.history.is_multistep:
        decision = unless_sliver(loop_state, trial, decision, accept & jnp.any(trial.outlook.aim))
    return loop_state.past.with_row(loop_state.accepted, newest_row(trial), accept), trial, decision


def first_past(delays: Delays | None) -> Past | None:
    return delays and Past.of(delays.empty_ring)
