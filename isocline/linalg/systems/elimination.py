"""Gaussian elimination with partial pivoting, for `lu_solve` and the stiff solvers alike.

Golub & Van Loan, Matrix Computations, section 3.4.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import cond_any, in_lanes, repeat, row
from ..core.matrices import column, diagonal, entry, grid, indices, inverse_order, permuted
from ..core.routes import Method, choose
from ..core.scalars import divide, epsilon, larger_part, size, where
from . import written_out
from .substitution import substitute


class LU(NamedTuple):
    """L U = matrix[order], as LAPACK's `getrf` finds it."""

    triangles: Array  # L below the diagonal, and U on and above it
    swaps: Array  # row i was exchanged with row swaps[i], for each i in turn
    order: Array
    pivots: Array  # the diagonal of U

    def solve(self, right: Array, transposed: bool, method: Method) -> Array:
        def by(x: Array, lower: bool) -> Array:
            options = dict(lower=lower, unit=lower, transposed=transposed)
            return substitute(self.triangles, x, method, **options)

        reorder = written_out.permuted if written_out.fits(self.triangles) else permuted
        if transposed:
            return reorder(by(by(right, lower=False), lower=True), inverse_order(self.order))
        return by(by(reorder(right, self.order), lower=True), lower=False)

    def is_singular(self, peak: Array) -> Array:
        """Whether a pivot is zero, or within the rounding error of the terms that cancelled in it.

        Unlike a condition number, this does not depend on the units of the rows and columns.
        `peak`, the largest entry of the matrix, spares most matrices the test.
        """
        if written_out.fits(self.triangles):
            return written_out.is_singular(self.triangles)
        pivots, eps = larger_part(self.pivots), epsilon(peak)
        # In the order that LAPACK stores them, the factors enter the branch without a copy.
        flat = self.triangles.T.ravel()

        def look_closely() -> Array:
            sizes = larger_part(flat).reshape(self.triangles.shape)
            noise = jnp.sum(jnp.where(jnp.greater(*grid(sizes)), eps * sizes * sizes.T, 0), axis=1)
            return jnp.any((pivots == 0) | (pivots < noise))

        is_suspect = jnp.any(pivots <= 2.0 * len(pivots) ** 2 * eps * peak)
        return cond_any(is_suspect, look_closely, jnp.array(False), flat)


def eliminate(matrix: Array, method: Method) -> LU:
    if written_out.fits(matrix) and method != "native":
        return LU(*written_out.eliminate(matrix))
    triangles, swaps, order = choose(method, _native, _portable, matrix)
    return LU(triangles, swaps, order, diagonal(triangles))


def _native(matrix: Array) -> tuple[Array, Array, Array]:
    triangles, swaps, order = lax.linalg.lu(matrix)
    return triangles, swaps, order


def pivot_row(candidates: Array, k: Array) -> Array:
    """The row of the largest entry from row `k` on."""
    rows = lax.broadcasted_iota(jnp.int32, candidates.shape, 0)
    return lax.argmax(jnp.where(rows >= k, size(candidates), -1), 0, jnp.int32)


@in_lanes
def _portable(matrix: Array) -> tuple[Array, Array, Array]:
    m, n, lanes = matrix.shape
    rows, columns = indices(m)[:, None], indices(n)[:, None]

    def exchange(array: Array, k: Array, p: Array) -> Array:
        rows = lax.broadcasted_iota(jnp.int32, array.shape, 0)
        return where(rows == k, entry(array, p), where(rows == p, row(array, k), array))

    def step(k: Array, factors: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        triangles, swaps, order = factors
        p = pivot_row(column(triangles, k), k)
        triangles = exchange(triangles, k, p)
        below, beside = column(triangles, k), row(triangles, k)
        pivot = row(below, k)
        multipliers = divide(below, where(pivot == 0, 1, pivot))[:, None]
        reduced = where(columns > k, triangles - multipliers * beside, triangles)
        triangles = where(rows[:, None] > k, where(columns == k, multipliers, reduced), triangles)
        return triangles, where(rows[: len(swaps)] == k, p, swaps), exchange(order, k, p)

    order = jnp.broadcast_to(rows, (m, lanes))
    return repeat(0, min(m, n), step, (matrix, order[: min(m, n)], order), matrix)
