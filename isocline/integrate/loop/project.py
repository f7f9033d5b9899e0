"""Brings the end of a step back into the system's `Domain`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import cond_any
from ...solvers.stepper import StepResult, StepSpan
from ...system.projection import Projection
from .problem import Problem
from .state import StepState


def project(
    problem: Problem, span: StepSpan, y0: Array, result: StepResult, candidate: StepState
) -> tuple[StepResult, StepState]:
    """The step from `y0` with its end projected. The correction counts as an error."""
    system = problem.system
    # What noise takes below zero stays hidden in the state, or each visit would add to the mean:
    # the full truncation of Lord, Koekkoek & van Dijk (2010), Quant. Finance 10, 177-194.
    if not system.domain.is_bounded or system.controls is not None:
        return result, candidate
    end = lax.stop_gradient(system.domain.clip(candidate.y))
    correction = end - lax.stop_gradient(candidate.y)
    if result.error is not None:
        result = result._replace(error=jnp.maximum(jnp.abs(result.error), correction))
    if system.has_mass:  # projecting would break the other equations
        return result, candidate

    projection = Projection(system, span.end, span.h.astype(end.dtype), y0, end, correction)
    if not problem.controller.is_adaptive:
        projection, evaluations = projection.conservative()
        result = result._replace(stats=result.stats.with_evaluations(evaluations))
    projection = projection.differentiated_from(candidate.y)

    def restarted() -> tuple[Any, Array]:
        state, evaluations = problem.solver.after_projection(projection, candidate.solver_state)
        return state, jnp.int32(evaluations)

    y, unchanged = projection.y, (candidate.solver_state, jnp.int32(0))
    solver_state, evaluations = cond_any(jnp.any(correction > 0), restarted, unchanged, y)
    result = result._replace(
        increment=result.increment + (y - candidate.y),
        stats=result.stats.with_evaluations(evaluations),
    )
    compensation = jnp.where(projection.correction > 0, 0, candidate.compensation)
    return result, candidate._replace(y=y, compensation=compensation, solver_state=solver_state)
