"""Whether an attempt stands, and whether the solve goes on after it."""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import epsilon, limit, select
from ...errors import causes
from ..controllers.base import ErrorEstimate, StepDecision
from .problem import Problem
from .state import RUNNING, LoopState, StepState, TrialStep

# A step has vanished when it is this many roundings of the compensated time, or this share of it.
# To cross a jump in the field under a small `atol`, it may have to be below the spacing of floats.
_VANISHING_ROUNDINGS = 16
_VANISHING_SHARE = 2.0**-56
_NEARLY_VANISHED = 64  # times that step; no shrinking step passes over this range
_SLIVER = 0.25


def error_test(
    problem: Problem, loop_state: LoopState, trial: TrialStep
) -> tuple[ErrorEstimate, StepDecision]:
    """Whether the controller accepts the attempt, and the size of the next one."""
    estimate = _estimate(problem, trial, loop_state.h_abs)
    shortest = lax.stop_gradient(shortest_step(problem, loop_state.step_state))
    estimate = estimate._replace(is_shortest=estimate.h_abs < _NEARLY_VANISHED * shortest)
    decision = problem.controller.adapt_step_size(estimate, loop_state.controller_state)
    if not problem.controller.is_adaptive:
        return estimate, decision
    if decision.is_usable is not None:  # which spares a pass over the state
        estimate = estimate._replace(is_usable=decision.is_usable)
    h_abs = problem.solver.next_step_size(
        trial.result, decision.accept, estimate.h_abs, decision.h_abs
    )
    return estimate, decision._replace(h_abs=h_abs)


def _estimate(problem: Problem, trial: TrialStep, proposed: Array) -> ErrorEstimate:
    (start, h, interpolant), result = trial.step.segment, trial.result
    # One sum is non-finite if any of these is. Every stage enters the first dense coefficient.
    parts = [*interpolant.dense_coeffs[:1], *[result.error] * problem.controller.is_adaptive]
    witness, is_sound = sum(parts, interpolant.y1), result.failure == causes.NONE
    is_usable = jnp.all(jnp.isfinite(witness)) & is_sound
    if isinstance(is_sound, Array):
        witness += jnp.where(is_sound, 0, jnp.nan).astype(witness.dtype)
    # Without its stretch, or a rejected step could be stretched back to the same size for ever.
    h_abs = jnp.where(jnp.abs(h) < proposed, jnp.abs(h), proposed)
    roundoff = result.roundoff.with_time_rounding(start.value, h, result.increment, result.error)
    y0, y1, *_ = interpolant
    return lax.stop_gradient(
        ErrorEstimate(
            h_abs, y0, y1, result.error, is_usable, result.next_order, roundoff, witness=witness
        )
    )


def status_after(
    problem: Problem,
    loop_state: LoopState,
    trial: TrialStep,
    estimate: ErrorEstimate,
    decision: StepDecision,
) -> Array:
    """Whether the solve goes on after this attempt, and if not, why."""
    result = trial.result
    if problem.controller.is_adaptive:
        shortest = shortest_step(problem, loop_state.step_state)
        has_vanished = (decision.h_abs < shortest) & (decision.h_abs < estimate.h_abs)
        cause = jnp.where(has_vanished, causes.STEP_VANISHED, decision.cause)
    else:
        cause = jnp.where(estimate.is_usable, decision.cause, causes.NONFINITE_STEP)
    # If no shorter step can be tried, what spoilt the last attempt is the cause.
    failure = jnp.where(result.failure == causes.NONE, causes.NONFINITE_STEP, result.failure)
    is_spoilt = (cause != causes.NONE) & (cause != causes.TOO_TIGHT) & ~estimate.is_usable
    cause = jnp.where(is_spoilt | (failure == causes.WRONG_PATTERN), failure, cause)

    status = jnp.where(loop_state.attempts + 1 >= problem.max_steps, causes.STEP_LIMIT, RUNNING)
    status = jnp.where(cause != causes.NONE, cause, status)
    return jnp.where(decision.accept & trial.is_last, causes.NONE, status)


def shortest_step(problem: Problem, step_state: StepState) -> Array:
    time = jnp.abs(step_state.t.value)
    elapsed = problem.interval.distance(problem.interval.start, step_state.t)
    resolution = jnp.maximum(
        _VANISHING_ROUNDINGS * epsilon(time, 2) * time,
        _VANISHING_SHARE * jnp.minimum(time, elapsed),
    )
    # Below this a step times a coefficient may underflow.
    return jnp.maximum(resolution, limit(step_state.y, lambda limits: limits.tiny / limits.eps))


def unless_sliver(
    loop_state: LoopState, trial: TrialStep, decision: StepDecision, may_be_cut: Array
) -> StepDecision:
    """A step that was cut far short, to land on a given time, says nothing about the next."""
    is_sliver = may_be_cut & (jnp.abs(trial.step.segment.h) < _SLIVER * loop_state.h_abs)
    unchanged = decision._replace(h_abs=loop_state.h_abs, state=loop_state.controller_state)
    return select(is_sliver, unchanged, decision)
