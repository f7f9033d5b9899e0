"""The sizes that a solve shows: of its states, its field, and a telling change in a parameter.

They make the control of a derivative's error independent of units, and of parameters being zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import pseudo_random_like, repeat, row, spread_share, vary_like
from ..._plumbing.derivatives import Leaves
from ...system.layout import Layout
from ..common.time import Time
from ..controllers.tolerance import Tolerance
from ..loop.problem import Problem
from ..output.recorders import Recording, SaveHorizon, Step, SummaryRecorder
from .checkpoints import Tape

# The field is sampled at this many steps, and if it depends on time, at this many other times.
_STATES, _TIMES = 5, 12
# Samples lie this share of its size off the solution, where a balanced reaction has an effect too.
_DISPLACEMENT = 2.0**-7

Field = Callable[[Leaves, Array, Array], Array]  # of some parameters, the time and the state


class _Sample(NamedTuple):
    t: Array
    y: Array
    number: Array


class Survey(NamedTuple):
    peak: Array  # the largest size of each component
    samples: Tape  # the state at evenly many steps


class Surveyor(SummaryRecorder):
    def entry(self, slot: Array, step: Step) -> PyTree:
        return lax.stop_gradient(step.last_state)

    def empty(self, example: Step) -> Recording:
        t, y = lax.stop_gradient((example.end.value, example.segment.interpolant.y0))
        samples = _Sample(*(jnp.stack([x] * (_STATES + 1)) for x in (t, y, jnp.int32(0))))
        return Recording(jnp.int32(0), Survey(jnp.abs(y), Tape(samples, jnp.int32(1))))

    def record(
        self, recording: Recording, step: Step, horizon: SaveHorizon, accepted: Array
    ) -> Recording:
        (peak, samples), index = recording.entries, horizon.steps - 1
        t, y = lax.stop_gradient(step.end.value), self.entry(index, step)
        peak = jnp.where(accepted, jnp.maximum(peak, jnp.abs(y)), peak)
        samples = samples.offer(_Sample(t, y, index), accepted)
        return recording._replace(entries=Survey(peak, samples))


class Scales:
    """Of a solve that got to `end`. Nothing that it is given may have a derivative."""

    def __init__(self, problem: Problem, tolerance: Tolerance, survey: Survey, end: Time):
        self.system, self.start, self.survey = problem.system, problem.interval.start, survey
        # A callback may check that the field is evaluated only where the solution goes.
        self.is_guarded = self.system.field.calls_host()
        self.span = end.since(self.start)
        # Below atol / rtol, the tolerances count a component as that large.
        peak, has_rtol = self.system.layout.magnitude(survey.peak), tolerance.rtol > 0
        self.atol = tolerance.absolute(peak)
        least = jnp.where(has_rtol, self.atol / tolerance.rtol, jnp.max(peak))
        size = peak + jnp.where(jnp.isfinite(least), least, 0)
        self.size = jnp.where(size > 0, size, jnp.where(jnp.any(size > 0), jnp.max(size), 1))
        self.rate = self._largest(self._response, self.size)

    def effects(self, field: Field, parameters: Leaves) -> Array:
        """For each entry of the `parameters`, flat: how it moves the field, in units of `rate`."""
        layout = Layout.of(parameters)

        def effect(i: Array) -> Array:
            weights = pseudo_random_like(self.size, i) / self.rate
            value, pullback = jax.vjp(field, parameters, *self._displaced(i))
            return layout.flatten(pullback(vary_like(weights, value))[0])

        return self._largest(effect, layout.flatten(parameters))

    def effect(self, field: Field, parameters: Leaves, change: Leaves) -> Array:
        """How far this `change` of the parameters moves the field, in units of `rate`."""

        def effect(i: Array) -> Array:
            return self._effect(field, parameters, change, self._displaced(i))

        return self._largest(effect, self.rate[0])

    def effect_near(
        self, field: Field, parameters: Leaves, change: Leaves, t: Array, y: Array
    ) -> Array:
        """The same beside one more point of the solution."""
        return self._effect(field, parameters, change, vary_like((t, self._beside(y, 0)), y))

    def _effect(self, field: Field, parameters: Leaves, change: Leaves, point: tuple) -> Array:
        moved = jax.jvp(field, (parameters, *point), (change, *map(jnp.zeros_like, point)))[1]
        shares = jnp.abs(moved) / self.rate
        return jnp.max(jnp.where(jnp.isfinite(shares), shares, 0))

    def _response(self, i: Array) -> Array:
        """How far each row of the equation moves, if the state does by its size."""
        (t, y), own = self._displaced(i), self._state(i)
        offset = self._offset(own, i)
        moved = jnp.abs(self.system.field(t, y) - self.system.field(t, own))
        drift = jnp.abs(self.system.mass.matvec(offset) / self.span.astype(y.dtype))
        return (jnp.where(jnp.isfinite(moved), moved, 0) + drift) / _DISPLACEMENT

    def _state(self, i: Array) -> Array:
        return row(self.survey.samples.checkpoints.y, i % _STATES)

    def _displaced(self, i: Array) -> tuple[Array, Array]:
        t, y = self.start.value + spread_share(i, self.span.dtype) * self.span, self._state(i)
        t = jnp.where(i < _STATES, row(self.survey.samples.checkpoints.t, i % _STATES), t)
        return vary_like((t, self._beside(y, i)), y)

    def _beside(self, y: Array, seed: Array | int) -> Array:
        return y if self.is_guarded else y + self._offset(y, seed)

    def _offset(self, y: Array, seed: Array | int) -> Array:
        spread = jnp.abs(pseudo_random_like(self.size, seed + _STATES + _TIMES))
        # Away from zero, where domains most often end.
        offset = jnp.where(y < 0, -_DISPLACEMENT, _DISPLACEMENT).astype(y.dtype) * spread
        return offset * self.size

    def _largest(self, function: Callable[[Array], Array], like: Array) -> Array:
        """The largest finite size of each entry, over the samples."""

        def update(i: Array, largest: Array) -> Array:
            size = jnp.abs(function(i))
            return jnp.where(jnp.isfinite(size) & (size > largest), size, largest)

        count = _STATES + (0 if self.system.is_autonomous or self.is_guarded else _TIMES)
        return repeat(0, count, update, jnp.zeros_like(like), self.size)
