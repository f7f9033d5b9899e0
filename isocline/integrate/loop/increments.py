"""The increments of the controls over each step.

An event is located on the line through a step. So the solve goes on from it along the controls'
chords, to where that step was to end. No noise is then lost or added, the steps stay where they
were, and the derivative follows the event's time through the noise.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._plumbing import select
from ...solvers.chord import rate_of
from ...system.controls import Walk
from ..common.time import Time
from .problem import Problem
from .state import Chord, LoopState, StepState


def first_chord(problem: Problem, start: StepState) -> Chord | None:
    controls, events = problem.system.controls, problem.events
    if controls is None or not (events.locates_roots and events.has_effects):
        return None
    return Chord(start.t, controls.at_rest(start.y))


def walk_from(problem: Problem, state: StepState) -> Walk | None:
    if (controls := problem.system.controls) is None:
        return None
    t = state.t if state.chord is None else state.chord.end
    return controls.walk_from(t, problem.solver.traits.pieces, state.y.dtype)


def over_step(
    problem: Problem, loop_state: LoopState, h: Array, end: Time
) -> tuple[Array | None, Chord | None, Walk | None, Array | None]:
    """The `moments` of a step, the chord and the walk at its end, and any failure."""
    controls, walk, current = problem.system.controls, loop_state.walk, loop_state.step_state
    if controls is None or walk is None:
        return None, None, None, None
    chord, pieces, dtype = current.chord, problem.solver.traits.pieces, current.y.dtype
    times: Any = [current.t, *(current.t.plus(h * (i / pieces)) for i in range(1, pieces)), end]
    if chord is None:
        moments, walk, failure = controls.moments(walk, times, dtype)
        return moments, None, walk, failure

    resumes = problem.interval.distance(current.t, chord.end) > 0
    times = [chord.end, *(select(resumes, chord.end, t) for t in times[1:])]
    moments, walk, failure = controls.moments(walk, times, dtype)
    rate = jnp.where(resumes, chord.rate, rate_of(jnp.sum(moments[:, 0], axis=0), h))
    straight = jnp.zeros_like(moments).at[:, 0].set((h.astype(dtype) / pieces * rate)[None])
    return jnp.where(resumes, straight, moments), Chord(times[-1], rate), walk, failure


def with_noise(problem: Problem, state: StepState, t: Array, y: Array, drift: Array) -> Array:
    """The slope of the solution just after an event: the `drift`, and what the chord adds."""
    if problem.system.controls is None or state.chord is None:
        return drift
    return drift + problem.system.controls.product(t, y, state.chord.rate)
