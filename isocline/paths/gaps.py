"""Finds the observations on either side of missing values. Each channel has gaps of its own."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .samples import cast


class Span(NamedTuple):
    """For each entry of the data, two observations of its channel.

    Where one of them does not exist, the fields hold harmless numbers: a NaN that took part in
    arithmetic would reach the gradient even if its result were discarded.
    """

    exists: Array
    y_start: Array
    y_end: Array
    width: Array  # the time between the two, or 1 where there is none
    elapsed: Array  # the time from the first to the entry

    @classmethod
    def between(cls, ts: Array, y: Array, start: Array, end: Array) -> "Span":
        exists = (start >= 0) & (end < len(ts))
        start, end = jnp.where(exists, start, 0), jnp.where(exists, end, 0)
        y = without_nan(y)
        width = ts[end] - ts[start]
        elapsed = ts[_row_numbers(start)] - ts[start]
        return cls(exists, pick(y, start), pick(y, end), jnp.where(width == 0, 1, width), elapsed)


def last_observed(y: Array) -> Array:
    """The row of the last observation at or before each entry, or −1."""
    return lax.cummax(jnp.where(jnp.isnan(y), -1, _row_numbers(y)))


def next_observed(y: Array) -> Array:
    """The row of the first observation at or after each entry, or the number of rows."""
    return lax.cummin(jnp.where(jnp.isnan(y), len(y), _row_numbers(y)), reverse=True)


def pick(y: Array, rows: Array) -> Array:
    """Reads each channel at rows of its own. Row −1 reads the first."""
    if jnp.iscomplexobj(y):
        # The gradient is a scatter, and the TPU compiler of jax 0.10 has none for complex128.
        return lax.complex(pick(y.real, rows), pick(y.imag, rows))
    return jnp.take_along_axis(y, jnp.maximum(rows, 0), axis=0, mode="clip")


def hold(y: Array) -> Array:
    """Fills each gap with the last observation before it."""
    return pick(y, last_observed(y))


def bridge(ts: Array, y: Array) -> Array:
    """Fills each gap from the line between the observations on either side."""
    span = Span.between(ts, y, last_observed(y), next_observed(y))
    line = span.y_start + cast(span.elapsed / span.width, y.dtype) * (span.y_end - span.y_start)
    return jnp.where(jnp.isnan(y) & span.exists, line, y)


def close_ends(y: Array, first: Array | None, repeat_last: bool) -> Array:
    """Makes up a missing first or last row, so that the gap there lies between two values."""
    if first is not None:
        y = jnp.concatenate([jnp.where(jnp.isnan(y[0]), first, y[0])[None], y[1:]])
    if repeat_last:
        y = jnp.concatenate([y[:-1], pick(y, last_observed(y)[-1:])])
    return y


def without_nan(y: Array) -> Array:
    return jnp.where(jnp.isnan(y), jnp.zeros_like(y), y)


def with_nan(is_missing: Array, y: Array) -> Array:
    # Typed on the host, for the same compiler that `cast` works around.
    return jnp.where(is_missing, np.array(np.nan, y.dtype), y)


def _row_numbers(like: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, like.shape, 0)
