"""One attempt: how far to go, and where the stepper gets."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import cond_any, select
from ...solvers.base import AbstractSolver, DenseCoefficients, StepResult, StepSpan, within
from ...solvers.interpolant import Interpolant
from ...system.nonnegative import at_least_zero, conservative_projection, projected
from ...system.projection import Projection
from ..common.time import Time
from ..common.tstops import limits_before
from ..output.recorders import Segment, Step
from .state import LoopState, Problem, StepState, TrialStep

# A step is stretched to a stop that it misses by rounding alone, and never by more than this share.
_STRETCH_ULPS = 4
_MOST_STRETCH = 1 / 16


def try_step(
    problem: Problem,
    loop_state: LoopState,
    running: Array,
    needs_dense_output: Callable[[Time], list[Array]],
) -> TrialStep:
    """Attempts the next step. Its interior is worked out only if something would look there."""
    system, solver, current = problem.system, problem.solver, loop_state.step_state
    h, end, hits_tstop = next_step(problem, loop_state, running)
    is_last, limits = (
        hits_tstop & next_tstop(problem, current)[1],
        limits_before(problem.tstops, current.tstop),
    )
    first, last = within(limits, current.t.value), within(limits, end.value)
    span = StepSpan(first, current.t.offset, h, last, is_last, limits)
    result = solver.attempt(system, span, current.y, current.solver_state)
    candidate = _move(current, result, end)
    ends = candidate.y, result.increment
    is_searched = problem.conditions is not None and problem.conditions.has_real
    if system.nonnegative is not None:
        result, candidate = _project(problem, current, result, candidate, span)
        if not is_searched:  # lifting the curve too would move its zero
            ends = candidate.y, result.increment

    inside = DenseCoefficients(zero_dense_coeffs(solver, current.y), jnp.int32(0))
    compute = functools.partial(solver.dense_output, system, span, current.y, result)
    if is_searched:
        inside = compute()
    elif wishes := needs_dense_output(end):
        inside = cond_any(
            running & functools.reduce(jnp.logical_or, wishes), compute, inside, current.y
        )

    interpolant = Interpolant(current.y, *ends, inside.dense_coeffs)
    stats = result.stats._replace(evaluations=result.stats.evaluations + inside.evaluations)
    return TrialStep(
        Step(Segment(current.t, h, interpolant), end), candidate, result, stats, hits_tstop, is_last
    )


def next_tstop(problem: Problem, step_state: StepState) -> tuple[Time, Array]:
    """The time that the next step must not pass, and whether the solve ends there."""
    tstops = problem.tstops
    if tstops is None or step_state.tstop is None:
        return problem.interval.end, jnp.array(True)
    return tstops.times.at(step_state.tstop), step_state.tstop >= tstops.last


def next_step(problem: Problem, loop_state: LoopState, running: Array) -> tuple[Array, Time, Array]:
    """The signed step to attempt, the time at which it ends, and whether that is a stop."""
    interval, t, h_abs = problem.interval, loop_state.step_state.t, loop_state.h_abs
    tstop, _ = next_tstop(problem, loop_state.step_state)
    largest_time = jnp.maximum(jnp.abs(interval.start.value), jnp.abs(tstop.value))
    remaining = interval.distance(t, tstop)
    rounding = _STRETCH_ULPS * interval.eps * largest_time
    hits_tstop = (h_abs >= remaining - rounding) & (h_abs >= remaining * (1 - _MOST_STRETCH))
    h = jnp.where(hits_tstop, tstop.since(t), interval.direction * h_abs)
    h = jnp.where(running, h, 0)
    return h, select(hits_tstop, tstop, t.plus(h)), hits_tstop


def _move(current: StepState, result: StepResult, end: Time) -> StepState:
    """Adds the increment with compensation, so that those below the spacing of `y` add up."""
    addend = result.increment + current.compensation
    y = current.y + addend
    compensation = lax.stop_gradient(addend - (y - current.y))
    return current._replace(
        t=end, y=y, compensation=compensation, solver_state=result.state_if_accepted
    )


def _project(
    problem: Problem, current: StepState, result: StepResult, candidate: StepState, span: StepSpan
) -> tuple[StepResult, StepState]:
    """Lifts the components that must not be negative, and counts that as an error."""
    system = problem.system
    end = lax.stop_gradient(at_least_zero(candidate.y, system.nonnegative))
    shift = end - lax.stop_gradient(candidate.y)
    if result.error is not None:
        result = result._replace(error=jnp.maximum(jnp.abs(result.error), shift))
    if system.mass is not None:  # lifting would break the other equations
        return result, candidate
    projection, evaluations = (
        Projection(system, span.end, span.h.astype(end.dtype), current.y, end, shift),
        0,
    )
    if not problem.controller.is_adaptive:
        projection, evaluations = conservative_projection(projection)
    y, is_projected, solver = projected(projection, candidate.y), jnp.any(shift > 0), problem.solver
    projection = projection._replace(y=y)
    solver_state = cond_any(
        is_projected,
        lambda: solver.after_projection(projection, candidate.solver_state),
        candidate.solver_state,
        y,
    )
    always, each = solver.innermost.evaluations_after_projection
    evaluations += always * is_projected.astype(jnp.int32) + each * projection.is_depleted.sum(
        dtype=jnp.int32
    )
    result = result._replace(
        increment=result.increment + (y - candidate.y),
        stats=result.stats._replace(evaluations=result.stats.evaluations + evaluations),
    )
    return result, candidate._replace(
        y=y,
        compensation=jnp.where(projection.correction > 0, 0, candidate.compensation),
        solver_state=solver_state,
    )


def zero_dense_coeffs(solver: AbstractSolver, y: Array) -> Array:
    """The bends of a straight line."""
    return jnp.zeros((solver.interpolant_degree - 1, y.size), y.dtype)
