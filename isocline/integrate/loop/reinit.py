"""Going on from an event or a jump: effects, constraints, and a stepper that starts afresh."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import all_finite, select, this_member, valued_as, when
from ...errors import causes
from ...solvers.base import within
from ...system.consistent_init import consistent, slope_at
from ..common.tstops import limits_before
from ..events.conditions import Fired
from ..events.simultaneous import with_ties
from ..events.state import Bearing, Hit, Moment, Watch, after_effect, first_bearing, margins_at
from .state import Position, Problem

_PATH_ULPS = 64
_INSTANT = 1e-3  # of a probe


class Restart(NamedTuple):
    position: Position
    slope: Array  # only if it `happened`
    happened: Array
    cause: Array  # of a failure


def seen_time(problem: Problem, position: Position) -> Array:
    """The time at which the next step first evaluates the field."""
    return within(limits_before(problem.stops, position.stop), position.t.value)


def restart(
    problem: Problem,
    here: Position,
    there: Position,
    hit: Hit | None,
    wanted: Array,
    lead: Array | None = None,
) -> Restart:
    """`there` after the effects of a `hit`, at the end of a step from `here`.

    `lead` is zero in value. It is how much later than `there` the effects come.
    """
    system, solver, probe = problem.system, problem.solver, problem.interval.probe

    def afresh() -> Restart:
        # The other members of a batch may have ended where the field has no derivative.
        start = select(this_member(wanted), there, lax.stop_gradient(here))
        t, y = seen_time(problem, start), start.y
        if problem.conditions is not None and hit is not None:
            moment = start.t.value if lead is None else start.t.value + lead
            y = problem.conditions.affected(moment, y, hit.fired, here.stop)
            if lead is None:
                y = with_ties(system, problem.conditions, hit, moment, start.y, y)
        is_finite = all_finite(y)
        y, cause = consistent(system, t, probe, y)
        slope = slope_at(system, t, probe, y)
        if lead is not None:
            y = shifted_by(-lead, y, slope)
            slope = valued_as(slope_at(system, t, probe, y), slope)

        stepper = solver.start(system, t, y, slope)
        stepper = solver.recalling(stepper, solver.memory(start.stepper), is_smooth=False)
        position = start._replace(y=y, dropped=jnp.zeros_like(y), stepper=stepper)
        cause = jnp.where(cause == causes.NONE, cause, causes.INCONSISTENT_RESTART)
        return Restart(
            position, slope, wanted, jnp.where(is_finite, cause, causes.NONFINITE_EFFECT)
        )

    unchanged = Restart(there, jnp.zeros_like(there.y), wanted, jnp.asarray(causes.NONE))
    return when(wanted, afresh, unchanged, there.y) if can_restart(problem) else unchanged


def can_restart(problem: Problem) -> bool:
    has_jumps = problem.stops is not None and problem.stops.is_jump is not None
    return has_jumps or (problem.conditions is not None and problem.conditions.has_effects)


def shifted_by(lead: Array, y: Array, slope: Array) -> Array:
    """`y`, with its derivative in a time `lead` that is zero in value."""
    return valued_as(y + lead.astype(y.dtype) * jnp.where(jnp.isfinite(slope), slope, 0), y)


def watch_after(
    problem: Problem,
    here: Position,
    met: Position,
    restarted: Restart,
    hit: Hit,
    bearing: Bearing,
    touched: Array,
) -> Watch:
    """The watch once a step from `here` has `met` its end, and any restart is done."""
    problem, here, met, restarted = lax.stop_gradient((problem, here, met, restarted))
    conditions, system, interval = problem.conditions, problem.system, problem.interval
    assert conditions is not None and here.watch is not None
    t, y, nothing = met.t.value, restarted.position.y, conditions.nothing()

    def looked_again() -> tuple[Bearing, Fired]:
        turned_true = conditions.boolean(t, y) & ~conditions.boolean(t, met.y)
        if not conditions.has_real:
            return bearing, nothing._replace(boolean=turned_true)
        slope = slope_at(
            system, seen_time(problem, met._replace(stop=here.stop)), interval.probe, met.y
        )
        before, after = Moment(t, met.y, slope), Moment(t, y, restarted.slope)
        instant = _INSTANT * interval.probe
        ahead = y + instant.astype(y.dtype) * restarted.slope
        seen = seen_time(problem, met) + instant
        soon = Moment(t + instant, ahead, slope_at(system, seen, interval.probe, ahead))
        # A step from one bounce to the next has tiny ends, yet is rounded as its whole path is.
        path = jnp.nan_to_num(jnp.abs(met.t.since(here.t).astype(y.dtype) * slope), posinf=0)
        rounding = _PATH_ULPS * float(jnp.finfo(y.dtype).eps) * path
        margins = margins_at(conditions, t, y, problem.control.scale(here.y, met.y) + rounding)
        own, crossed = after_effect(
            conditions,
            interval,
            bearing,
            touched,
            before,
            after,
            soon,
            margins,
            system.mass is not None,
        )
        return own, nothing._replace(real=crossed & ~hit.fired.real, boolean=turned_true)

    both = bearing, nothing
    if can_restart(problem):
        both = when(restarted.happened, looked_again, both, y)
    count = here.watch.events + hit.fired.any().astype(jnp.int32)
    return Watch(both[0], here.watch.horizon, both[1], hit, count)


def open_watch(problem: Problem, position: Position, slope: Array) -> tuple[Restart, Array]:
    """The first position with its watch, after any event there; and the state before that."""
    conditions, interval, stops = problem.conditions, problem.interval, problem.stops
    assert conditions is not None
    frozen, span, start = lax.stop_gradient(
        (conditions, interval, Moment(position.t.value, position.y, slope))
    )
    nothing, zero = conditions.nothing(), jnp.int32(0)
    fired = Fired(nothing.real, frozen.boolean(start.t, start.y), frozen.timed(zero))
    bearing, hit = first_bearing(frozen, span, start), Hit.at_end(fired)
    watch = Watch(bearing, jnp.abs(span.probe), nothing, hit, fired.any().astype(jnp.int32))
    is_nan = jnp.any(jnp.isnan(bearing.values))
    cause = jnp.where(is_nan, causes.NONFINITE_CONDITION, causes.NONE)
    if not conditions.can_act_at_start:
        return Restart(position._replace(watch=watch), slope, jnp.array(False), cause), position.y

    position = met = position._replace(watch=watch._replace(events=zero))
    here, lead = position, None
    if stops is not None:  # a dose at the start has the derivative of one just after it
        lead = valued_as(stops.times.at(0).since(position.t), jnp.zeros_like(start.t))
        here, met = position._replace(stop=zero), met._replace(y=shifted_by(lead, met.y, slope))
    acts = conditions.acts(fired)
    restarted = restart(problem, here, met, hit, acts, lead)
    watch = watch_after(problem, position, met, restarted, hit, bearing, nothing.real)
    return Restart(
        select(acts, restarted.position, position)._replace(watch=watch),
        jnp.where(acts, restarted.slope, slope),
        acts,
        jnp.where(is_nan, cause, restarted.cause),
    ), met.y
