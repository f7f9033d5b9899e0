"""Dense output: the solution at any time that the solve covered."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import vary_like
from ..solvers.layout import Layout
from .nonnegative import at_least_zero
from .recorders import Piece
from .time import Interval, Time, require_real


class DenseInterpolation(eqx.Module):
    """The interpolants of all accepted steps. Outside the times they cover it gives NaN."""

    _pieces: Piece
    _count: Array
    _covered: Interval
    _nonnegative: Array | None
    _layout: Layout = eqx.field(static=True)

    @property
    def t0(self) -> Array:
        """Where the solve began."""
        return self._covered.start.value

    @property
    def t1(self) -> Array:
        """Where the solve got to."""
        return self._covered.end.value

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        """The state at `t0`, or its change from `t0` to `t1`.

        An array of times gives leading axes. At the end of a step, `left` picks the step that the
        solve took first.
        """
        y = self._look_up(Piece.value, t0, "t0", left)
        if t1 is None:
            return y
        return jax.tree.map(jnp.subtract, self._look_up(Piece.value, t1, "t1", left), y)

    def derivative(self, t: Any, left: bool = True) -> PyTree:
        """The interpolant's derivative in time, which is one order less accurate than its value."""
        return self._look_up(Piece.rate, t, "t", left)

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


@eqx.filter_jit
def _look_up(
    dense: DenseInterpolation, read: Callable, times: Time, eps: float, left: bool
) -> PyTree:
    covered = dense._covered
    covered = Interval(covered.start, covered.end, covered.direction, max(covered.eps, eps))

    def at(time: Time) -> PyTree:
        inside = covered.clamp(time)
        y = read(piece_at(dense._pieces, dense._count, covered, inside, left), inside)
        y = at_least_zero(y, dense._nonnegative) if read is Piece.value else y
        return dense._layout.unflatten(jnp.where(covered.contains(time), y, jnp.nan))

    for _ in range(times.value.ndim):
        at = jax.vmap(at)
    return at(times)


def piece_at(
    pieces: Piece, count: Array, interval: Interval, time: Time, left: bool = True
) -> Piece:
    """The last piece that starts before `time`. Rounded starts may tie, so offsets count too."""
    starts = pieces.start

    def halve(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        lead = interval.distance(starts.at(middle), time)
        has_begun = lead > 0 if left else lead >= 0
        return jnp.where(has_begun, middle, low), jnp.where(has_begun, high, middle)

    bounds = vary_like((jnp.zeros_like(count), count), (pieces, time))
    index, _ = lax.fori_loop(0, len(starts.value).bit_length(), halve, bounds)
    return jax.tree.map(lambda buffer: buffer[index], pieces)
