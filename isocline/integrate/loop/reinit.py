"""Going on from an event or a jump: effects, constraints, and a stepper that starts afresh."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import all_finite, batch_mask, cond_any, select, straight_through
from ...errors import causes
from ...solvers.base import within
from ...system.consistent_init import consistent, slope_at
from ..common.tstops import limits_before
from ..events.conditions import Fired
from ..events.simultaneous import with_simultaneous_events
from ..events.state import (
    EventInfo,
    EventState,
    Moment,
    RootState,
    after_effect,
    first_root_state,
    margins_at,
)
from .state import Problem, StepState

_PATH_ULPS = 64
_INSTANT = 1e-3  # of a probe


class Reinit(NamedTuple):
    step_state: StepState
    slope: Array  # only if it `happened`
    happened: Array
    cause: Array  # of a failure


def one_sided_time(problem: Problem, step_state: StepState) -> Array:
    """The time at which the next step first evaluates the field."""
    return within(limits_before(problem.tstops, step_state.tstop), step_state.t.value)


def reinit(
    problem: Problem,
    current: StepState,
    candidate: StepState,
    info: EventInfo | None,
    wanted: Array,
    lead: Array | None = None,
) -> Reinit:
    """`candidate` after the effects of a `info`, at the end of a step from `current`.

    `lead` is zero in value. It is how much later than `candidate` the effects come.
    """
    system, solver, probe = problem.system, problem.solver, problem.interval.probe

    def afresh() -> Reinit:
        # The other members of a batch may have ended where the field has no derivative.
        start = select(batch_mask(wanted), candidate, lax.stop_gradient(current))
        t, y = one_sided_time(problem, start), start.y
        if problem.conditions is not None and info is not None:
            moment = start.t.value if lead is None else start.t.value + lead
            y = problem.conditions.affected(moment, y, info.fired, current.tstop)
            if lead is None:
                y = with_simultaneous_events(system, problem.conditions, info, moment, start.y, y)
        is_finite = all_finite(y)
        y, cause = consistent(system, t, probe, y)
        slope = slope_at(system, t, probe, y)
        if lead is not None:
            y = shifted_by(-lead, y, slope)
            slope = straight_through(slope_at(system, t, probe, y), slope)

        solver_state = solver.start(system, t, y, slope)
        solver_state = solver.with_history(
            solver_state, solver.history(start.solver_state), is_smooth=False
        )
        step_state = start._replace(y=y, compensation=jnp.zeros_like(y), solver_state=solver_state)
        cause = jnp.where(cause == causes.NONE, cause, causes.INCONSISTENT_RESTART)
        return Reinit(
            step_state, slope, wanted, jnp.where(is_finite, cause, causes.NONFINITE_EFFECT)
        )

    unchanged = Reinit(candidate, jnp.zeros_like(candidate.y), wanted, jnp.asarray(causes.NONE))
    return cond_any(wanted, afresh, unchanged, candidate.y) if can_reinit(problem) else unchanged


def can_reinit(problem: Problem) -> bool:
    has_jumps = problem.tstops is not None and problem.tstops.is_jump is not None
    return has_jumps or (problem.conditions is not None and problem.conditions.has_effects)


def shifted_by(lead: Array, y: Array, slope: Array) -> Array:
    """`y`, with its derivative in a time `lead` that is zero in value."""
    return straight_through(y + lead.astype(y.dtype) * jnp.where(jnp.isfinite(slope), slope, 0), y)


def watch_after(
    problem: Problem,
    current: StepState,
    met: StepState,
    reinitialised: Reinit,
    info: EventInfo,
    roots: RootState,
    touched: Array,
) -> EventState:
    """The watch once a step from `current` has `met` its end, and any restart is done."""
    problem, current, met, reinitialised = lax.stop_gradient((problem, current, met, reinitialised))
    conditions, system, interval = problem.conditions, problem.system, problem.interval
    assert conditions is not None and current.event_state is not None
    t, y, nothing = met.t.value, reinitialised.step_state.y, conditions.nothing()

    def looked_again() -> tuple[RootState, Fired]:
        turned_true = conditions.boolean(t, y) & ~conditions.boolean(t, met.y)
        if not conditions.has_real:
            return roots, nothing._replace(boolean=turned_true)
        slope = slope_at(
            system,
            one_sided_time(problem, met._replace(tstop=current.tstop)),
            interval.probe,
            met.y,
        )
        before, after = Moment(t, met.y, slope), Moment(t, y, reinitialised.slope)
        instant = _INSTANT * interval.probe
        ahead = y + instant.astype(y.dtype) * reinitialised.slope
        seen = one_sided_time(problem, met) + instant
        soon = Moment(t + instant, ahead, slope_at(system, seen, interval.probe, ahead))
        # A step from one bounce to the next has tiny ends, yet is rounded as its whole path is.
        path = jnp.nan_to_num(jnp.abs(met.t.since(current.t).astype(y.dtype) * slope), posinf=0)
        rounding = _PATH_ULPS * float(jnp.finfo(y.dtype).eps) * path
        margins = margins_at(
            conditions, t, y, problem.controller.scale(current.y, met.y) + rounding
        )
        own, crossed = after_effect(
            conditions,
            interval,
            roots,
            touched,
            before,
            after,
            soon,
            margins,
            system.mass is not None,
        )
        return own, nothing._replace(real=crossed & ~info.fired.real, boolean=turned_true)

    both = roots, nothing
    if can_reinit(problem):
        both = cond_any(reinitialised.happened, looked_again, both, y)
    count = current.event_state.events + info.fired.any().astype(jnp.int32)
    return EventState(both[0], current.event_state.max_window, both[1], info, count)


def open_watch(problem: Problem, step_state: StepState, slope: Array) -> tuple[Reinit, Array]:
    """The first position with its watch, after any event there; and the state before that."""
    conditions, interval, tstops = problem.conditions, problem.interval, problem.tstops
    assert conditions is not None
    frozen, span, start = lax.stop_gradient(
        (conditions, interval, Moment(step_state.t.value, step_state.y, slope))
    )
    nothing, zero = conditions.nothing(), jnp.int32(0)
    fired = Fired(nothing.real, frozen.boolean(start.t, start.y), frozen.timed(zero))
    roots, info = first_root_state(frozen, span, start), EventInfo.at_end(fired)
    event_state = EventState(
        roots, jnp.abs(span.probe), nothing, info, fired.any().astype(jnp.int32)
    )
    is_nan = jnp.any(jnp.isnan(roots.values))
    cause = jnp.where(is_nan, causes.NONFINITE_CONDITION, causes.NONE)
    if not conditions.can_act_at_start:
        return Reinit(
            step_state._replace(event_state=event_state), slope, jnp.array(False), cause
        ), step_state.y

    step_state = met = step_state._replace(event_state=event_state._replace(events=zero))
    current, lead = step_state, None
    if tstops is not None:  # a dose at the start has the derivative of one just after it
        lead = straight_through(tstops.times.at(0).since(step_state.t), jnp.zeros_like(start.t))
        current, met = (
            step_state._replace(tstop=zero),
            met._replace(y=shifted_by(lead, met.y, slope)),
        )
    acts = conditions.acts(fired)
    reinitialised = reinit(problem, current, met, info, acts, lead)
    event_state = watch_after(problem, step_state, met, reinitialised, info, roots, nothing.real)
    return Reinit(
        select(acts, reinitialised.step_state, step_state)._replace(event_state=event_state),
        jnp.where(acts, reinitialised.slope, slope),
        acts,
        jnp.where(is_nan, cause, reinitialised.cause),
    ), met.y
