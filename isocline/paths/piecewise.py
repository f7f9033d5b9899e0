"""Finds the piece of an interpolant that a time falls in."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import repeat, require_real, row
from .base import AbstractGlobalInterpolation
from .gaps import with_nan, without_nan

# Up to this many times, comparing with all at once is cheaper than a loop that bisects.
_MOST_COMPARED = 32


class Piecewise(AbstractGlobalInterpolation):
    """A formula between each two times of `ts`. The first and the last extend beyond them."""

    ts: Array

    @property
    def ts_size(self) -> int:
        """The number of times."""
        return self.ts.shape[-1]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        """The value at `t0`, or its change from `t0` to `t1`.

        An array of times gives leading axes. At a time of `ts`, `left` picks the earlier piece.
        """
        y = self._look_up(type(self)._value, t0, "t0", left)
        if t1 is None:
            return y
        return jax.tree.map(jnp.subtract, self._look_up(type(self)._value, t1, "t1", left), y)

    def derivative(self, t: Any, left: bool = True) -> PyTree:
        """The derivative in time. At a time of `ts`, `left` picks the earlier piece."""
        return self._look_up(type(self)._rate, t, "t", left)

    @abc.abstractmethod
    def _value(self, index: Array, elapsed: Array, left: bool) -> PyTree:
        """The value of piece `index`, a time `elapsed` after its start."""

    @abc.abstractmethod
    def _rate(self, index: Array, elapsed: Array, left: bool) -> PyTree:
        """The derivative of `_value` in `elapsed`."""

    def _look_up(self, read: Callable, t: Any, name: str, left: bool) -> PyTree:
        if self.ts.ndim != 1:
            raise ValueError(
                "This interpolation is a batch. Look inside its members with "
                "`jax.vmap(lambda path: path.evaluate(t))(path)`."
            )
        if not isinstance(t, jax.Array | float):
            t = np.asarray(t)
        if not isinstance(t, float):
            require_real(t, name)
        return _look_up(self, read, t, bool(left))


@functools.partial(jax.jit, static_argnames=("read", "left"))
def _look_up(path: Piecewise, read: Callable, times: Array, left: bool) -> PyTree:
    # A Python number is rounded as `ts` was, so that 0.1 falls on the time that was given as 0.1.
    is_wider = jnp.issubdtype(times.dtype, jnp.floating) and times.itemsize > path.ts.itemsize
    dtype = times.dtype if is_wider and not times.weak_type else path.ts.dtype

    def at(t: Array) -> PyTree:
        index = _piece_at(path.ts, t, left)
        return read(path, index, t - row(path.ts, index).astype(dtype), left)

    for _ in range(times.ndim):
        at = jax.vmap(at)
    return at(times.astype(dtype))


def _piece_at(ts: Array, t: Array, left: bool) -> Array:
    def has_begun(start: Array) -> Array:
        return start.astype(t.dtype) < t if left else start.astype(t.dtype) <= t

    if len(ts) <= _MOST_COMPARED:
        return jnp.sum(has_begun(ts[1:-1]), dtype=jnp.int32)

    def halve(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        is_later = has_begun(row(ts, middle))
        return jnp.where(is_later, middle, low), jnp.where(is_later, high, middle)

    bounds = jnp.int32(0), jnp.int32(len(ts) - 1)
    return repeat(0, (len(ts) - 2).bit_length(), halve, bounds, (ts, t))[0]


def unless_missing(formula: Callable[..., Array], *rows: Array) -> Array:
    """`formula(*rows)`, with NaN in the channels that lack data but none in the gradient."""
    is_missing = functools.reduce(jnp.logical_or, map(jnp.isnan, rows))
    return with_nan(is_missing, formula(*map(without_nan, rows)))
