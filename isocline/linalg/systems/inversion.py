"""Gauss-Jordan elimination in operations that fuse into the loop around them.

Higham, Accuracy and Stability of Numerical Algorithms, section 14.4.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import row, vary_like
from ..core.matrices import identity
from ..core.scalars import divide
from .elimination import pivot_row


def gauss_jordan(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the pivots, by row operations on `[matrix | I]`."""
    n = len(matrix)
    rows = jnp.arange(n, dtype=jnp.int32)

    def step(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tableau, pivots = carry
        column = row(tableau.T, k)
        p = pivot_row(column, k)
        pivot = row(column, p)
        unit_row = divide(row(tableau, p), pivot)
        reduced = (
            exchange_rows(tableau, k, p) - exchange_rows(column, k, p)[:, None] * unit_row[None]
        )
        reduced = jnp.where((rows == k)[:, None], unit_row[None], reduced)
        return reduced, jnp.where(rows == k, pivot, pivots)

    start = (jnp.hstack([matrix, identity(n, n, matrix)]), jnp.zeros(n, matrix.dtype))
    tableau, pivots = lax.fori_loop(jnp.int32(0), jnp.int32(n), step, vary_like(start, matrix))
    return tableau[:, n:], pivots


def exchange_rows(array: Array, k: Array, p: Array) -> Array:
    """Swaps two rows by masks, since an indexed update becomes a scatter under `vmap`."""
    rows = lax.broadcasted_iota(jnp.int32, array.shape, 0)
    return jnp.where(
        rows == k, row(array, p)[None], jnp.where(rows == p, row(array, k)[None], array)
    )
