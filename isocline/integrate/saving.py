"""From a `SubSaveAt` to recorders, and from their buffers to `sol.ts` and `sol.ys`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from .._plumbing import Traced, select
from ..errors import causes
from ..solvers.layout import Layout
from .faults import Fault, fault_where
from .recorders import AtSteps, AtTimes, Recorder, unused
from .saveat import SubSaveAt
from .time import Interval, Time


class Saving(eqx.Module):
    """One `SubSaveAt`, fitted to a solve."""

    fn: Traced
    requested: Time | None
    interval: Interval
    t0: bool = eqx.field(static=True)
    t1: bool = eqx.field(static=True)
    every: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def __init__(
        self,
        sub: SubSaveAt,
        interval: Interval,
        layout: Layout,
        y0: Array,
        args: Any,
        max_steps: int,
    ):
        def fn(t: Array, y: Array) -> PyTree:
            saved = sub.fn(t, layout.unflatten(y), args)
            if not all(map(eqx.is_array_like, jax.tree.leaves(saved))):
                raise TypeError("`fn` of `SaveAt` must return arrays, or a pytree of them.")
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), saved)

        self.fn = Traced(fn, interval.start.value, y0)
        self.requested, self.interval = sub.ts, interval
        self.t0, self.t1, self.every, self.max_steps = sub.t0, sub.t1, sub.steps, max_steps

    def faults(self) -> list[Fault]:
        ts, interval = self.requested, self.interval
        if ts is None:
            return []
        outside = ~(interval.contains(ts) & jnp.isfinite(ts.value))
        goes_back = interval.distance(ts.at(slice(-1)), ts.at(slice(1, None))) < 0
        return [
            fault_where(causes.SAVE_TIME_OUTSIDE, outside, ts.value),
            fault_where(causes.SAVE_TIMES_UNSORTED, jnp.pad(goes_back, (1, 0)), ts.value),
        ]

    def recorders(self) -> dict[str, Recorder]:
        recorders: dict[str, Recorder] = {}
        if self.requested is not None:
            recorders["ts"] = AtTimes(self.interval.clamp(self.requested), self.fn, self.interval)
        if self.every:
            recorders["steps"] = AtSteps(self.fn, self.every, self.max_steps // self.every)
        return recorders

    def assemble(
        self, buffers: dict[str, Any], y0: Array, t: Array, y: Array, accepted: Array
    ) -> tuple[Array, PyTree]:
        """The times and values, for a solve that got to `(t, y)` in `accepted` steps."""
        first = (self.interval.start.value, self.fn(self.interval.start.value, y0))
        rows, count = unused(first, 0), jnp.int32(0)
        if self.requested is not None:
            rows, count = self._at_times(self.requested, *buffers["ts"], first[1])
        if self.every:
            rows = _join(rows, jax.tree.map(lambda buffer: buffer[:-1], buffers["steps"]))
            count += accepted // self.every
            if self.requested is not None:
                keys = jnp.where(jnp.isinf(rows[0]), jnp.inf, self.interval.direction * rows[0])
                order = jnp.argsort(keys, stable=True)
                rows = jax.tree.map(lambda buffer: buffer[order], rows)
        if self.t0:
            rows, count = _join(jax.tree.map(lambda leaf: leaf[None], first), rows), count + 1
        if self.t1:
            # Saved steps leave a slot free for the end, unless they divide `max_steps` unevenly.
            if not self.every or self.max_steps % self.every:
                rows = _join(rows, unused(first, 1))
            is_new = accepted % self.every != 0 if self.every else jnp.array(True)
            rows = _fill(rows, is_new & (_slots(rows) == count), (t, self.fn(t, y)))
        return rows

    def _at_times(self, ts: Time, done: Array, values: PyTree, first: PyTree) -> tuple[Any, Array]:
        rows = (ts.value, jax.tree.map(lambda buffer: buffer[:-1], values))
        # A time at the very start is due even if no step was ever accepted.
        at_start = self.interval.distance(self.interval.start, self.interval.clamp(ts)) == 0
        at_start = jnp.cumprod((at_start & self.interval.contains(ts)).astype(jnp.int32)) == 1
        values = _fill(rows[1], at_start & (done == 0), first)
        done = jnp.maximum(done, jnp.sum(at_start, dtype=jnp.int32))
        return (select(_slots(rows) < done, ts.value, jnp.inf), values), done


def _slots(rows: tuple[Array, PyTree]) -> Array:
    return jnp.arange(len(rows[0]), dtype=jnp.int32)


def _join(earlier: PyTree, later: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), earlier, later)


def _fill(buffers: PyTree, slots: Array, values: PyTree) -> PyTree:
    """Puts `values` in each of the `slots` that is true."""

    def fill(buffer: Array, value: Array) -> Array:
        return jnp.where(jnp.expand_dims(slots, range(1, buffer.ndim)), value[None], buffer)

    return jax.tree.map(fill, buffers, values)
