"""The stepping loop: attempt, accept or reject, find events, save."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import batch_any, batch_mask, batch_min, select, vary_like
from ..common.time import Time
from ..output.progress import AbstractProgressMeter
from ..output.recorders import Recording, SaveHorizon
from .acceptance import adapt_step_size, status_after
from .discontinuities import handle_discontinuities, save_horizon
from .state import LoopState, Problem, is_running
from .step import try_step

Kept = TypeVar("Kept")


def advance(
    problem: Problem, loop_state: LoopState, recordings: list[Recording]
) -> tuple[LoopState, list[Recording], Array]:
    """One turn of the loop, and the length of the step that it attempted."""
    running = batch_mask(is_running(loop_state))
    current, steps = loop_state.step_state, loop_state.accepted + 1
    recorders = list(zip(problem.recorders, recordings))

    def needs_dense_output(end: Time) -> list[Array]:
        return [
            r.is_due(own.filled, SaveHorizon(end, steps)) for r, own in recorders if r.interpolates
        ]

    trial = try_step(problem, loop_state, running, needs_dense_output)
    step_error, decision = adapt_step_size(problem, loop_state, trial)
    if problem.has_discontinuities:
        trial, decision = handle_discontinuities(problem, loop_state, trial, decision, running)
    accept = running & decision.accept
    horizon = save_horizon(problem, trial.candidate, steps, trial.is_last)
    recordings = [r.record(own, trial.step, horizon, accept) for r, own in recorders]

    stay = current._replace(solver_state=trial.result.state_if_rejected)
    advanced = LoopState(
        step_state=select(accept, trial.candidate, stay),
        h_abs=lax.stop_gradient(decision.h_abs),
        controller_state=lax.stop_gradient(decision.state),
        status=status_after(problem, loop_state, trial, step_error, decision),
        attempts=loop_state.attempts + 1,
        accepted=loop_state.accepted + accept.astype(jnp.int32),
        stats=jax.tree.map(jnp.add, loop_state.stats, trial.stats),
    )
    h_abs = lax.stop_gradient(jnp.abs(trial.step.segment.h))
    return select(running, advanced, loop_state), recordings, h_abs


def integrate(
    problem: Problem,
    loop_state: LoopState,
    recordings: list[Recording],
    meter: AbstractProgressMeter | None,
) -> tuple[LoopState, list[Recording]]:
    """Steps until the solve ends or fails."""
    return until_done(
        problem, lambda *both: advance(problem, *both)[:2], loop_state, recordings, meter
    )


def until_done(
    problem: Problem,
    turn: Callable[[LoopState, Kept], tuple[LoopState, Kept]],
    loop_state: LoopState,
    kept: Kept,
    meter: AbstractProgressMeter | None,
) -> tuple[LoopState, Kept]:
    """Repeats `turn` while the solve runs; under `vmap`, while any member's does."""

    def metered_turn(carry: tuple) -> tuple:
        loop_state, kept = turn(*carry[:2])
        if meter is None:
            return loop_state, kept, None
        interval = problem.interval
        share = interval.distance(interval.start, loop_state.step_state.t) / interval.length
        return (
            loop_state,
            kept,
            meter.step(carry[2], batch_min(jnp.where(is_running(loop_state), share, 1))),
        )

    start = vary_like((loop_state, kept, meter and meter.init()), loop_state.step_state.y)
    loop_state, kept, shown = lax.while_loop(
        lambda carry: batch_any(is_running(carry[0])), metered_turn, start
    )
    if meter is not None:
        meter.close(shown)
    return loop_state, kept
