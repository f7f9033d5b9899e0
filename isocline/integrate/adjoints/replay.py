"""Taking the very attempts of an earlier run of a solve.

A second run is compiled apart and may round differently, and step control magnifies that. What is
saved step by step would then get the derivatives of other steps.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from ...errors import causes
from ..controllers.base import ControllerWrapper, ErrorEstimate, StepDecision
from ..loop.loop import advance
from ..loop.problem import Problem
from ..loop.state import LoopState, is_running
from ..output.buffers import read
from ..output.recorders import Recording
from ..output.step_log import Attempts


def step_log_of(problem: Problem, recordings: list[Recording]) -> Recording | None:
    """The log of attempts, if the outputs depend on which steps the controller chose."""
    return problem.by_name(recordings).get("attempts") if problem.controller.is_adaptive else None


def advance_by(
    step_log: Recording | None,
    problem: Problem,
    loop_state: LoopState,
    recordings: list[Recording],
    running: Array,
) -> tuple[LoopState, list[Recording], Array]:
    """`advance`, with the step size and the decision that any `step_log` holds."""
    if step_log is None:
        return advance(problem, loop_state, recordings, running)
    logged: Attempts = read(step_log.entries, loop_state.attempts)
    h_abs = jnp.where(loop_state.attempts < step_log.filled, logged.sizes, loop_state.h_abs)
    controller = _ReplayController(problem.controller, logged.accepted)
    problem = dataclasses.replace(problem, controller=controller)
    loop_state = loop_state._replace(h_abs=h_abs)
    after, recordings, h_abs = advance(problem, loop_state, recordings, running)
    is_over = is_running(after) & (after.attempts >= step_log.filled)
    status = jnp.where(is_over, causes.STEP_LIMIT, after.status)
    return after._replace(status=status), recordings, h_abs


class _ReplayController(ControllerWrapper):
    accepts: Array

    def adapt_step_size(self, estimate: ErrorEstimate, state: Any) -> StepDecision:
        # The log has the next step size too, so the error is not even measured.
        return StepDecision(self.accepts & estimate.is_usable, estimate.h_abs, state, causes.NONE)
