"""A new mesh, on which each interval should have the same error."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from .._plumbing import epsilon, row, set_row, while_loop
from .nodes import blank, fold, sweep
from .piecewise import DEGREE, Mesh

_AIM = 0.3  # of the tolerance
# An interval becomes at least and at most this many. The error says little until it is small.
_FEWEST_PARTS, _MOST_PARTS = 0.5, 16
_MOST_GROWTH = 3  # of the whole mesh
_SHORTEST = 2  # an interval, in units of the last place of its times


def parts_for(error: Array, only_splits: Array) -> Array:
    """How many intervals one with this `error` should become."""
    parts = jnp.clip((error / _AIM) ** (1 / (DEGREE + 1)), _FEWEST_PARTS, None)
    whole = jnp.where(error > 1, jnp.ceil(jnp.minimum(parts, _MOST_PARTS)), 1)
    return jnp.where(only_splits, whole, jnp.minimum(parts, _MOST_PARTS**3))


def remeshed(mesh: Mesh, parts: Callable[[Array], Array], may_grow: Array) -> tuple[Mesh, Array]:
    """With `parts(i)` intervals for each, as far as there is room, and where one has no length.

    Whole numbers of parts keep the old nodes, if the mesh `may_grow` as it likes. The time
    is NaN if all have a length.
    """
    dtype = mesh.times.dtype
    total = fold(mesh.intervals, lambda i, total: total + parts(i), jnp.zeros((), dtype))
    room = len(mesh.times) - 2
    most = jnp.where(may_grow, room, jnp.minimum(_MOST_GROWTH * mesh.intervals, room))
    count = jnp.clip(
        jnp.ceil(jnp.minimum(total, room)).astype(jnp.int32), mesh.intervals // 2 + 1, most
    )
    share = total / count.astype(dtype)

    def place(node: Array, state: tuple, _: Array) -> tuple[tuple, Array]:
        i, used, previous, vanished = state

        def is_beyond(own):
            return (own[1] > parts(own[0])) & (own[0] < mesh.intervals)

        def onward(own):
            return (own[0] + 1, own[1] - parts(own[0]))

        i, used = while_loop(is_beyond, onward, (i, used + share), mesh.intervals)
        end, h = row(mesh.times, i), mesh.interval(i)[1]
        t = jnp.where(
            node == count, row(mesh.times, mesh.intervals), end - h * (1 - used / parts(i))
        )
        vanished = jnp.where(t - previous > _SHORTEST * epsilon(t) * abs(t), vanished, end)
        return (i, used, t, vanished), t

    start = jnp.int32(1), jnp.zeros((), dtype), mesh.times[0], jnp.full((), jnp.nan, dtype)
    times = set_row(blank(mesh.times, (), count), 0, mesh.times[0])
    state, times = sweep(count, place, start, times)
    return Mesh(times, count), state[-1]
