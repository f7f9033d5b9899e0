"""The list of all steps that a solve attempted, rejected ones included."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from .buffers import write
from .recorders import Recorder, Recording, SaveHorizon, Step


class Attempts(NamedTuple):
    """One entry for each attempt. Unused slots hold `inf`, and are not `accepted`."""

    ts: Array  # where it began
    sizes: Array
    accepted: Array


class AttemptLog(Recorder):
    interpolates = False
    has_derivatives = False
    max_steps: int = eqx.field(static=True)

    @property
    def slots(self) -> int:
        return self.max_steps

    def reaches(self, slot: Array, horizon: SaveHorizon) -> Array:
        return jnp.array(False)

    def entry(self, slot: Array, step: Step) -> Attempts:
        start, h, _ = lax.stop_gradient(step.segment)
        return Attempts(start.value, jnp.abs(h), jnp.array(False))

    def record(
        self, recording: Recording, step: Step, horizon: SaveHorizon, accepted: Array
    ) -> Recording:
        count, entries = recording
        is_running = step.segment.h != 0
        entry = self.entry(count, step)._replace(accepted=accepted)
        return Recording(
            count + is_running.astype(count.dtype), write(entries, count, entry, is_running)
        )


def attempts_of(recording: Recording) -> Attempts:
    ts, sizes, accepted = (buffer[:-1] for buffer in recording.entries)
    return Attempts(*lax.stop_gradient((ts, sizes)), accepted & jnp.isfinite(sizes))
