"""The stepping loop: attempt, accept or reject, find events, save."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import any_member, least_member, select, this_member, vary_like
from ..common.time import Time
from ..output.progress import AbstractProgressMeter
from ..output.recorders import Reach, Recording
from .acceptance import judge, status_after
from .discontinuities import meet_breaks, reach_of
from .state import Problem, Progress, is_running
from .step import take_stride

Kept = TypeVar("Kept")


def advance(
    problem: Problem, progress: Progress, recordings: list[Recording]
) -> tuple[Progress, list[Recording], Array]:
    """One turn of the loop, and the length of the step that it attempted."""
    running = this_member(is_running(progress))
    here, steps = progress.position, progress.accepted + 1
    recorders = list(zip(problem.recorders, recordings))

    def is_looked_into(end: Time) -> list[Array]:
        return [r.is_due(own.filled, Reach(end, steps)) for r, own in recorders if r.interpolates]

    stride = take_stride(problem, progress, running, is_looked_into)
    trial, verdict = judge(problem, progress, stride)
    if problem.has_breaks:
        stride, verdict = meet_breaks(problem, progress, stride, verdict, running)
    accept = running & verdict.accept
    reach = reach_of(problem, stride.there, steps, stride.is_last)
    recordings = [r.record(own, stride.step, reach, accept) for r, own in recorders]

    stay = here._replace(stepper=stride.attempt.state_if_rejected)
    advanced = Progress(
        position=select(accept, stride.there, stay),
        length=lax.stop_gradient(verdict.length),
        controller=lax.stop_gradient(verdict.state),
        status=status_after(problem, progress, stride, trial, verdict),
        attempts=progress.attempts + 1,
        accepted=progress.accepted + accept.astype(jnp.int32),
        work=jax.tree.map(jnp.add, progress.work, stride.work),
    )
    length = lax.stop_gradient(jnp.abs(stride.step.piece.h))
    return select(running, advanced, progress), recordings, length


def integrate(
    problem: Problem,
    progress: Progress,
    recordings: list[Recording],
    meter: AbstractProgressMeter | None,
) -> tuple[Progress, list[Recording]]:
    """Steps until the solve ends or fails."""
    return until_done(
        problem, lambda *both: advance(problem, *both)[:2], progress, recordings, meter
    )


def until_done(
    problem: Problem,
    turn: Callable[[Progress, Kept], tuple[Progress, Kept]],
    progress: Progress,
    kept: Kept,
    meter: AbstractProgressMeter | None,
) -> tuple[Progress, Kept]:
    """Repeats `turn` while the solve runs; under `vmap`, while any member's does."""

    def metered_turn(carry: tuple) -> tuple:
        progress, kept = turn(*carry[:2])
        if meter is None:
            return progress, kept, None
        interval = problem.interval
        share = interval.distance(interval.start, progress.position.t) / interval.length
        return (
            progress,
            kept,
            meter.step(carry[2], least_member(jnp.where(is_running(progress), share, 1))),
        )

    start = vary_like((progress, kept, meter and meter.init()), progress.position.y)
    progress, kept, shown = lax.while_loop(
        lambda carry: any_member(is_running(carry[0])), metered_turn, start
    )
    if meter is not None:
        meter.close(shown)
    return progress, kept
