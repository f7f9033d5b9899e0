"""The latest steps of a solve, in a ring, and the solution at an earlier time.

Row k is step k. Where a derivative of the solution may jump, its start is a *breaking point*, whose
*level* is the order of that derivative. A *piece* is the rows between two of those. Each delay
reads one piece during a step, continued beyond its ends, so that the step sees a smooth field:
Guglielmi & Hairer (2008), Computing breaking points in implicit delay differential equations, Adv.
Comput. Math. 29, 229-247.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import repeat, select
from ...solvers.interpolant import Interpolant
from ..common.time import Time
from ..output.buffers import read, write
from ..output.recorders import Segment

SMOOTH = np.int32(2**30)  # the level of a start that is no breaking point
OPEN = np.int32(2**31 - 1)  # the end of a piece that goes on into the present step
# A step's polynomial is continued by so many times its length, and from there by its tangent.
_FARTHEST = 12
_CONTINUED_DEGREE = 4  # into the present step, where higher terms would make the method unstable


class Rows(NamedTuple):
    """Few long arrays, so that a lookup and its cotangent touch one row of each."""

    times: Array  # the start, its offset, and the size
    values: Array  # the first state, the increment and the dense coefficients, end to end
    levels: Array

    @classmethod
    def of(cls, segment: Segment, level: Array) -> "Rows":
        (start, h, (y0, _, increment, coeffs)) = segment
        return cls(jnp.stack([*start, h]), jnp.concatenate([y0, increment, coeffs.ravel()]), level)


class Past(NamedTuple):
    ring: Rows  # with a spare slot
    evicted: Rows  # what the last step overwrote, by which a reverse sweep undoes it
    tangent: Rows | None = None  # of the ring, while a probe is carried

    @classmethod
    def of(cls, ring: Rows) -> "Past":
        return cls(ring, read(ring, jnp.int32(0)))

    def slot(self, number: Array) -> Array:
        return number % (len(self.ring.levels) - 1)

    def with_row(self, number: Array, own: Rows, due: Array) -> "Past":
        slot = self.slot(number)
        return self._replace(evicted=read(self.ring, slot), ring=write(self.ring, slot, own, due))


class Head(NamedTuple):
    """The solution beyond the last accepted step, by continuing that."""

    now: Time
    y: Array
    last: Segment

    def value(self, t: Time) -> Array:
        return self.y + (_change(self.last, t) - _change(self.last, self.now))


class View(NamedTuple):
    """All that the field reads of the past in one step. None of it is a scalar, which JAX would
    build into the field's program."""

    times: Array
    values: Array
    present: Array  # the time and its offset; and those from which the field's own time counts
    y: Array
    counts: Array  # of the steps so far
    pieces: Array  # for each delay, its first row and the one after its last; the history is row −1
    is_short: Array  # for each delay, whether it is far shorter than the step
    offsets: Array  # added to each delayed value, to see what its error would do

    @property
    def now(self) -> Time:
        return Time(self.present[0], self.present[1])

    @property
    def origin(self) -> Time:
        return Time(self.present[2], self.present[3])

    def counting_from_now(self) -> "View":
        """For a stepper whose times do too. Late in a solve, they then keep their digits."""
        return self._replace(present=jnp.stack([*self.now, *self.now]))

    @property
    def taken(self) -> Array:
        """How many steps have been."""
        return self.counts[0]

    @property
    def capacity(self) -> int:
        return len(self.times) - 1

    @property
    def oldest(self) -> Array:
        return jnp.maximum(self.taken - self.capacity, 0)

    def _row(self, table: Array, number: Array) -> Array:
        """Not by `row`, whose form for several delays would hide that this is a lookup."""
        slot = lax.rem(number + self.capacity, np.int32(self.capacity))
        return lax.dynamic_index_in_dim(table, slot, keepdims=False, allow_negative_indices=False)

    def start_of(self, number: Array) -> Time:
        own = self._row(self.times, number)
        return select(number >= self.taken, self.now, Time(own[0], own[1]))

    def segment(self, number: Array) -> Segment:
        """For the present step, the last one as it is to be continued."""
        is_continued, number = number >= self.taken, jnp.minimum(number, self.taken - 1)
        own, values = (self._row(x, number) for x in (self.times, self.values))
        values = values.reshape(-1, self.y.size)
        if len(values) > (kept := 1 + _CONTINUED_DEGREE):
            values = jnp.concatenate([values[:kept], jnp.where(is_continued, 0, values[kept:])])
        interpolant = Interpolant(values[0], values[0] + values[1], values[1], values[2:])
        return Segment(Time(own[0], own[1]), jnp.where(own[2] == 0, 1, own[2]), interpolant)

    @property
    def head(self) -> Head:
        return Head(self.now, self.y, self.segment(self.taken))

    def is_forgotten(self, piece: Array, t: Time) -> Array:
        is_cut = (piece[0] >= 0) & (piece[0] < self.oldest)
        return is_cut & (t.since(self.start_of(self.oldest)) < 0)

    def value(self, piece: Array, t: Time) -> Array:
        """The solution at `t`, on a `piece` that is not the history."""
        number = self._row_at(piece, t)
        segment = self.segment(number)
        beyond = self.y - _change(segment, self.now)
        return jnp.where(number < self.taken, segment.interpolant.y0, beyond) + _change(segment, t)

    def _row_at(self, piece: Array, t: Time) -> Array:
        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + ((high - low) >> 1)
            has_begun = t.since(self.start_of(middle)) >= 0
            return jnp.where(has_begun, middle, low), jnp.where(has_begun, high, middle)

        low = jnp.maximum(piece[0], self.oldest)
        bounds = low, jnp.maximum(jnp.minimum(piece[1], self.taken + 1), low + 1)
        return repeat(0, self.capacity.bit_length(), halve, bounds, (self, t))[0]


def _change(segment: Segment, t: Time) -> Array:
    """From the start of a step to any time. The rounding in a sliver of one must not blow up."""
    theta, own = segment.theta(t), segment.interpolant
    near = jnp.clip(theta, -_FARTHEST, _FARTHEST)
    change = own._replace(y0=jnp.zeros_like(own.y0), y1=own.increment)
    return change.value(near) + (theta - near) * change.derivative(near)
