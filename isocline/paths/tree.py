"""A Brownian path that is the same however it is asked, by halving its interval again and again.

Li, Wong, Chen & Duvenaud (2020), Scalable gradients for stochastic differential equations, AISTATS;
with Lévy areas, Jelinčič, Foster & Kidger (2024), arXiv:2405.06464.

A node holds the moments of its own interval, and its halves are drawn given those. An increment is
the sum of the nodes that lie between its ends, and so is accurate however short it is. Lengths are
in leaves here. Those of the root and of a leaf are powers of two, so placing a time rounds nothing.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import epsilon, is_tracer, row, set_row, while_loop
from .brownian import ExactTime, GeneratedPath, elapsed, exact, scalar_time
from .levy import BrownianIncrement
from .moments import first_part, half, lifted, oriented, unconditioned
from .normals import key_words, normals

_MOST_HALVINGS = 30  # so that the nodes can be numbered in 32 bits
_SPANS = 1e-27, 1e30  # for which single precision holds the lengths of the root and of a leaf
_ROUNDING_ULPS = 2  # of a time; one that is this near the end of a leaf is taken to be that end
_MOST_SNAP = 2**-6  # of a leaf
_SUMMED_ULPS, _MOST_OUTSIDE = 64, 1e-3  # of the span, by which a time may lie outside it
# Below this many leaves an interval has no areas: they would be mostly the rounding of its ends.
_LEAST_WITH_AREAS = 0.5


class _Cursor(NamedTuple):
    """The last descent. The next one starts at the lowest node that holds both their times."""

    nodes: Array  # those that hold the time, from its leaf up to the root
    leaf: Array  # its number
    share: Array  # of that leaf before the time
    passed: Array  # the moments of that share


class VirtualBrownianTree(GeneratedPath):
    """A Brownian path on `[t0, t1]` that is a pure function of its key.

    It is the same for any steps, so it serves adaptive ones. Nothing is stored.

    Args:
        t0: Its first time.
        t1: Its last time, which is later. A solve may run either way between them.
        tol: The path has the law of Brownian motion at any times that are at least this far apart.
            Make it no longer than the shortest step. It resolves at most 2³⁰ parts of the interval.
        shape: A tuple of sizes, or a pytree of `jax.ShapeDtypeStruct`s.
        key: A key of JAX's.
        levy_area: `BrownianIncrement`, or if the solver needs it `SpaceTimeLevyArea` or
            `SpaceTimeTimeLevyArea`. Each gives another path.
    """

    _NAME = "virtual_brownian_tree"
    t0: Any
    t1: Any
    tol: Any
    _offsets: tuple  # what rounding dropped from `t0` and `t1`
    _most_halvings: int = eqx.field(static=True)

    def __init__(
        self, t0: Any, t1: Any, tol: Any, shape: Any, key: Any, levy_area: type = BrownianIncrement
    ):
        super().__init__(shape, key, levy_area)
        given = scalar_time(t0, "t0"), scalar_time(t1, "t1"), scalar_time(tol, "tol")
        start, end = map(exact, given[:2])
        self.t0, self.t1, self.tol, self._offsets = start[0], end[0], given[2], (start[1], end[1])
        self._most_halvings = _MOST_HALVINGS
        if any(map(is_tracer, given)):
            return
        first, last, tol = map(float, given)
        if not -math.inf < first < last < math.inf:
            raise ValueError(
                f"A tree needs finite times with `t0 < t1`, but has t0={first} and t1={last}. To "
                "solve backwards, swap the times of the solve alone."
            )
        if not _SPANS[0] < last - first < _SPANS[1]:
            raise ValueError(f"`t1 - t0` must lie within {_SPANS}. Change the unit of time.")
        if not 0 < tol < math.inf:
            raise ValueError(f"`tol` must be positive and finite, but is {tol}.")
        span = max(float(elapsed(start, end)), last - first)  # as `_grid` will see it too
        needed = math.ceil(math.log2(span)) - math.floor(math.log2(tol))
        self._most_halvings = min(max(needed, 0), _MOST_HALVINGS)

    @property
    def _origin(self) -> ExactTime:
        return self.t0, self._offsets[0]

    @property
    def _span(self) -> Array:
        return elapsed(self._origin, (self.t1, self._offsets[1]))

    def _time(self, t: Any, name: str) -> ExactTime:
        own = super()._time(t, name)
        if not any(map(is_tracer, (*own, self.t0, self.t1))):
            start, end, t = np.array([self._origin, (self.t1, self._offsets[1]), own], float).sum(1)
            if not _is_inside(t - start, end - start, t):
                raise ValueError(
                    f"`{name}` is {t}, outside the tree's times from {self.t0} to {self.t1}. Build "
                    "it on a longer interval."
                )
        return own

    def _covers(self, t: ExactTime) -> Array:
        origin, span = _like(t[0], self._origin), _like(t[0], self._span)
        is_sound = (span > _SPANS[0]) & (span < _SPANS[1]) & (self.tol > 0)
        return is_sound & _is_inside(elapsed(origin, t), span, t[0])

    @property
    def _grid(self) -> tuple[Array, Array]:
        """The number of halvings, and the binary exponent of a leaf's length."""
        span, tol = lax.stop_gradient((jnp.asarray(self._span), jnp.asarray(self.tol)))
        root = _exponent(span, rounds_up=True)
        halvings = jnp.clip(root - _exponent(tol), 0, self._most_halvings)
        return halvings, root - halvings

    @property
    def _resolution(self) -> Array:
        """The length of a leaf. The law is exact for steps that are no shorter."""
        return _power_of_two(self._grid[1])

    def _place(self, t: ExactTime) -> tuple[Array, Array]:
        """The leaf that holds a time, and the share of it that lies before."""
        (value, offset), (halvings, exponent) = t, self._grid
        (start, dropped), per_time = _like(value, (self._origin, _power_of_two(-exponent)))
        since = value - start
        absorbed = since - value
        offset += (value - (since - absorbed)) - (start + absorbed) - dropped
        whole = jnp.floor(since * per_time)
        rest = (since * per_time - whole) + offset * per_time
        # The path varies as the root of the time, so it would show even the rounding of that.
        slack = jnp.minimum(_ROUNDING_ULPS * epsilon(value) * jnp.abs(value) * per_time, _MOST_SNAP)
        carried = jnp.floor(rest + slack)
        leaf, share = whole.astype(np.int32) + carried.astype(np.int32), rest - carried
        last = (1 << halvings) - 1
        share = jnp.where(leaf > last, 1, jnp.where((leaf < 0) | (share < slack), 0, share))
        return jnp.clip(leaf, 0, last), share.astype(self._dtype)

    def _noise(self, number: Array, rows: int, variance: Any = 1) -> Array:
        return normals(
            key_words(self.key), number, (rows, self._moments_shape[1]), self._dtype, variance
        )

    def _cursor(self, t: ExactTime) -> _Cursor:
        (halvings, _), shape, dtype = self._grid, self._moments_shape, self._dtype
        root = unconditioned(self._noise(jnp.int32(0), shape[0], (1 << halvings).astype(dtype)))
        nodes = jnp.broadcast_to(root, (self._most_halvings + 1, *shape))
        leaf, share = self._place(t)
        return self._descend(_Cursor(nodes, leaf, share, root), leaf, share, halvings)[1]

    def _moments(self, cursor: _Cursor, start: ExactTime, end: ExactTime) -> tuple[Array, _Cursor]:
        (leaf, share), (halvings, _) = self._place(end), self._grid
        height = jnp.clip(_exponent(cursor.leaf ^ leaf) + 1, 0, halvings)
        moments, cursor = self._descend(cursor, leaf, share, height)
        return jnp.sqrt(self._resolution.astype(self._dtype)) * moments, cursor

    def _descend(
        self, old: _Cursor, leaf: Array, share: Array, height: Array
    ) -> tuple[Array, _Cursor]:
        """From a node at this `height` that holds both times. Also the moments between them."""
        (halvings, _), count, dtype = self._grid, self._moments_shape[0], self._dtype
        distance = (leaf - old.leaf).astype(dtype) + (share - old.share)
        is_forward, length = distance >= 0, jnp.maximum(jnp.abs(distance), _LEAST_WITH_AREAS)
        first_leaf = jnp.where(is_forward, old.leaf, leaf)
        first_share = jnp.where(is_forward, old.share, share)

        def between(moments: Array, start: Array, size: Any) -> Array:
            """What a part adds that has this `size` from the start of the leaf numbered `start`."""
            lead = (start - first_leaf).astype(dtype) - first_share
            return lifted(moments, size / length, (2 * lead + size) / length - 1)

        def other_half(node: Array, child: Array, leaf: Array, height: Array) -> Array:
            """What the half of a node adds that does not hold the `leaf`."""
            whole, part = (
                between(moments, leaf >> own << own, (1 << own).astype(dtype))
                for moments, own in ((node, height), (child, height - 1))
            )
            return whole - part

        def halve(carry: tuple) -> tuple:
            height, nodes, node, old_node, total = carry
            number = ((1 << halvings) | leaf) >> height
            is_late, was_late = ((own >> (height - 1)) & 1 == 1 for own in (leaf, old.leaf))
            child = half(node, is_late, self._noise(number, count, (1 << height).astype(dtype)))
            old_child, have_parted = row(nodes, height - 1), (leaf ^ old.leaf) >> height != 0
            ahead = other_half(old_node, old_child, old.leaf, height)
            total += jnp.where(have_parted & (was_late != is_forward), ahead, 0)
            behind = other_half(node, child, leaf, height)
            total += jnp.where(have_parted & (is_late == is_forward), behind, 0)
            return height - 1, set_row(nodes, height - 1, child), child, old_child, total

        top = row(old.nodes, height)
        start = height, old.nodes, top, top, jnp.zeros_like(top)
        _, nodes, node, old_node, total = while_loop(
            lambda carry: carry[0] > 0, halve, start, (self.key, leaf, share, old)
        )
        passed = first_part(node, share, self._noise((1 << halvings) | leaf, 2 * count))
        first = between(jnp.where(is_forward, old_node, node), first_leaf, 1)
        gained = between(passed, leaf, share) - between(old.passed, old.leaf, old.share)
        total += jnp.where(leaf != old.leaf, first, 0) + jnp.where(is_forward, gained, -gained)
        areas = jnp.where(jnp.abs(distance) < _LEAST_WITH_AREAS, 0, total[1:])
        moments = oriented(jnp.concatenate([total[:1], areas]), is_forward)
        return moments, _Cursor(nodes, leaf, share, passed)


def _like(model: Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x).astype(model.dtype), tree)


def _is_inside(since: Any, span: Any, t: Any) -> Any:
    """But for what rounding to single precision does to a time, unless that is much of the span."""
    rounding = epsilon(np.dtype(np.float32)) * (abs(t) + _SUMMED_ULPS * span)
    beyond = abs(since - span / 2) - span / 2
    return (beyond <= rounding) & (beyond <= _MOST_OUTSIDE * span)


def _exponent(x: Array, rounds_up: bool = False) -> Array:
    """The binary logarithm, as an integer. Rounding to single precision may add one."""
    bits = lax.bitcast_convert_type(x.astype(np.float32), np.int32)
    return ((bits + rounds_up * (2**23 - 1)) >> 23) - 127


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, np.float32)
