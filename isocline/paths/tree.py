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
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import epsilon, is_tracer, row, set_row, while_loop
from .brownian import ExactTime, GeneratedPath, scalar_time
from .levy import BrownianIncrement
from .moments import first_part, half, lifted, oriented, unconditioned
from .normals import normals

_MOST_HALVINGS = 30  # so that the nodes can be numbered in 32 bits
_ROUNDING_ULPS = 2  # of a time; one that is this near the end of a leaf is taken to be that end
_MOST_SNAP = 2**-6  # of a leaf
_OUTSIDE_SHARE = 1e-5  # of the span; rounding to single precision may put a time so far outside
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

    t0: Any
    t1: Any
    tol: Any
    _most_halvings: int = eqx.field(static=True)

    def __init__(
        self, t0: Any, t1: Any, tol: Any, shape: Any, key: Any, levy_area: type = BrownianIncrement
    ):
        super().__init__(shape, key, levy_area)
        given = scalar_time(t0, "t0"), scalar_time(t1, "t1"), scalar_time(tol, "tol")
        self.t0, self.t1, self.tol = given
        self._most_halvings = _MOST_HALVINGS
        if any(map(is_tracer, given)):
            return
        first, last, tol = map(float, given)
        if not -math.inf < first < last < math.inf:
            raise ValueError(
                f"A tree needs finite times with `t0 < t1`, but has t0={first} and t1={last}. To "
                "solve backwards, swap the times of the solve alone."
            )
        if not 0 < tol < math.inf:
            raise ValueError(f"`tol` must be positive and finite, but is {tol}.")
        rounded = np.dtype(jnp.result_type(float)).type  # as `_grid` will see them
        span = max(float(np.float32(rounded(last) - rounded(first))), last - first)
        needed = math.ceil(math.log2(span)) - math.floor(math.log2(tol))
        self._most_halvings = min(max(needed, 0), _MOST_HALVINGS)

    @property
    def _origin(self) -> Any:
        return self.t0

    def _time(self, t: Any, name: str) -> Any:
        t, ends = scalar_time(t, name), (self.t0, self.t1)
        if not any(map(is_tracer, (t, *ends))):
            first, last = map(float, ends)
            if not _is_inside(float(t) - first, last - first):
                raise ValueError(
                    f"`{name}` is {t}, outside the tree's times from {first} to {last}. Build it "
                    "on a longer interval."
                )
        return t

    def _covers(self, t: ExactTime) -> Array:
        t0, t1, tol = (jnp.asarray(x).astype(t[0].dtype) for x in (self.t0, self.t1, self.tol))
        is_sound = (t0 < t1) & jnp.isfinite(t1 - t0) & (tol > 0)
        return is_sound & _is_inside((t[0] - t0) + t[1], t1 - t0)

    @property
    def _grid(self) -> tuple[Array, Array]:
        """The number of halvings, and the binary exponent of a leaf's length."""
        span, tol = lax.stop_gradient((jnp.subtract(self.t1, self.t0), jnp.asarray(self.tol)))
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
        t0, per_time = jnp.asarray(self.t0), _power_of_two(-exponent).astype(value.dtype)
        start = lax.stop_gradient(t0).astype(value.dtype)
        elapsed = value - start
        absorbed = elapsed - value
        offset += (value - (elapsed - absorbed)) - (start + absorbed)
        whole = jnp.floor(elapsed * per_time)
        rest = (elapsed * per_time - whole) + offset * per_time
        # The path varies as the root of the time, so it would show even the rounding of that.
        slack = jnp.minimum(_ROUNDING_ULPS * epsilon(value) * jnp.abs(value) * per_time, _MOST_SNAP)
        carried = jnp.floor(rest + slack)
        leaf, share = whole.astype(np.int32) + carried.astype(np.int32), rest - carried
        last = (1 << halvings) - 1
        share = jnp.where(leaf > last, 1, jnp.where((leaf < 0) | (share < slack), 0, share))
        return jnp.clip(leaf, 0, last), share.astype(self._dtype)

    def _noise(self, number: Array, rows: int, variance: Any = 1) -> Array:
        return normals(self.key, number, (rows, self._moments_shape[1]), self._dtype, variance)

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


def _is_inside(elapsed: Any, span: Any) -> Any:
    return (elapsed >= -_OUTSIDE_SHARE * span) & (elapsed <= (1 + _OUTSIDE_SHARE) * span)


def _exponent(x: Array, rounds_up: bool = False) -> Array:
    """The binary logarithm, as an integer. Rounding to single precision may add one."""
    bits = lax.bitcast_convert_type(x.astype(np.float32), np.int32)
    return ((bits + rounds_up * (2**23 - 1)) >> 23) - 127


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, np.float32)
