"""Taking the very attempts of an earlier run of a solve.

A second run is compiled apart and may round differently, and step control magnifies that. What is
saved step by step would then get the derivatives of other steps.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._plumbing import row
from ...errors import causes
from ..controllers.base import ControllerWrapper, StepDecision, StepError
from ..loop.loop import advance
from ..loop.state import LoopState, Problem, is_running
from ..output.recorders import Recording
from ..output.step_log import AttemptLog, Attempts


def step_log_of(problem: Problem, recordings: list[Recording]) -> Recording | None:
    """The log of attempts, if the outputs depend on which steps the controller chose."""
    logs = [own for r, own in zip(problem.recorders, recordings) if isinstance(r, AttemptLog)]
    return logs[0] if logs and problem.controller.is_adaptive else None


def advance_by(
    step_log: Recording | None, problem: Problem, loop_state: LoopState, recordings: list[Recording]
) -> tuple[LoopState, list[Recording], Array]:
    """`advance`, with the length and the verdict that the `step_log` holds."""
    if step_log is None:
        return advance(problem, loop_state, recordings)
    attempts: Attempts = step_log.entries
    h_abs, accepts = (row(own, loop_state.attempts) for own in (attempts.sizes, attempts.accepted))
    h_abs = jnp.where(loop_state.attempts < step_log.filled, h_abs, loop_state.h_abs)
    problem = dataclasses.replace(problem, controller=_Told(problem.controller, accepts))
    after, recordings, h_abs = advance(problem, loop_state._replace(h_abs=h_abs), recordings)
    is_over = is_running(after) & (after.attempts >= step_log.filled)
    status = jnp.where(is_over, causes.STEP_LIMIT, after.status)
    return after._replace(status=status), recordings, h_abs


class _Told(ControllerWrapper):
    is_adaptive = True

    accepts: Array

    def adapt_step_size(self, step_error: StepError, state: Any) -> StepDecision:
        decision = self.controller.adapt_step_size(step_error, state)
        return decision._replace(accept=self.accepts & step_error.usable, cause=causes.NONE)
