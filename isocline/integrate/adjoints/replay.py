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
from ..controllers.base import Trial, Verdict, WrappedControl
from ..loop.loop import advance
from ..loop.state import Problem, Progress, is_running
from ..output.recorders import Recording
from ..output.step_log import AttemptLog, Attempts


def script_of(problem: Problem, recordings: list[Recording]) -> Recording | None:
    """The log of attempts, if the outputs depend on which steps the controller chose."""
    logs = [own for r, own in zip(problem.recorders, recordings) if isinstance(r, AttemptLog)]
    return logs[0] if logs and problem.control.adaptive else None


def advance_by(
    script: Recording | None, problem: Problem, progress: Progress, recordings: list[Recording]
) -> tuple[Progress, list[Recording], Array]:
    """`advance`, with the length and the verdict that the `script` holds."""
    if script is None:
        return advance(problem, progress, recordings)
    attempts: Attempts = script.entries
    length, accepts = (row(own, progress.attempts) for own in (attempts.sizes, attempts.accepted))
    length = jnp.where(progress.attempts < script.filled, length, progress.length)
    problem = dataclasses.replace(problem, control=_Told(problem.control, accepts))
    after, recordings, length = advance(problem, progress._replace(length=length), recordings)
    is_over = is_running(after) & (after.attempts >= script.filled)
    status = jnp.where(is_over, causes.STEP_LIMIT, after.status)
    return after._replace(status=status), recordings, length


class _Told(WrappedControl):
    adaptive = True

    accepts: Array

    def judge(self, trial: Trial, state: Any) -> Verdict:
        verdict = self.control.judge(trial, state)
        return verdict._replace(accept=self.accepts & trial.usable, cause=causes.NONE)
