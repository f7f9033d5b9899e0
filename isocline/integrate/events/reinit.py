"""Going on from an event or a jump: effects, constraints, and a stepper that starts afresh."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import all_finite, batch_mask, cond_any, select, straight_through
from ...errors import causes
from ...system.consistent_init import consistent, slope_at
from ..common.time import Time
from ..loop.acceptance import shortest_step
from ..loop.increments import with_noise
from ..loop.problem import Problem
from ..loop.state import StepState
from ..loop.step import one_sided_time


class Reinit(NamedTuple):
    step_state: StepState
    slope: Array  # only if it `happened`
    happened: Array
    cause: Array  # of a failure


def reinit(
    problem: Problem,
    current: StepState,
    end: StepState,
    wanted: Array,
    affect: Callable[[StepState], Array] = lambda state: state.y,
    lead: Array | None = None,
) -> Reinit:
    """The `end` of a step from `current`, after its effects and with the stepper started afresh.

    `lead` is zero in value. It is how much later than `end` the effects come.
    """
    system, solver, probe = problem.system, problem.solver, problem.interval.probe

    def afresh() -> Reinit:
        # The other members of a batch may have ended where the field has no derivative.
        start = select(batch_mask(wanted), end, lax.stop_gradient(current))
        t, y = one_sided_time(problem, start), affect(start)
        is_finite = all_finite(y)
        y, cause = consistent(system, t, probe, y, may_leap=False)
        slope = slope_at(system, t, probe, y)
        if lead is not None:
            y = shifted_by(-lead, y, slope)
            slope = straight_through(slope_at(system, t, probe, y), slope)

        solver_state = solver.restart(system, t, y, slope, start.solver_state)
        state = start._replace(y=y, compensation=jnp.zeros_like(y), solver_state=solver_state)
        cause = jnp.where(cause == causes.NONE, cause, causes.INCONSISTENT_RESTART)
        slope = with_noise(problem, start, t, y, slope)
        return Reinit(state, slope, wanted, jnp.where(is_finite, cause, causes.NONFINITE_EFFECT))

    unchanged = Reinit(end, jnp.zeros_like(end.y), wanted, jnp.asarray(causes.NONE))
    return cond_any(wanted, afresh, unchanged, end.y) if can_reinit(problem) else unchanged


def step_size_after(problem: Problem, restart: Reinit, h_abs: Array) -> tuple[Array, Array]:
    """The next step size, and the evaluations of the whole reinitialisation.

    A multistep method starts again at order 1, with a step to match.
    """
    evaluations = restart.happened.astype(jnp.int32)
    is_estimated = problem.controller.is_adaptive and problem.solver.history.is_multistep
    if not (is_estimated and can_reinit(problem)):
        return h_abs, evaluations
    problem, (state, slope, happened, _) = lax.stop_gradient((problem, restart))
    start = Time(one_sided_time(problem, state), state.t.offset)
    rest = dataclasses.replace(problem.interval, start=start)
    fresh = problem.controller.restart_step_size(problem.system, rest, state.y, slope)
    fresh = jnp.maximum(fresh, shortest_step(problem, state))
    return jnp.where(happened, fresh, h_abs), 2 * evaluations


def can_reinit(problem: Problem) -> bool:
    has_jumps = problem.tstops is not None and problem.tstops.is_jump is not None
    return has_jumps or problem.events.has_effects


def shifted_by(lead: Array, y: Array, slope: Array) -> Array:
    """`y`, with its derivative in a time `lead` that is zero in value."""
    return straight_through(y + lead.astype(y.dtype) * jnp.where(jnp.isfinite(slope), slope, 0), y)
