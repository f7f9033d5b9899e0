"""Gaussian elimination with partial pivoting in a band, through a window that slides down it.

Golub & Van Loan, Matrix Computations, section 4.3.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import row, scan
from ..core.matrices import entry, indices
from ..core.scalars import divide, epsilon, size, where


class BandLU(NamedTuple):
    """Each field has a row for each step of the elimination."""

    swaps: Array  # how far below the diagonal the pivot was
    multipliers: Array
    upper: Array  # the rows of U from the diagonal on; pivoting widens them by the lower band
    is_lost: Array  # whether the pivot is within the rounding of what cancelled in it

    def solve(self, right: Array) -> Array:
        """For a vector or a matrix `right`."""
        lower, beside = self.multipliers.shape[1], self.upper.shape[1] - 1

        def each(vector: Array) -> Array:
            return jnp.expand_dims(vector, range(1, right.ndim))

        def forward(window: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            swap, multipliers, following = step
            top, rest = _pivoted(jnp.concatenate([window, following[None]]), swap)
            return rest - each(multipliers) * top[None], top

        def backward(window: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            upper, value = step
            x = divide(value - jnp.sum(each(upper[1:]) * window, axis=0), upper[0])
            return jnp.concatenate([x[None], window])[:beside], x

        padded = _padded(right, lower)
        halfway = scan(
            forward, padded[:lower], (self.swaps, self.multipliers, padded[lower:]), self
        )[1]
        start = jnp.zeros((beside, *right.shape[1:]), right.dtype)
        return scan(backward, start, (self.upper, halfway), halfway, reverse=True)[1]


def eliminate_band(rows: Array, lower: int) -> BandLU:
    """`rows[i, j]` is the entry in row `i` and column `i + j − lower`, or zero if there is none."""
    width, eps = rows.shape[1], epsilon(rows)

    def step(carry: tuple[Array, Array], following: Array) -> tuple[tuple[Array, Array], BandLU]:
        window = jnp.concatenate([carry[0], following[None]])
        swap = lax.argmax(size(window[:, 0]), 0, jnp.int32)
        top, rest = _pivoted(window, swap)
        multipliers = divide(rest[:, 0], top[0])
        removed = multipliers[:, None] * top[None]
        noise, noises = _pivoted(_padded(carry[1], 1), swap)
        carry = _moved_left(rest - removed), _moved_left(noises + eps * size(removed))
        return carry, BandLU(swap, multipliers, top, size(top[0]) <= noise[0])

    padded = _padded(rows, lower)
    # The first rows start before column 0.
    columns = indices(width)[None] + (lower - indices(lower))[:, None]
    first = jnp.take_along_axis(padded[:lower], columns % width, axis=1)
    return scan(step, (first, jnp.zeros_like(size(first))), padded[lower:], rows)[1]


def _pivoted(window: Array, swap: Array) -> tuple[Array, Array]:
    """Row `swap`, and the rows from the second on with the first in its place."""
    is_swapped = lax.broadcasted_iota(jnp.int32, window[1:].shape, 0) + 1 == swap
    # Under `vmap`, the transpose of a slice is a scatter, which a TPU may not have for complex128.
    top = entry(window, swap) if jnp.iscomplexobj(window) else row(window, swap)
    return top, where(is_swapped, window[:1], window[1:])


def _padded(array: Array, rows: int) -> Array:
    return jnp.concatenate([array, jnp.zeros((rows, *array.shape[1:]), array.dtype)])


def _moved_left(window: Array) -> Array:
    return jnp.concatenate([window[:, 1:], jnp.zeros_like(window[:, :1])], axis=1)
