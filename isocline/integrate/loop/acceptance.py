"""Whether an attempt stands, and whether the solve goes on after it."""

import jax.numpy as jnp
from jax import Array, lax

from ...errors import causes
from ...system.mass import RoundoffFloor
from ..controllers.base import StepDecision, StepError
from .state import RUNNING, LoopState, Problem, StepState, TrialStep

# A step has vanished when it is this many roundings of the compensated time, or this share of it.
# To cross a jump in the field under a small `atol`, it may have to be below the spacing of floats.
_VANISHING_ROUNDINGS = 16
_VANISHING_SHARE = 2.0**-56
# The field sees the time blurred by this many roundings, and by enough to span a step.
_BLUR_ULPS, _LEAST_BLUR = 2, 2.0**-42


def adapt_step_size(
    problem: Problem, loop_state: LoopState, trial: TrialStep
) -> tuple[StepError, StepDecision]:
    step_error = _step_error(problem, trial, loop_state.h_abs)
    decision = problem.controller.adapt_step_size(step_error, loop_state.controller_state)
    if not problem.controller.is_adaptive:
        return step_error, decision
    h_abs = problem.solver.next_step_size(
        trial.result, decision.accept, step_error.h_abs, decision.h_abs
    )
    return step_error, decision._replace(h_abs=h_abs)


def _step_error(problem: Problem, trial: TrialStep, proposed: Array) -> StepError:
    (_, h, interpolant), result = trial.step.segment, trial.result
    # One sum is non-finite if any of these is. Every stage enters the first bend.
    parts = [
        *interpolant.dense_coeffs[:1],
        result.error if problem.controller.is_adaptive else None,
    ]
    finite = jnp.isfinite(sum((part for part in parts if part is not None), interpolant.y1))
    usable = jnp.all(finite) & (result.failure == causes.NONE)
    # Without its stretch, or a rejected step could be stretched back to the same length for ever.
    h_abs = jnp.where(jnp.abs(h) < proposed, jnp.abs(h), proposed)
    floor = _floor(problem, trial)
    return lax.stop_gradient(
        StepError(
            h_abs, interpolant.y0, interpolant.y1, result.error, usable, result.next_order, floor
        )
    )


def _floor(problem: Problem, trial: TrialStep) -> RoundoffFloor | None:
    """Algebraic variables follow the time at once, so they take on its rounding too.

    That also lets a step as short as that rounding carry them over a jump.
    """
    mass, result, (start, h, _) = problem.system.mass, trial.result, trial.step.segment
    if mass is None or result.floor is None or result.error is None:
        return None
    blur = max(_BLUR_ULPS * float(jnp.finfo(h.dtype).eps), _LEAST_BLUR) * jnp.abs(start.value / h)
    moved = jnp.maximum(jnp.abs(result.increment), jnp.abs(result.error))
    return result.floor._replace(
        of_time=jnp.where(mass.is_algebraic_variable, blur.astype(moved.dtype) * moved, 0)
    )


def status_after(
    problem: Problem,
    loop_state: LoopState,
    trial: TrialStep,
    step_error: StepError,
    decision: StepDecision,
) -> Array:
    """Whether the solve goes on after this attempt, and if not, why."""
    result = trial.result
    if problem.controller.is_adaptive:
        shortest = shortest_step(problem, loop_state.step_state)
        has_vanished = (decision.h_abs < shortest) & (decision.h_abs < step_error.h_abs)
        cause = jnp.where(has_vanished, causes.STEP_VANISHED, decision.cause)
    else:
        cause = jnp.where(step_error.usable, decision.cause, causes.NONFINITE_STEP)
    # If no shorter step can be tried, what spoilt the last attempt is the cause.
    failure = jnp.where(result.failure == causes.NONE, causes.NONFINITE_STEP, result.failure)
    is_spoilt = (cause != causes.NONE) & (cause != causes.TOO_TIGHT) & ~step_error.usable
    cause = jnp.where(is_spoilt | (failure == causes.WRONG_PATTERN), failure, cause)

    status = jnp.where(loop_state.attempts + 1 >= problem.max_steps, causes.STEP_LIMIT, RUNNING)
    status = jnp.where(cause != causes.NONE, cause, status)
    return jnp.where(decision.accept & trial.is_last, causes.NONE, status)


def shortest_step(problem: Problem, step_state: StepState) -> Array:
    time = jnp.abs(step_state.t.value)
    elapsed = problem.interval.distance(problem.interval.start, step_state.t)
    resolution = jnp.maximum(
        _VANISHING_ROUNDINGS * float(jnp.finfo(time.dtype).eps) ** 2 * time,
        _VANISHING_SHARE * jnp.minimum(time, elapsed),
    )
    # Below this a step times a coefficient may be flushed to zero.
    limits = jnp.finfo(step_state.y.dtype)
    return jnp.maximum(resolution, float(limits.tiny / limits.eps))
