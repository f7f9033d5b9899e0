"""The increments of the controls over each step.

An event is located on the line through a step. So the solve goes on from it along the controls'
chords, to where that step was to end. No noise is then lost or added, the steps stay where they
were, and the derivative follows the event's time through the noise.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._plumbing import select
from ...solvers.chord import rate_of
from ..common.time import Time
from .problem import Problem
from .state import StepState


class ControlState(NamedTuple):
    cursors: list
    # These are None unless an event can act within a step.
    front: Time | None  # how far the controls have been read
    rate: Array | None  # of their chords up to there


def first_state(problem: Problem, start: StepState) -> ControlState | None:
    if (controls := problem.system.controls) is None:
        return None
    if problem.events.locates_roots and problem.events.has_effects:
        return ControlState(controls.cursors(start.t), start.t, controls.at_rest(start.y))
    return ControlState(controls.cursors(start.t), None, None)


def front(state: StepState) -> Time | None:
    """The time that a step must not pass, if it starts before it."""
    return state.control_state and state.control_state.front


def over_step(
    problem: Problem, current: StepState, h: Array, end: Time
) -> tuple[Array | None, ControlState | None, Array | None]:
    """The `moments` of a step, the state at its end, and any failure. All None with no controls."""
    if (controls := problem.system.controls) is None:
        return None, None, None
    own, pieces, dtype = current.control_state, problem.solver.traits.pieces, current.y.dtype
    times: Any = [current.t, *(current.t.plus(h * (i / pieces)) for i in range(1, pieces)), end]
    if own.front is None:
        moments, cursors, failure = controls.moments(own.cursors, times, dtype)
        return moments, own._replace(cursors=cursors), failure

    resumes = problem.interval.distance(current.t, own.front) > 0
    times = [own.front, *(select(resumes, own.front, t) for t in times[1:])]
    moments, cursors, failure = controls.moments(own.cursors, times, dtype)
    rate = jnp.where(resumes, own.rate, rate_of(jnp.sum(moments[:, 0], axis=0), h))
    chord = jnp.zeros_like(moments).at[:, 0].set((h.astype(dtype) / pieces * rate)[None])
    return jnp.where(resumes, chord, moments), ControlState(cursors, times[-1], rate), failure


def with_noise(problem: Problem, state: StepState, t: Array, y: Array, drift: Array) -> Array:
    """The slope of the solution just after an event: the `drift`, and what the chords add."""
    controls, own = problem.system.controls, state.control_state
    if controls is None or own.rate is None:
        return drift
    return drift + controls.product(t, y, own.rate)
