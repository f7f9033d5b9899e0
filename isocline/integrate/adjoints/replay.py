"""Taking the very attempts of an earlier run of a solve.

A second run is compiled apart and may round differently, and step control magnifies that. What is
saved step by step would then get the derivatives of other steps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ...errors import causes
from ..controllers.base import ControllerWrapper, ErrorEstimate, StepDecision
from ..loop.loop import advance
from ..loop.problem import Problem
from ..loop.state import LoopState, is_running
from ..output.buffers import read, unused, write
from ..output.recorders import Recording


class _Attempt(NamedTuple):
    size: Array
    accepted: Array
    next_order: Array | None  # if a replay would not choose the same one by itself


class StepLog(NamedTuple):
    filled: Array
    attempts: _Attempt

    @classmethod
    def among(cls, problem: Problem, recordings: list[Recording]) -> "StepLog | None":
        """The solve's own, if its outputs depend on which steps the controller chose."""
        own = problem.by_name(recordings).get("attempts")
        if own is None or not problem.controller.is_adaptive:
            return None
        return cls(own.filled, _Attempt(own.entries.sizes, own.entries.accepted, None))

    @classmethod
    def empty(cls, problem: Problem, first: LoopState) -> "StepLog":
        example = _attempt(problem, first, first, first.h_abs)
        return cls(jnp.int32(0), unused(example, problem.max_steps + 1))

    def appended(
        self, problem: Problem, before: LoopState, after: LoopState, h_abs: Array
    ) -> "StepLog":
        fits = (after.attempts > before.attempts) & (self.filled < problem.max_steps)
        attempts = write(self.attempts, self.filled, _attempt(problem, before, after, h_abs), fits)
        return StepLog(self.filled + fits.astype(jnp.int32), attempts)


def _attempt(problem: Problem, before: LoopState, after: LoopState, h_abs: Array) -> _Attempt:
    order = problem.solver.history.order(after.step_state.solver_state)
    return _Attempt(h_abs, after.accepted > before.accepted, order)


def advance_by(
    step_log: StepLog | None,
    problem: Problem,
    loop_state: LoopState,
    recordings: list[Recording],
    running: Array,
) -> tuple[LoopState, list[Recording], Array]:
    """`advance`, with the step size and the decisions that any `step_log` holds."""
    if step_log is None:
        return advance(problem, loop_state, recordings, running)
    logged: _Attempt = read(step_log.attempts, loop_state.attempts)
    is_logged = running & (loop_state.attempts < step_log.filled)
    loop_state = loop_state._replace(h_abs=jnp.where(is_logged, logged.size, loop_state.h_abs))
    controller = _ReplayController(problem.controller, logged.accepted)
    problem = dataclasses.replace(problem, controller=controller)
    after, recordings, h_abs = advance(problem, loop_state, recordings, running)
    if logged.next_order is not None:
        history, own = problem.solver.history, after.step_state.solver_state
        own = history.with_order(own, jnp.where(is_logged, logged.next_order, history.order(own)))
        after = after._replace(step_state=after.step_state._replace(solver_state=own))
    is_over = is_running(after) & (after.attempts >= step_log.filled)
    status = jnp.where(is_over, causes.STEP_LIMIT, after.status)
    return after._replace(status=status), recordings, h_abs


class _ReplayController(ControllerWrapper):
    accepts: Array

    def adapt_step_size(self, estimate: ErrorEstimate, state: Any) -> StepDecision:
        # The log has the next step size too, so the error is not even measured.
        return StepDecision(self.accepts & estimate.is_usable, estimate.h_abs, state, causes.NONE)
