"""Whether an attempt stands, and whether the solve goes on after it."""

import jax.numpy as jnp
from jax import Array, lax

from ...errors import causes
from ...system.mass import Noise
from ..controllers.base import Trial, Verdict
from .state import RUNNING, Position, Problem, Progress, Stride

# A step has vanished when it is this many roundings of the compensated time, or this share of it.
# To cross a jump in the field under a small `atol`, it may have to be below the spacing of floats.
_VANISHING_ROUNDINGS = 16
_VANISHING_SHARE = 2.0**-56
# The field sees the time blurred by this many roundings, and by enough to span a step.
_BLUR_ULPS, _LEAST_BLUR = 2, 2.0**-42


def judge(problem: Problem, progress: Progress, stride: Stride) -> tuple[Trial, Verdict]:
    trial = _trial(problem, stride, progress.length)
    verdict = problem.control.judge(trial, progress.controller)
    if not problem.control.adaptive:
        return trial, verdict
    length = problem.solver.next_length(
        stride.attempt, verdict.accept, trial.length, verdict.length
    )
    return trial, verdict._replace(length=length)


def _trial(problem: Problem, stride: Stride, proposed: Array) -> Trial:
    (_, h, curve), attempt = stride.step.piece, stride.attempt
    # One sum is non-finite if any of these is. Every stage enters the first bend.
    parts = [*curve.bends[:1], attempt.error if problem.control.adaptive else None]
    finite = jnp.isfinite(sum((part for part in parts if part is not None), curve.y1))
    usable = jnp.all(finite) & (attempt.trouble == causes.NONE)
    # Without its stretch, or a rejected step could be stretched back to the same length for ever.
    length = jnp.where(jnp.abs(h) < proposed, jnp.abs(h), proposed)
    noise = _noise(problem, stride)
    return lax.stop_gradient(
        Trial(length, curve.y0, curve.y1, attempt.error, usable, attempt.forecast, noise)
    )


def _noise(problem: Problem, stride: Stride) -> Noise | None:
    """Algebraic variables follow the time at once, so they take on its rounding too.

    That also lets a step as short as that rounding carry them over a jump.
    """
    mass, attempt, (start, h, _) = problem.system.mass, stride.attempt, stride.step.piece
    if mass is None or attempt.noise is None or attempt.error is None:
        return None
    blur = max(_BLUR_ULPS * float(jnp.finfo(h.dtype).eps), _LEAST_BLUR) * jnp.abs(start.value / h)
    moved = jnp.maximum(jnp.abs(attempt.increment), jnp.abs(attempt.error))
    return attempt.noise._replace(
        of_time=jnp.where(mass.is_slaved, blur.astype(moved.dtype) * moved, 0)
    )


def status_after(
    problem: Problem, progress: Progress, stride: Stride, trial: Trial, verdict: Verdict
) -> Array:
    """Whether the solve goes on after this attempt, and if not, why."""
    attempt = stride.attempt
    if problem.control.adaptive:
        shortest = shortest_step(problem, progress.position)
        has_vanished = (verdict.length < shortest) & (verdict.length < trial.length)
        cause = jnp.where(has_vanished, causes.STEP_VANISHED, verdict.cause)
    else:
        cause = jnp.where(trial.usable, verdict.cause, causes.NONFINITE_STEP)
    # If no shorter step can be tried, what spoilt the last attempt is the cause.
    trouble = jnp.where(attempt.trouble == causes.NONE, causes.NONFINITE_STEP, attempt.trouble)
    is_spoilt = (cause != causes.NONE) & (cause != causes.TOO_TIGHT) & ~trial.usable
    cause = jnp.where(is_spoilt | (trouble == causes.WRONG_PATTERN), trouble, cause)

    status = jnp.where(progress.attempts + 1 >= problem.max_steps, causes.STEP_LIMIT, RUNNING)
    status = jnp.where(cause != causes.NONE, cause, status)
    return jnp.where(verdict.accept & stride.is_last, causes.NONE, status)


def shortest_step(problem: Problem, position: Position) -> Array:
    time = jnp.abs(position.t.value)
    elapsed = problem.interval.distance(problem.interval.start, position.t)
    resolution = jnp.maximum(
        _VANISHING_ROUNDINGS * float(jnp.finfo(time.dtype).eps) ** 2 * time,
        _VANISHING_SHARE * jnp.minimum(time, elapsed),
    )
    # Below this a step times a coefficient may be flushed to zero.
    limits = jnp.finfo(position.y.dtype)
    return jnp.maximum(resolution, float(limits.tiny / limits.eps))
