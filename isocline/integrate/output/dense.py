"""Dense output: the solution at any time that the solve covered."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import repeat, require_real, row
from ...paths import AbstractGlobalInterpolation
from ...system.domain import Domain
from ...system.layout import Layout
from ...system.system import System
from ..common.time import Interval, Time
from .recorders import Segment


class _Jumps(NamedTuple):
    """Where the solution may jump."""

    follows_one: Array  # for each segment
    last: Array  # the state after one at the very end


class DenseInterpolation(AbstractGlobalInterpolation):
    """The interpolants of all accepted steps. Outside the times they cover it gives NaN."""

    # Pickles hold these names.
    _pieces: Segment
    _count: Array
    _covered: Interval
    _nonnegative: Array | None
    _breaks: "_Jumps | None"
    _layout: Layout = eqx.field(static=True)

    @property
    def t0(self) -> Array:
        """Where the solve began."""
        return self._covered.start.value

    @property
    def t1(self) -> Array:
        """Where the solve got to."""
        return self._covered.end.value

    @property
    def ts(self) -> Array:
        """The times at which the steps begin and end. Unused slots hold `inf`."""
        starts = self._pieces.start.value
        is_end = jnp.arange(starts.shape[-1], dtype=jnp.int32) == self._count[..., None]
        return jnp.where(is_end, self.t1[..., None], starts)

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        """The state at `t0`, or its change from `t0` to `t1`.

        An array of times gives leading axes. At the end of a step, `left` picks the step that the
        solve took first, and so the state before an event's effect.
        """
        y = self._look_up(Segment.value, t0, "t0", left)
        if t1 is None:
            return y
        return jax.tree.map(jnp.subtract, self._look_up(Segment.value, t1, "t1", left), y)

    def derivative(self, t: Any, left: bool = True) -> PyTree:
        """The interpolant's derivative in time, which is one order less accurate than its value."""
        return self._look_up(Segment.rate, t, "t", left)

    def _look_up(self, read: Callable, t: Any, name: str, left: bool) -> PyTree:
        if jnp.ndim(self._count):
            raise ValueError(
                "This solution is a batch. Look inside its members with "
                "`jax.vmap(lambda sol: sol.evaluate(t))(sol)`."
            )
        t = t if isinstance(t, jax.Array) else np.asarray(t)
        require_real(t, name)
        eps = float(jnp.finfo(t.dtype).eps) if eqx.is_inexact_array(t) else 0.0
        return _look_up(self, read, Time.of(t, self.t0.dtype), eps, left)


def dense_interpolation(
    system: System,
    segments: Segment,
    count: Array,
    tangent: Segment,
    covered: Interval,
    last: Array | None,
) -> DenseInterpolation:
    """`last` is the final state, if the solve can have had events or jumps."""
    # Until a step replaces it, the tangent line answers for the starting time.
    segments = jax.tree.map(
        lambda buffer, first: buffer.at[0].set(jnp.where(count == 0, first, buffer[0])),
        segments,
        tangent,
    )
    jumps = None
    if last is not None:
        is_apart = jnp.any(segments.interpolant.y0[1:] != segments.interpolant.y1[:-1], axis=1)
        jumps = _Jumps(jnp.pad(is_apart, (1, 0)), last)
    return DenseInterpolation(segments, count, covered, system.domain.mask, jumps, system.layout)


@eqx.filter_jit
def _look_up(
    dense: DenseInterpolation, read: Callable, times: Time, eps: float, left: bool
) -> PyTree:
    covered = dense._covered
    covered = Interval(covered.start, covered.end, covered.direction, max(covered.eps, eps))

    def at(time: Time) -> PyTree:
        inside, jumps = covered.clamp(time), dense._breaks
        segment = segment_at(dense._pieces, dense._count, covered, inside, left, jumps)
        y = read(segment, inside)
        if jumps is not None and read is Segment.value:
            is_at_end = covered.distance(inside, covered.end) <= covered.slack(inside.value)
            y = segment.value_near(inside)
            y = (
                y
                if left
                else jnp.where(
                    is_at_end & jnp.any(jumps.last != segment.interpolant.y1), jumps.last, y
                )
            )
        y = Domain(dense._nonnegative).clip(y) if read is Segment.value else y
        return dense._layout.unflatten(jnp.where(covered.contains(time), y, jnp.nan))

    for _ in range(times.value.ndim):
        at = jax.vmap(at)
    return at(times)


def segment_at(
    segments: Segment,
    count: Array,
    interval: Interval,
    time: Time,
    left: bool = True,
    jumps: _Jumps | None = None,
) -> Segment:
    """The last segment that starts before `time`. Rounded starts may tie, so offsets count too."""
    starts = segments.start

    def halve(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        lead = interval.distance(starts.at(middle), time)
        # The time of an event is known to the user only as a rounded one.
        slack = (
            0
            if jumps is None
            else jnp.where(row(jumps.follows_one, middle), interval.slack(time.value), 0)
        )
        has_begun = lead > slack if left else lead >= -slack
        return jnp.where(has_begun, middle, low), jnp.where(has_begun, high, middle)

    bounds = jnp.zeros_like(count), count
    index, _ = repeat(0, len(starts.value).bit_length(), halve, bounds, (segments, time))
    return jax.tree.map(lambda buffer: buffer[index], segments)
