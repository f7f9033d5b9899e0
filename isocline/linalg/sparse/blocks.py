"""A wide band as a block-tridiagonal matrix, so that its elimination is made of dense products.

Rows are exchanged within a block of at most 64 only. The inverse of each pivot block is kept, and
the blocks beside it stay sparse. Golub & Van Loan, Matrix Computations, section 4.5.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._plumbing import scan
from ..core.matrices import identity, indices, product
from ..core.scalars import by_parts, where
from ..systems.elimination import eliminate

# Products run several times as fast as triangular solves, so a larger block is halved.
_LARGEST_PIVOTED = 64


class _Rows(NamedTuple):
    """The rows of one block, by colour. A column counts from the start of that block."""

    values: Array
    columns: Array

    def dense(self, shift: int) -> Array:
        """The block that lies `shift` blocks beside the diagonal."""
        size = self.values.shape[1]
        places = self.columns - shift * size
        places = jnp.where(places < 0, size, places)
        rows = jnp.broadcast_to(indices(size), places.shape)
        return by_parts(
            lambda part: (
                jnp.zeros((size, size), part.dtype).at[rows, places].add(part, mode="drop")
            ),
            self.values,
        )

    def matvec(self, shift: int, vector: Array) -> Array:
        """That block, times a vector."""
        places = self.columns - shift * len(vector)
        is_there = (places >= 0) & (places < len(vector))
        picked = vector.at[jnp.where(is_there, places, 0)].get(mode="promise_in_bounds")
        return jnp.sum(where(is_there, self.values * picked, 0), axis=0)


class BlockLU(NamedTuple):
    rows: _Rows
    inverses: Array

    def solve(self, right: Array) -> Array:
        def forward(before: Array, block: tuple[_Rows, Array, Array]) -> tuple[Array, Array]:
            rows, inverse, right = block
            halfway = product(inverse, right - rows.matvec(-1, before))
            return halfway, halfway

        def backward(after: Array, block: tuple[_Rows, Array, Array]) -> tuple[Array, Array]:
            rows, inverse, halfway = block
            x = halfway - product(inverse, rows.matvec(1, after))
            return x, x

        count, size, _ = self.inverses.shape
        blocks = jnp.pad(right, (0, count * size - len(right))).reshape(count, size)
        start, model = jnp.zeros_like(blocks[0]), (self, right)
        halfway = scan(forward, start, (self.rows, self.inverses, blocks), model)[1]
        return scan(backward, start, (self.rows, self.inverses, halfway), model, reverse=True)[
            1
        ].ravel()[: len(right)]


def eliminate_blocks(values: Array, offsets: Array, size: int) -> BlockLU:
    """Row `i` has `values[c, i]` in column `i + offsets[c, i]`, within `size` of the diagonal."""
    width, n = values.shape
    spare = -n % size
    filler = where(indices(width)[:, None] == 0, jnp.ones((width, spare), values.dtype), 0)
    values, offsets = (
        jnp.moveaxis(x.reshape(width, -1, size), 1, 0)
        for x in (jnp.hstack([values, filler]), jnp.pad(offsets, ((0, 0), (0, spare))))
    )
    rows = _Rows(values, offsets + indices(size)[None, None])

    def step(reach: Array, rows: _Rows) -> tuple[Array, Array]:
        """`reach` is the last pivot block's inverse times the block on its right."""
        inverse = _inverse(rows.dense(0) - product(rows.dense(-1), reach))
        return product(inverse, rows.dense(1)), inverse

    start = jnp.zeros((size, size), values.dtype)
    return BlockLU(rows, scan(step, start, rows, values)[1])


def _inverse(matrix: Array) -> Array:
    n, half = len(matrix), len(matrix) // 2
    if n <= _LARGEST_PIVOTED:
        return eliminate(matrix, "auto").solve(identity(n, n, matrix), False, "auto")
    first = _inverse(matrix[:half, :half])
    right, below = product(first, matrix[:half, half:]), product(matrix[half:, :half], first)
    last = _inverse(matrix[half:, half:] - product(matrix[half:, :half], right))
    corner = -product(right, last)
    return jnp.block([[first - product(corner, below), corner], [-product(last, below), last]])
