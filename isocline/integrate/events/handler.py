"""The handler for the user's events.

After each accepted step it rules out roots cheaply. Where it cannot, it locates the first event,
truncates the step there, applies the effects and reinitialises.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import cond_any, epsilon, select, straight_through, tiny, vary_like
from ...errors import causes
from ...system.consistent_init import slope_at
from ..common.time import Time
from ..loop.increments import with_noise
from ..loop.problem import Ending, Landing, Problem
from ..loop.state import InitialState, LoopState, StepState, TrialStep
from ..loop.step import one_sided_time
from ..output.recorders import EventOutcome, Recorder, Recording, SaveHorizon, Step
from .conditions import Conditions, Fired, any_of
from .discontinuities import Resolution, TStopHandler, is_jump, past_tstop
from .edge import is_vanishing
from .first_event import locate_first_event
from .log import EventLog, Events, listed
from .reinit import Reinit, can_reinit, reinit, shifted_by, step_size_after
from .root_finding import rule_out_roots
from .sensitivity import doubted, event_time_and_state
from .simultaneous import with_simultaneous_events
from .state import (
    EventInfo,
    EventState,
    Moment,
    RootState,
    after_effect,
    first_root_state,
    margins_at,
)

_PATH_ULPS = 64
_INSTANT = 1e-3  # of a probe


class _EventLanding(Landing):
    tstop: Array | None
    info: EventInfo
    earlier_events: Array  # how many came before it

    @property
    def is_truncated(self) -> Array:
        return self.info.is_truncated

    def is_next_after(self, earlier: StepState, gap: Array) -> Array:
        is_next = (earlier.event_state.events == self.earlier_events) & (gap >= 0)
        if self.tstop is None:
            return is_next
        return is_next & (~self.is_truncated | (earlier.tstop == self.tstop))

    def is_passed_by(self, state: StepState) -> Array:
        return state.event_state.events > self.earlier_events


class ConditionHandler(TStopHandler):
    conditions: Conditions

    @property
    def locates_roots(self) -> bool:
        return self.conditions.has_real

    @property
    def has_effects(self) -> bool:
        return self.conditions.has_effects

    def recorders(self) -> list[Recorder]:
        return [EventLog("events", self.conditions.capacity)]

    def init(self, problem: Problem, initial: InitialState) -> InitialState:
        conditions, slope, zero = self.conditions, initial.slope, jnp.int32(0)
        state = vary_like(initial.step_state, initial.step_state.y)
        frozen, interval, start = lax.stop_gradient(
            (conditions, problem.interval, Moment(state.t.value, state.y, slope))
        )
        nothing = conditions.nothing()
        fired = Fired(nothing.real, frozen.boolean(start.t, start.y), frozen.timed(zero))
        roots, info = first_root_state(frozen, interval, start), EventInfo.at_end(fired)
        own = EventState(roots, jnp.abs(interval.probe), nothing, info, zero)
        state = met = current = state._replace(event_state=own)
        own, cause = own._replace(events=fired.any().astype(jnp.int32)), jnp.asarray(causes.NONE)

        if conditions.can_act_at_start:
            acts, lead = conditions.acts(fired), None
            if problem.tstops is not None:  # a dose here has the derivative of one just after it
                lead = problem.tstops.times.at(0).since(state.t)
                lead = straight_through(lead, jnp.zeros_like(start.t))
                current = state._replace(tstop=zero)
                met = met._replace(y=shifted_by(lead, met.y, slope))
            restart = self._reinit(problem, current, met, info, acts, lead)
            own = _state_after(problem, conditions, state, met, restart, info, roots, nothing.real)
            state, slope = select(acts, (restart.step_state, restart.slope), (state, slope))
            cause = restart.cause

        cause = jnp.where(jnp.any(jnp.isnan(roots.values)), causes.NONFINITE_CONDITION, cause)
        cause = conditions.failure(fired, cause)
        status = jnp.where((cause != causes.NONE) | conditions.ends(fired), cause, initial.status)
        event = EventOutcome(met.y, state.y, fired, jnp.array(False), zero)
        return InitialState(state._replace(event_state=own), slope, status, event)

    def save_horizon(
        self, problem: Problem, state: StepState, steps: Array, is_last: Array
    ) -> SaveHorizon:
        """Saves at the time of an effect wait for the next step, and an event's own is saved."""
        t, own, interval = state.t, state.event_state, problem.interval
        slack = jnp.maximum(interval.slack(t.value), tiny(t.value))
        shift = jnp.where(
            is_last, slack, jnp.where(self.conditions.acts(own.info.fired), -slack, 0)
        )
        return SaveHorizon(Time(t.value, t.offset + interval.direction * shift), steps, own.events)

    def landing(self, state: StepState) -> Landing:
        own = state.event_state
        earlier_events = own.events - own.info.fired.any().astype(jnp.int32)
        return _EventLanding(state.tstop, own.info, earlier_events)

    def replay(
        self, problem: Problem, current: StepState, trial: TrialStep, landing: Any, theta: Array
    ) -> TrialStep:
        met, restart, doubt = self._at_event(problem, current, trial, landing.info, theta, True)
        own = restart.step_state.event_state._replace(info=landing.info)
        return self._ended(trial, restart.step_state._replace(event_state=own), met.y, doubt)

    def listed(self, problem: Problem, recorded: dict[str, Recording], start: Step) -> Events:
        return listed(self.conditions, problem.system.layout, recorded["events"], start)

    def finalise(self, problem: Problem, end: LoopState) -> Ending:
        conditions, own = self.conditions, end.step_state.event_state
        is_event = conditions.ends(own.info.fired) & (end.status == causes.NONE)
        mask = conditions.ending(select(is_event, own.info.fired, conditions.nothing()))
        made_jump = super().finalise(problem, end).made_jump | conditions.acts(own.info.fired)
        return Ending(made_jump, is_event, mask, own.events)

    def _screened(
        self, problem: Problem, step: Step, candidate: StepState
    ) -> tuple[StepState, Array]:
        conditions, step, own = lax.stop_gradient((self.conditions, step, candidate.event_state))
        is_quiet = jnp.array(True)
        if conditions.has_real:
            own, is_quiet = rule_out_roots(conditions, step, own)
            if problem.controller.is_adaptive:
                is_quiet &= ~is_vanishing(problem, candidate, step.segment.h)
        is_quiet &= ~any_of(conditions.boolean(step.end.value, step.segment.interpolant.y1))
        if can_reinit(problem):
            is_quiet &= ~own.pending.any()
        own = own._replace(info=EventInfo.at_end(conditions.nothing()))
        return candidate._replace(event_state=own), ~is_quiet

    def _resolved(
        self, problem: Problem, loop_state: LoopState, trial: TrialStep, h_abs: Array, wanted: Array
    ) -> Resolution:
        current, conditions = loop_state.step_state, self.conditions
        frozen = lax.stop_gradient((problem, conditions, current, trial.step))
        found = locate_first_event(*frozen, trial.hits_tstop, wanted)
        info, stands = found.info, found.stands
        met, restart, doubt = self._at_event(
            problem, current, trial, info, found.theta, wanted & stands
        )
        own = _state_after(
            problem, conditions, current, met, restart, info, found.roots, found.touched
        )
        candidate = restart.step_state._replace(
            event_state=own._replace(max_window=found.max_window)
        )

        is_full = conditions.is_limited & (own.events > conditions.capacity)
        cause = jnp.where(is_full, causes.EVENT_LIMIT, restart.cause)
        cause = conditions.failure(info.fired, cause)
        is_nan = jnp.any(jnp.isnan(own.roots.values)) & (cause == causes.NONE)
        cause = jnp.where(stands, jnp.where(is_nan, causes.NONFINITE_CONDITION, cause), causes.NONE)
        cause = jnp.where(found.cause == causes.NONE, cause, found.cause)
        if problem.controller.is_adaptive:  # steps need not outgrow the spacing of the events
            h_abs = jnp.where(info.is_truncated, jnp.minimum(h_abs, loop_state.h_abs), h_abs)
        h_abs, evaluations = step_size_after(problem, restart, h_abs)
        h_abs = lax.stop_gradient(jnp.where(stands, h_abs, found.retry))
        return Resolution(candidate, met.y, stands, h_abs, cause, evaluations, doubt)

    def _at_event(
        self,
        problem: Problem,
        current: StepState,
        trial: TrialStep,
        info: EventInfo,
        theta: Array,
        wanted: Array | bool,
    ) -> tuple[StepState, Reinit, Array]:
        """Where the step ends, the reinitialisation from there, and the doubt on its time."""
        conditions, is_at_tstop = self.conditions, trial.hits_tstop & ~info.is_truncated
        met = past_tstop(trial, is_at_tstop)
        is_at_jump = is_jump(problem, current, is_at_tstop) & ~trial.is_last

        def truncated() -> tuple[Time, Array, Array, Array]:
            root = info.root_index, theta
            t, y, doubt = event_time_and_state(problem, conditions, current.tstop, trial, *root)
            return t, y, jnp.zeros_like(y), doubt

        whole = *met[:3], jnp.zeros_like(met.t.value)
        t, y, compensation, doubt = cond_any(info.is_truncated, truncated, whole, met.y)
        met = met._replace(t=t, y=y, compensation=compensation)
        is_due = conditions.acts(info.fired) | (is_at_jump & ~conditions.ends(info.fired))
        restart = self._reinit(problem, current, met, info, wanted & is_due)
        if conditions.has_real:  # the solution does not depend on when an event is merely noted
            end = restart.step_state
            own = jnp.where(conditions.ends(info.fired) | any_of(end.y != y), doubt, 0)
            end = end._replace(t=Time(doubted(t.value, own), t.offset), y=doubted(end.y, own))
            restart = restart._replace(step_state=end)
        return met, restart, doubt

    def _reinit(
        self,
        problem: Problem,
        current: StepState,
        met: StepState,
        info: EventInfo,
        wanted: Array,
        lead: Array | None = None,
    ) -> Reinit:
        def affect(state: StepState) -> Array:
            t, conditions = state.t.value, self.conditions
            if lead is not None:
                return conditions.affected(t + lead, state.y, info.fired, current.tstop)
            y = conditions.affected(t, state.y, info.fired, current.tstop)
            return with_simultaneous_events(problem.system, conditions, info, t, state.y, y)

        return reinit(problem, current, met, wanted, affect, lead)

    def _ended(
        self, trial: TrialStep, candidate: StepState, before: Array, doubt: Array
    ) -> TrialStep:
        info = candidate.event_state.info
        acts, earlier = self.conditions.acts(info.fired), trial.candidate.event_state.events
        event = EventOutcome(before, candidate.y, info.fired, acts, earlier, doubt)
        is_last = (trial.is_last & ~info.is_truncated) | self.conditions.ends(info.fired)
        step = Step(trial.step.segment, candidate.t, event)
        return trial._replace(step=step, candidate=candidate, is_last=is_last)


def _state_after(
    problem: Problem,
    conditions: Conditions,
    current: StepState,
    met: StepState,
    restart: Reinit,
    info: EventInfo,
    roots: RootState,
    touched: Array,
) -> EventState:
    """The `EventState` once a step from `current` has `met` its end, and any effect is done."""
    given = problem, conditions, current, met, restart
    problem, conditions, current, met, restart = lax.stop_gradient(given)
    system, interval = problem.system, problem.interval
    t, y, nothing = met.t.value, restart.step_state.y, conditions.nothing()

    def looked_again() -> tuple[RootState, Fired]:
        turned_true = conditions.boolean(t, y) & ~conditions.boolean(t, met.y)
        if not conditions.has_real:
            return roots, nothing._replace(boolean=turned_true)

        def slope_near(t: Array, y: Array) -> Array:
            return with_noise(problem, met, t, y, slope_at(system, t, interval.probe, y))

        slope = slope_near(one_sided_time(problem, met._replace(tstop=current.tstop)), met.y)
        before, after = Moment(t, met.y, slope), Moment(t, y, restart.slope)
        instant = _INSTANT * interval.probe
        ahead = y + instant.astype(y.dtype) * restart.slope
        seen = one_sided_time(problem, met) + instant
        soon = Moment(t + instant, ahead, slope_near(seen, ahead))
        # A step from one bounce to the next has tiny ends, yet is rounded as its whole path is.
        path = jnp.abs(met.t.since(current.t).astype(y.dtype) * slope)
        path = jnp.nan_to_num(path, posinf=0, neginf=0)
        rounding = _PATH_ULPS * epsilon(y) * path
        margins = margins_at(
            conditions, t, y, problem.controller.scale(current.y, met.y) + rounding
        )
        own, crossed = after_effect(
            conditions, interval, roots, touched, before, after, soon, margins, system.has_mass
        )
        return own, nothing._replace(real=crossed & ~info.fired.real, boolean=turned_true)

    both = roots, nothing
    if can_reinit(problem):
        both = cond_any(restart.happened, looked_again, both, y)
    count = current.event_state.events + info.fired.any().astype(jnp.int32)
    return EventState(both[0], current.event_state.max_window, both[1], info, count)
