"""The stepping loop: attempt, accept or reject, find events, save."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import batch_min, masked_loop, select
from ..common.time import Time
from ..output.progress import AbstractProgressMeter
from ..output.recorders import Recording, SaveHorizon
from . import delayed
from .acceptance import error_test, status_after
from .problem import Problem
from .state import LoopState, is_running
from .step import try_step

Carry = TypeVar("Carry")


def advance(
    problem: Problem, loop_state: LoopState, recordings: list[Recording], running: Array
) -> tuple[LoopState, list[Recording], Array]:
    """One turn of the loop, and the size of the step that it attempted.

    Under `vmap` it leaves a member that is not `running` as it is.
    """
    current, steps = loop_state.step_state, loop_state.accepted + 1
    recorders = list(zip(problem.recorders, recordings))

    def needs_dense_output(end: Time) -> list[Array]:
        horizon = SaveHorizon(end, steps)
        return [r.is_due(own.filled, horizon) for r, own in recorders if r.interpolates]

    trial = try_step(problem, loop_state, running, needs_dense_output)
    estimate, decision = error_test(problem, loop_state, trial)
    seen = delayed.as_in(problem, trial)
    trial, decision = problem.events.after_step(seen, loop_state, trial, decision, running)
    accept = running & decision.accept
    if problem.delays is not None:
        past, trial, decision = delayed.finish(problem, loop_state, trial, decision, accept)
        loop_state = loop_state._replace(past=past)  # too large to choose between
    horizon = problem.events.save_horizon(problem, trial.candidate, steps, trial.is_last)
    recordings = [r.record(own, trial.step, horizon, accept) for r, own in recorders]

    stay = current._replace(solver_state=trial.result.state_if_rejected)
    advanced = LoopState(
        step_state=select(accept, trial.candidate, stay),
        h_abs=lax.stop_gradient(decision.h_abs),
        controller_state=lax.stop_gradient(decision.state),
        status=status_after(problem, loop_state, trial, estimate, decision),
        attempts=loop_state.attempts + 1,
        accepted=loop_state.accepted + accept.astype(jnp.int32),
        stats=loop_state.stats.plus(trial.result.stats),
        walk=select(accept, trial.walk, loop_state.walk),
        past=loop_state.past,
    )
    h_abs = lax.stop_gradient(jnp.abs(trial.step.segment.h))
    return select(running, advanced, loop_state), recordings, h_abs


def until_done(
    problem: Problem,
    turn: Callable[[LoopState, Carry, Array], tuple],
    loop_state: LoopState,
    carry: Carry,
    meter: AbstractProgressMeter | None,
) -> tuple[LoopState, Carry]:
    """Repeats `turn`, which is `advance` or wraps it, until the solve ends or fails."""

    def metered_turn(last: tuple, running: Array) -> tuple:
        loop_state, carry, *_ = turn(last[0], last[1], running)
        if meter is None:
            return loop_state, carry, None
        interval = problem.interval
        share = interval.distance(interval.start, loop_state.step_state.t) / interval.length
        slowest = batch_min(jnp.where(is_running(loop_state), share, 1))
        return loop_state, carry, meter.step(last[2], slowest)

    start, y = (loop_state, carry, meter and meter.init()), loop_state.step_state.y
    loop_state, carry, shown = masked_loop(lambda last: is_running(last[0]), metered_turn, start, y)
    if meter is not None:
        meter.close(shown)
    return loop_state, carry
