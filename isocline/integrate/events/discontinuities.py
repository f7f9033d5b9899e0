"""The handler for tstops: times that steps land on, and at which the field may jump."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import batch_mask, cond_any, row, select
from ...errors import causes
from ..controllers.base import StepDecision
from ..loop.acceptance import unless_sliver
from ..loop.problem import Ending, EventHandler, Problem
from ..loop.state import LoopState, StepState, TrialStep
from ..loop.step import next_tstop
from ..output.recorders import Step
from .reinit import Reinit, can_reinit, reinit, step_size_after


class Resolution(NamedTuple):
    """The end of an accepted step, once its discontinuities have been handled."""

    candidate: StepState
    before: Array  # the state before any effect
    stands: Array  # false if the step is rejected after all
    h_abs: Array  # of the next attempt
    cause: Array
    evaluations: Array
    doubt: Array  # as in `EventOutcome`


class TStopHandler(EventHandler):
    """Moves on to the next tstop, and reinitialises at a jump. `ConditionHandler` adds events."""

    is_empty = False

    def after_step(
        self,
        problem: Problem,
        loop_state: LoopState,
        trial: TrialStep,
        decision: StepDecision,
        running: Array,
    ) -> tuple[TrialStep, StepDecision]:
        candidate = past_tstop(trial, trial.hits_tstop)
        decision = _beside_tstops(problem, loop_state, trial, decision, candidate)
        candidate, may_fire = self._screened(problem, trial.step, candidate)
        is_due = is_jump(problem, loop_state.step_state, trial.hits_tstop) | may_fire
        is_due &= running & decision.accept

        def resolved() -> Resolution:
            return self._resolved(problem, loop_state, trial, decision.h_abs, batch_mask(is_due))

        no_cause, zero = jnp.asarray(causes.NONE), jnp.zeros_like(candidate.t.value)
        end = Resolution(
            candidate, candidate.y, jnp.array(True), decision.h_abs, no_cause, jnp.int32(0), zero
        )
        if can_reinit(problem) or may_fire is not False:
            end = cond_any(is_due, resolved, end, candidate.y)
        has_failed = end.cause != causes.NONE
        trial = self._ended(trial, end.candidate, end.before, end.doubt)
        trial = trial.with_evaluations(end.evaluations)
        decision = StepDecision(
            accept=decision.accept & end.stands,
            h_abs=end.h_abs,
            state=select(end.stands, decision.state, loop_state.controller_state),
            cause=jnp.where(has_failed, end.cause, decision.cause),
        )
        return trial._replace(is_last=trial.is_last & ~has_failed), decision

    def replay(
        self, problem: Problem, current: StepState, trial: TrialStep, landing: Any, theta: Array
    ) -> TrialStep:
        return trial._replace(candidate=_across_jump(problem, current, trial, True).step_state)

    def finalise(self, problem: Problem, end: LoopState) -> Ending:
        last, interval = end.step_state, problem.interval
        return Ending(is_jump(problem, last, interval.distance(last.t, interval.end) == 0))

    def _screened(
        self, problem: Problem, step: Step, candidate: StepState
    ) -> tuple[StepState, Array | bool]:
        """`candidate` if no condition fires in the step, and whether one may. This is cheap."""
        return candidate, False

    def _resolved(
        self, problem: Problem, loop_state: LoopState, trial: TrialStep, h_abs: Array, wanted: Array
    ) -> Resolution:
        """The rare and costly part."""
        restart = _across_jump(problem, loop_state.step_state, trial, wanted)
        h_abs, evaluations = lax.stop_gradient(step_size_after(problem, restart, h_abs))
        before, zero = trial.candidate.y, jnp.zeros_like(trial.candidate.t.value)
        return Resolution(
            restart.step_state, before, jnp.array(True), h_abs, restart.cause, evaluations, zero
        )

    def _ended(
        self, trial: TrialStep, candidate: StepState, before: Array, doubt: Array
    ) -> TrialStep:
        return trial._replace(candidate=candidate)


def past_tstop(trial: TrialStep, is_at_tstop: Array) -> StepState:
    candidate = trial.candidate
    if candidate.tstop is None:
        return candidate
    moves_on = is_at_tstop & ~trial.is_last
    return candidate._replace(tstop=candidate.tstop + moves_on.astype(jnp.int32))


def is_jump(problem: Problem, current: StepState, is_at_tstop: Array) -> Array:
    tstops = problem.tstops
    if tstops is None or tstops.is_jump is None or current.tstop is None:
        return jnp.array(False)
    return is_at_tstop & row(tstops.is_jump, current.tstop)


def _across_jump(
    problem: Problem, current: StepState, trial: TrialStep, wanted: Array | bool
) -> Reinit:
    is_due = is_jump(problem, current, trial.hits_tstop) & ~trial.is_last
    return reinit(problem, current, past_tstop(trial, trial.hits_tstop), wanted & is_due)


def _beside_tstops(
    problem: Problem,
    loop_state: LoopState,
    trial: TrialStep,
    decision: StepDecision,
    candidate: StepState,
) -> StepDecision:
    """The decision, such that a step shortened by a tstop does not shorten the later ones."""
    if problem.tstops is None or not problem.controller.is_adaptive:
        return decision
    if problem.solver.history.is_multistep:  # it recovers slowly from a sliver, so leaves none
        remaining = problem.interval.distance(candidate.t, next_tstop(problem, candidate)[0])
        halves = decision.accept & (decision.h_abs < remaining) & (remaining < 2 * decision.h_abs)
        h_abs = jnp.where(halves, remaining / 2, decision.h_abs)
        return decision._replace(h_abs=lax.stop_gradient(h_abs))
    return unless_sliver(loop_state, trial, decision, decision.accept)
