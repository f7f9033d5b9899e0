"""Straight lines and staircases through data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from .._plumbing import row
from .gaps import bridge, close_ends, hold
from .piecewise import Piecewise, unless_missing
from .samples import cast, read_data, read_row, read_times, spoil_unless_valid


class LinearInterpolation(Piecewise):
    """The straight lines from each sample to the next.

    The first and last lines extend beyond `ts`; after a jump at an end, the value stays constant.
    Build it outside the vector field: building reads all the data, evaluating two rows.

    Args:
        ts: At least two finite times, in order. A repeated time is a jump. Under a JAX
            transformation, bad times cannot raise an error and make every value NaN.
        ys: A pytree of arrays with a row for each time. NaN marks a missing value, and the line
            passes over it. A channel is NaN before its first observation and after its last:
            `linear_interpolation` can fill those in.
    """

    ys: PyTree

    def __init__(self, ts: Any, ys: PyTree):
        self.ts = read_times(ts, may_repeat=True)
        self.ys = _bridged(self.ts, read_data(ys, "ys", len(self.ts), self.ts))

    def _value(self, index: Array, elapsed: Array, left: bool) -> PyTree:
        is_jump, width = self._width(index, elapsed)
        has_jumped = elapsed > 0 if left else elapsed >= 0
        share = jnp.where(is_jump, has_jumped.astype(width.dtype), elapsed / width)
        # Going from the nearer end gives back the samples exactly.
        is_late = share > 0.5
        share = jnp.where(is_late, share - 1, share)

        def line(start: Array, end: Array) -> Array:
            return jnp.where(is_late, end, start) + cast(share, end.dtype) * (end - start)

        return self._from_ends(line, index)

    def _rate(self, index: Array, elapsed: Array, left: bool) -> PyTree:
        is_jump, width = self._width(index, elapsed)
        per_time = jnp.where(is_jump, 0, 1 / width)
        return self._from_ends(lambda start, end: (end - start) * cast(per_time, end.dtype), index)

    def _width(self, index: Array, elapsed: Array) -> tuple[Array, Array]:
        """Whether a piece is a jump, and a width that is safe to divide by."""
        width = row(self.ts, index + 1).astype(elapsed.dtype)
        width -= row(self.ts, index).astype(elapsed.dtype)
        # Neither a slope nor a jump computes with the time, yet a NaN must get through.
        width = jnp.where(jnp.isnan(elapsed), jnp.nan, width)
        return width == 0, jnp.where(width == 0, 1, width)

    def _from_ends(self, formula: Callable[[Array, Array], Array], index: Array) -> PyTree:
        return jax.tree.map(
            lambda y: unless_missing(formula, row(y, index), row(y, index + 1)), self.ys
        )


def linear_interpolation(
    ts: Any,
    ys: PyTree,
    *,
    fill_forward_nans_at_end: bool = False,
    replace_nans_at_start: PyTree = None,
) -> PyTree:
    """`ys` with each NaN replaced from the line between the observations on either side.

    Args:
        ts: At least two finite times, in order. They may repeat.
        ys: A pytree of arrays with a row for each time.
        fill_forward_nans_at_end: Whether a channel keeps its last observed value to the end.
            Otherwise it is NaN from there on.
        replace_nans_at_start: The value at `ts[0]` of the channels that have none: a number, or a
            pytree like one row of `ys`. Without it they are NaN up to their first observation.
    """
    ts = read_times(ts, may_repeat=True)
    ys = read_data(ys, "ys", len(ts), ts)
    first = read_row(replace_nans_at_start, "replace_nans_at_start", ys)
    return _filled(ts, ys, first, bool(fill_forward_nans_at_end))


def rectilinear_interpolation(
    ts: Any, ys: PyTree, replace_nans_at_start: PyTree = None
) -> tuple[Array, PyTree]:
    """The corners of a staircase that holds each observation until the next.

    No value depends on a later sample. `LinearInterpolation` of the result is a zero-order hold.

    Args:
        ts: At least two finite times, in order. They may repeat.
        ys: A pytree of arrays with a row for each time. NaN marks a missing value.
        replace_nans_at_start: The value of a channel up to its first observation: a number, or a
            pytree like one row of `ys`. Without it that value is NaN.

    Returns:
        Times and data of `2 * len(ts) - 1` rows. Each time but the first comes twice, with the
        old value and then with the new.
    """
    ts = read_times(ts, may_repeat=True)
    ys = read_data(ys, "ys", len(ts), ts)
    return _staircase(ts, ys, read_row(replace_nans_at_start, "replace_nans_at_start", ys))


@jax.jit
def _bridged(ts: Array, ys: PyTree) -> PyTree:
    return jax.tree.map(lambda y: bridge(ts, y), ys)


@functools.partial(jax.jit, static_argnames="repeat_last")
def _filled(ts: Array, ys: PyTree, first: PyTree, repeat_last: bool) -> PyTree:
    ys = jax.tree.map(lambda y, first: bridge(ts, close_ends(y, first, repeat_last)), ys, first)
    return spoil_unless_valid(ts, ys)


@jax.jit
def _staircase(ts: Array, ys: PyTree, first: PyTree) -> tuple[Array, PyTree]:
    def corners(y: Array, first: Array | None) -> Array:
        return jnp.repeat(hold(close_ends(y, first, repeat_last=False)), 2, axis=0)[:-1]

    return jnp.repeat(ts, 2)[1:], spoil_unless_valid(ts, jax.tree.map(corners, ys, first))
