"""The list of the events that a solve met."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import select
from ...system.layout import Layout
from ..output.buffers import unused, write
from ..output.recorders import Recorder, Recording, SaveHorizon, Step
from .conditions import Conditions
from .sensitivity import doubted


class Events(NamedTuple):
    ts: Array
    ys: PyTree
    masks: PyTree


class EventLog(Recorder):
    """The time, the state before any effect, and what fired. A step ends with at most one event."""

    interpolates = False
    capacity: int = eqx.field(static=True)

    @property
    def slots(self) -> int:
        return self.capacity

    def reaches(self, slot: Array, horizon: SaveHorizon) -> Array:
        assert horizon.events is not None
        return slot < horizon.events

    def entry(self, slot: Array, step: Step) -> PyTree:
        assert step.event is not None
        point = step.end.value, step.event.before
        return *(doubted(x, step.event.doubt) for x in point), step.event.fired

    def empty(self, example: Step) -> Recording:
        assert example.event is not None
        at_start = example.event.fired.any().astype(jnp.int32)
        return super().empty(example)._replace(filled=at_start)

    def record(
        self, recording: Recording, step: Step, horizon: SaveHorizon, accepted: Array
    ) -> Recording:
        count, entries = recording
        due = accepted & self.is_due(count, horizon)
        entries = write(entries, count, self.entry(count, step), due)
        return Recording(count + due.astype(count.dtype), entries)


def listed(conditions: Conditions, layout: Layout, recording: Recording, start: Step) -> Events:
    """The user's view of the log. `start` holds any event that came before the first step."""
    assert start.event is not None
    first = EventLog("events", conditions.capacity).entry(recording.filled, start)
    at_start = start.event.fired.any()

    def one(slot: Array, entry: PyTree) -> Events:
        t, y, fired = select(at_start & (slot == 0), first, entry)
        values, is_filled = (t, layout.unflatten(y)), slot < recording.filled
        padding = jax.tree.map(lambda buffer: buffer[0], unused(values, 1))
        fired = select(is_filled, fired, conditions.nothing())
        t, y = select(is_filled, values, padding)
        return Events(t, y, conditions.masks(fired))

    entries = jax.tree.map(lambda buffer: buffer[:-1], recording.entries)
    return jax.vmap(one)(jnp.arange(conditions.capacity, dtype=jnp.int32), entries)
