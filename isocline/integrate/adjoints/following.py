"""Repeating, with other steps, what a solve did at the ends of its own.

Two things happen only where a step ends: it is saved by `steps`, and a boolean event fires. A sweep
that chooses its own steps takes the times of both from the solve.
"""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import select
from ...system.dtypes import time_rounding
from ..common.time import Interval, Time
from ..controllers.base import StepDecision
from ..events.conditions import Conditions
from ..events.handler import ConditionHandler
from ..loop.problem import Problem
from ..loop.state import LoopState, TrialStep
from ..output.buffers import read
from ..output.recorders import AtSteps, Recorder, Recording, SaveHorizon, Step, StepRecorder
from ..setup.integrator import Integrator

Module = TypeVar("Module")


class Landmarks(NamedTuple):
    """Each is None if the solve has no use for it."""

    step_ends: Recording | None
    events: Recording | None

    @staticmethod
    def recorders(problem: Problem) -> list[Recorder]:
        """Those that a solve needs beside its own, to leave them."""
        saves_steps = any(isinstance(own, AtSteps) for own in problem.recorders)
        return [_StepEnds("step_ends", problem.max_steps, 1)] * saves_steps

    @classmethod
    def among(cls, problem: Problem, recordings: list[Recording]) -> "Landmarks":
        recorded, handler = lax.stop_gradient(problem.by_name(recordings)), problem.events
        has_boolean = (
            isinstance(handler, ConditionHandler) and handler.conditions.nothing().boolean.size
        )
        return cls(recorded.get("step_ends"), recorded["events"] if has_boolean else None)

    def followed_by(self, integrator: Integrator, is_refined: Array) -> Integrator:
        """The same solve, for steps that are shorter than its own if they are refined."""
        problem = integrator.problem
        interval, handler = lax.stop_gradient(problem.interval), problem.events
        recorders = [
            _extended(_AtSavedSteps, own, self.step_ends, interval, is_refined)
            if isinstance(own, AtSteps)
            else own
            for own in problem.recorders
        ]
        if self.events is not None:
            assert isinstance(handler, ConditionHandler)
            ts, _, fired = self.events.entries
            # The spare slot holds steps that had no event.
            logged = ts[:-1], fired.boolean[:-1] & jnp.isfinite(ts[:-1, None]), interval, is_refined
            conditions = _extended(_LoggedConditions, handler.conditions, *logged)
            handler = _extended(_LoggedHandler, dataclasses.replace(handler, conditions=conditions))
        return integrator.with_problem(recorders=recorders, events=handler)


def _extended(subclass: type[Module], module: Any, *more: Any) -> Module:
    return subclass(*(getattr(module, own.name) for own in dataclasses.fields(module)), *more)


class _StepEnd(NamedTuple):
    t: Time
    earlier_events: Array
    is_event: Array

    @classmethod
    def of(cls, step: Step) -> "_StepEnd":
        if step.event is None:
            return cls(step.end, jnp.int32(0), jnp.array(False))
        return cls(step.end, step.event.earlier_events, step.event.fired.any())


class _StepEnds(StepRecorder):
    interpolates = False

    def entry(self, slot: Array, step: Step) -> _StepEnd:
        return _StepEnd.of(step)


class _AtSavedSteps(AtSteps):
    """Events are matched by their count, since their times differ by the error of the solve."""

    interpolates = True
    step_ends: Recording
    interval: Interval
    is_refined: Array

    def _saved(self, slot: Array) -> _StepEnd:
        count = jnp.minimum((slot + 1) * self.every, self.step_ends.filled)
        return read(self.step_ends.entries, jnp.maximum(count - 1, 0))

    def reaches(self, slot: Array, horizon: SaveHorizon) -> Array:
        saved, count = self._saved(slot), self.step_ends.filled
        is_past = self.interval.distance(saved.t, horizon.t) >= 0
        if horizon.events is not None:
            is_past &= ~saved.is_event & (horizon.events == saved.earlier_events)
            is_past |= horizon.events > saved.earlier_events
        # The last step of a failed solve is reached only up to rounding.
        is_past |= ~self.is_refined & (horizon.steps >= count)
        return is_past & ((slot + 1) * self.every <= count)

    def entry(self, slot: Array, step: Step) -> PyTree:
        saved, own, start = self._saved(slot), _StepEnd.of(step), step.segment.start
        is_at_end = saved.t.since(own.t) == 0
        is_at_end |= own.is_event & (saved.is_event | (saved.earlier_events > own.earlier_events))
        # As the end of a step of constant size, it moves with the start.
        inside = start.plus(lax.stop_gradient(saved.t.since(start)))
        t, y = select(
            is_at_end,
            (own.t.value, step.last_state),
            (inside.value, step.segment.value_near(inside)),
        )
        return t, self.fn(t, y)


class _LoggedConditions(Conditions):
    ts: Array
    fired: Array  # the boolean entries, for each of those times
    interval: Interval
    is_refined: Array

    def _ahead(self, t: Array) -> tuple[Array, Array]:
        """How far each time lies after `t`, and how far it may by rounding."""
        largest = jnp.maximum(jnp.abs(t), jnp.abs(self.interval.start.value))
        return self.interval.direction * (self.ts - t), time_rounding(largest)

    def boolean(self, t: Array, y: Array) -> Array:
        ahead, rounding = self._ahead(t)
        logged = jnp.any(self.fired & (jnp.abs(ahead) <= rounding)[:, None], axis=0)
        is_logged = self.is_refined & (t != self.interval.start.value)
        return jnp.where(is_logged, logged, super().boolean(t, y))

    def time_to_next(self, t: Time) -> Array:
        ahead, rounding = self._ahead(t.value)
        is_to_come = self.is_refined & (ahead > rounding) & jnp.any(self.fired, axis=1)
        return jnp.min(jnp.where(is_to_come, ahead - self.interval.direction * t.offset, jnp.inf))


class _LoggedHandler(ConditionHandler):
    def after_step(
        self,
        problem: Problem,
        loop_state: LoopState,
        trial: TrialStep,
        decision: StepDecision,
        running: Array,
    ) -> tuple[TrialStep, StepDecision]:
        assert isinstance(self.conditions, _LoggedConditions)
        trial, decision = super().after_step(problem, loop_state, trial, decision, running)
        t = select(decision.accept, trial.candidate.t, loop_state.step_state.t)
        h_abs = jnp.minimum(decision.h_abs, self.conditions.time_to_next(t))
        return trial, decision._replace(h_abs=h_abs)
