"""What can end an accepted step other than its length: a stop, a jump or an event."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import batch_mask, cond_any, row, select
from ...errors import causes
from ..common.time import Interval, Time
from ..controllers.base import StepDecision
from ..events.conditions import any_of
from ..events.first_event import locate_first_event
from ..events.root_finding import rule_out_roots
from ..events.sensitivity import event_time_and_state
from ..events.state import EventInfo
from ..output.recorders import EventOutcome, SaveHorizon, Step
from .acceptance import shortest_step
from .reinit import Reinit, can_reinit, one_sided_time, reinit, watch_after
from .state import LoopState, Problem, StepState, TrialStep
from .step import next_tstop

# A step that a stop cut below this share of its length says nothing about the next.
_SLIVER = 0.25


class _Outcome(NamedTuple):
    candidate: StepState
    before: Array  # the state before any effect
    stands: Array  # false if the step is rejected after all
    h_abs: Array  # of the next attempt
    cause: Array
    evaluations: Array


def handle_discontinuities(
    problem: Problem,
    loop_state: LoopState,
    trial: TrialStep,
    decision: StepDecision,
    running: Array,
) -> tuple[TrialStep, StepDecision]:
    """The attempt and its verdict, once stops and events have had their say."""
    current, accept = loop_state.step_state, running & decision.accept
    candidate = _past_tstop(problem, trial, trial.hits_tstop)
    decision = _beside_tstops(problem, loop_state, trial, decision, candidate)
    h_abs = decision.h_abs
    is_eventful = _is_jump(problem, current, trial.hits_tstop)
    if problem.conditions is not None:
        candidate, is_quiet = _glanced_at(problem, trial.step, candidate)
        is_eventful |= ~is_quiet

    def attend() -> _Outcome:
        return _attend(problem, loop_state, trial, h_abs, batch_mask(accept & is_eventful))

    outcome = _Outcome(
        candidate, candidate.y, jnp.array(True), h_abs, jnp.asarray(causes.NONE), jnp.int32(0)
    )
    if problem.conditions is not None or can_reinit(problem):
        outcome = cond_any(accept & is_eventful, attend, outcome, candidate.y)
    has_failed = outcome.cause != causes.NONE
    trial = _ended(problem, trial, outcome.candidate, outcome.before)
    return trial._replace(
        stats=trial.stats._replace(evaluations=trial.stats.evaluations + outcome.evaluations),
        is_last=trial.is_last & ~has_failed,
    ), StepDecision(
        decision.accept & outcome.stands,
        outcome.h_abs,
        select(outcome.stands, decision.state, loop_state.controller_state),
        jnp.where(has_failed, outcome.cause, decision.cause),
    )


def replay_discontinuity(
    problem: Problem,
    current: StepState,
    trial: TrialStep,
    info: EventInfo | None,
    theta: Array | None,
) -> TrialStep:
    """The accepted `trial`, ended as it is known to have been. This is what is differentiated."""
    met, reinitialised = _arrive(problem, current, trial, info, theta)
    candidate = reinitialised.step_state
    if candidate.event_state is not None and info is not None:
        candidate = candidate._replace(event_state=candidate.event_state._replace(info=info))
    return _ended(problem, trial, candidate, met.y)


def save_horizon(
    problem: Problem, step_state: StepState, steps: Array, is_last: Array
) -> SaveHorizon:
    """Saves at the time of an effect wait for the next step, and an event's own time is saved."""
    t, event_state, interval = step_state.t, step_state.event_state, problem.interval
    if problem.conditions is None or event_state is None:
        return SaveHorizon(t, steps)
    slack = jnp.maximum(interval.slack(t.value), jnp.finfo(t.value.dtype).tiny)
    shift = jnp.where(
        is_last, slack, jnp.where(problem.conditions.acts(event_state.info.fired), -slack, 0)
    )
    return SaveHorizon(
        Time(t.value, t.offset + interval.direction * shift), steps, event_state.events
    )


def ended_at_jump(problem: Problem, end: LoopState) -> Array:
    """Whether a solve that goes on from `end` starts at an effect, or at a jump of the field."""
    last, conditions = end.step_state, problem.conditions
    has_jumped = _is_jump(
        problem, last, problem.interval.distance(last.t, problem.interval.end) == 0
    )
    if conditions is None or last.event_state is None:
        return has_jumped
    return has_jumped | conditions.acts(last.event_state.info.fired)


def _past_tstop(problem: Problem, trial: TrialStep, is_at_tstop: Array) -> StepState:
    candidate = trial.candidate
    if candidate.tstop is None:
        return candidate
    return candidate._replace(
        tstop=candidate.tstop + (is_at_tstop & ~trial.is_last).astype(jnp.int32)
    )


def _is_jump(problem: Problem, current: StepState, is_at_tstop: Array) -> Array:
    tstops = problem.tstops
    if tstops is None or tstops.is_jump is None or current.tstop is None:
        return jnp.array(False)
    return is_at_tstop & row(tstops.is_jump, current.tstop)


def _beside_tstops(
    problem: Problem,
    loop_state: LoopState,
    trial: TrialStep,
    decision: StepDecision,
    candidate: StepState,
) -> StepDecision:
    """The verdict, such that a step cut short by a stop does not hold back the later ones."""
    if problem.tstops is None or not problem.controller.is_adaptive:
        return decision
    if problem.solver.is_multistep:  # it recovers slowly from a sliver, so it leaves none
        remaining = problem.interval.distance(candidate.t, next_tstop(problem, candidate)[0])
        halves = decision.accept & (decision.h_abs < remaining) & (remaining < 2 * decision.h_abs)
        h_abs = jnp.where(halves, remaining / 2, decision.h_abs)
        return decision._replace(h_abs=lax.stop_gradient(h_abs))
    is_sliver = jnp.abs(trial.step.segment.h) < _SLIVER * loop_state.h_abs
    unchanged = decision._replace(h_abs=loop_state.h_abs, state=loop_state.controller_state)
    return select(decision.accept & is_sliver, unchanged, decision)


def _glanced_at(problem: Problem, step: Step, candidate: StepState) -> tuple[StepState, Array]:
    """`candidate` with its watch if nothing happens in the step, and whether that is certain."""
    conditions, step, event_state = lax.stop_gradient(
        (problem.conditions, step, candidate.event_state)
    )
    assert conditions is not None and event_state is not None
    is_quiet = jnp.array(True)
    if conditions.has_real:
        event_state, is_quiet = rule_out_roots(conditions, step, event_state)
    is_quiet &= ~any_of(conditions.boolean(step.end.value, step.segment.interpolant.y1))
    if can_reinit(problem):
        is_quiet &= ~event_state.pending.any()
    event_state = event_state._replace(info=EventInfo.at_end(conditions.nothing()))
    return candidate._replace(event_state=event_state), is_quiet


def _attend(
    problem: Problem, loop_state: LoopState, trial: TrialStep, h_abs: Array, wanted: Array
) -> _Outcome:
    current, conditions = loop_state.step_state, problem.conditions
    if conditions is None:
        met, reinitialised = _arrive(problem, current, trial, None, None, wanted)
        candidate, stands, cause = reinitialised.step_state, jnp.array(True), reinitialised.cause
        h_abs = _after_restart(problem, reinitialised, h_abs)
    else:
        seen = locate_first_event(
            *lax.stop_gradient((problem, current, trial.step)), trial.hits_tstop, wanted
        )
        stands = seen.stands
        met, reinitialised = _arrive(
            problem, current, trial, seen.info, seen.theta, wanted & stands
        )
        event_state = watch_after(
            problem, current, met, reinitialised, seen.info, seen.roots, seen.touched
        )
        event_state = event_state._replace(max_window=seen.max_window)
        candidate = reinitialised.step_state._replace(event_state=event_state)

        is_full = conditions.is_limited & (event_state.events > conditions.capacity)
        cause = jnp.where(is_full, causes.EVENT_LIMIT, reinitialised.cause)
        is_nan = jnp.any(jnp.isnan(event_state.roots.values)) & (cause == causes.NONE)
        cause = jnp.where(stands, jnp.where(is_nan, causes.NONFINITE_CONDITION, cause), causes.NONE)
        cause = jnp.where(seen.cause == causes.NONE, cause, seen.cause)
        if problem.controller.is_adaptive:  # steps need not outgrow the spacing of the events
            h_abs = jnp.where(seen.info.is_truncated, jnp.minimum(h_abs, loop_state.h_abs), h_abs)
        h_abs = jnp.where(stands, _after_restart(problem, reinitialised, h_abs), seen.retry)

    estimates = problem.controller.is_adaptive and problem.solver.is_multistep
    evaluations = (1 + estimates) * reinitialised.happened.astype(jnp.int32)
    return _Outcome(candidate, met.y, stands, lax.stop_gradient(h_abs), cause, evaluations)


def _arrive(
    problem: Problem,
    current: StepState,
    trial: TrialStep,
    info: EventInfo | None,
    theta: Array | None,
    wanted: Array | bool = True,
) -> tuple[StepState, Reinit]:
    """Where the step ends, and the restart from there."""
    conditions = problem.conditions
    is_at_tstop = trial.hits_tstop if info is None else trial.hits_tstop & ~info.is_truncated
    met = _past_tstop(problem, trial, is_at_tstop)
    restarts = _is_jump(problem, current, is_at_tstop) & ~trial.is_last
    if conditions is None or info is None or theta is None:
        return met, reinit(problem, current, met, None, wanted & restarts)

    def cut_short() -> tuple[Time, Array, Array]:
        t, y = event_time_and_state(
            problem.system, conditions, trial.step.segment, info.root_index, theta
        )
        return t, y, jnp.zeros_like(y)

    t, y, compensation = cond_any(
        info.is_truncated, cut_short, (met.t, met.y, met.compensation), met.y
    )
    met = met._replace(t=t, y=y, compensation=compensation)
    restarts = conditions.acts(info.fired) | (restarts & ~conditions.ends(info.fired))
    return met, reinit(problem, current, met, info, wanted & restarts)


def _after_restart(problem: Problem, reinitialised: Reinit, h_abs: Array) -> Array:
    """A multistep method starts again at order 1, with a step to match."""
    if not (problem.controller.is_adaptive and problem.solver.is_multistep and can_reinit(problem)):
        return h_abs
    problem, (step_state, slope, happened, _) = lax.stop_gradient((problem, reinitialised))
    interval = problem.interval
    start = Time(one_sided_time(problem, step_state), step_state.t.offset)
    rest = Interval(start, interval.end, interval.direction, interval.eps)
    fresh = problem.controller.restart_step_size(problem.system, rest, step_state.y, slope)
    return jnp.where(happened, jnp.maximum(fresh, shortest_step(problem, step_state)), h_abs)


def _ended(problem: Problem, trial: TrialStep, candidate: StepState, before: Array) -> TrialStep:
    conditions, event_state = problem.conditions, candidate.event_state
    if conditions is None or event_state is None:
        return trial._replace(candidate=candidate)
    fired = event_state.info.fired
    step = Step(
        trial.step.segment,
        candidate.t,
        EventOutcome(before, candidate.y, fired, conditions.acts(fired)),
    )
    is_last = (trial.is_last & ~event_state.info.is_truncated) | conditions.ends(fired)
    return trial._replace(step=step, candidate=candidate, is_last=is_last)
