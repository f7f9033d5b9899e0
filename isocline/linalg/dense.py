"""Dense linear systems with partial pivoting: factorise once, solve often.

Golub & Van Loan, Matrix Computations, section 3.4; for Gauss-Jordan elimination, Higham, Accuracy
and Stability of Numerical Algorithms, section 14.4.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import row, vary_like

# Up to this size a system is inverted in plain XLA operations, which a CPU fuses with the loop
# around them. Above it LAPACK's LU is faster, although the call breaks that loop up.
LARGEST_INVERTED = 32
# Up to this size a product is elementwise, so that XLA fuses it with what computes the vector.
_LARGEST_FUSED_PRODUCT = 4


class Factorisation(eqx.Module):
    """A real square matrix, ready to solve with. A singular one gives non-finite solutions."""

    matrix: Array
    pivots: Array

    def solve(self, right: Array) -> Array:
        """The vector `x` with `matrix @ x = right`, differentiated through that equation."""
        return _solve(self, right)

    @abc.abstractmethod
    def _divide(self, right: Array, transposed: bool) -> Array: ...


@jax.jit
def _solve(factors: Factorisation, right: Array) -> Array:
    return lax.custom_linear_solve(
        lambda x: times(factors.matrix, x),
        vary_like(right, factors),
        solve=lambda _, right: factors._divide(right, transposed=False),
        transpose_solve=lambda _, right: factors._divide(right, transposed=True),
    )


def times(matrix: Array, vector: Array) -> Array:
    if len(vector) <= _LARGEST_FUSED_PRODUCT:
        return jnp.sum(matrix * vector[None], axis=1)
    return jnp.matmul(matrix, vector, precision=lax.Precision.HIGHEST)


class _Inverse(Factorisation):
    inverse: Array

    def _divide(self, right: Array, transposed: bool) -> Array:
        return times(self.inverse.T if transposed else self.inverse, right)


class _Triangles(Factorisation):
    triangles: Array  # L below the diagonal and U on and above it, with L U = matrix[order]
    order: Array

    def _divide(self, right: Array, transposed: bool) -> Array:
        def substitute(x: Array, lower: bool) -> Array:
            return lax.linalg.triangular_solve(
                self.triangles,
                x[:, None],
                left_side=True,
                lower=lower,
                unit_diagonal=lower,
                transpose_a=transposed,
            )[:, 0]

        if not transposed:
            return substitute(substitute(right[self.order], lower=True), lower=False)
        x = substitute(substitute(right, lower=False), lower=True)
        return jnp.zeros_like(x).at[self.order].set(x, unique_indices=True)


def factorise(matrix: Array) -> Factorisation:
    values = lax.stop_gradient(matrix)
    if len(matrix) <= LARGEST_INVERTED:
        inverse, pivots = gauss_jordan(values)
        return _Inverse(matrix, pivots, inverse)
    # The TPU compiler of jax 0.10 refuses its own LU in float64.
    on_tpu = portable_lu if matrix.dtype == jnp.float64 else _native_lu
    triangles, order = lax.platform_dependent(values, tpu=on_tpu, default=_native_lu)
    return _Triangles(matrix, jnp.diagonal(triangles), triangles, order)


def _native_lu(matrix: Array) -> tuple[Array, Array]:
    triangles, _, order = lax.linalg.lu(matrix)
    return vary_like((triangles, order), matrix)


def gauss_jordan(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the pivots, by row operations on `[matrix | I]`."""
    n = len(matrix)
    rows = jnp.arange(n, dtype=jnp.int32)

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tableau, pivots = carry
        column = row(tableau.T, k)
        p = _pivot_row(column, k)
        pivot = row(column, p)
        unit_row = row(tableau, p) / pivot
        reduced = _exchange(tableau, k, p) - _exchange(column, k, p)[:, None] * unit_row[None]
        reduced = jnp.where((rows == k)[:, None], unit_row[None], reduced)
        return reduced, jnp.where(rows == k, pivot, pivots)

    start = (jnp.hstack([matrix, jnp.eye(n, dtype=matrix.dtype)]), jnp.zeros(n, matrix.dtype))
    tableau, pivots = lax.fori_loop(jnp.int32(0), jnp.int32(n), eliminate, vary_like(start, matrix))
    return tableau[:, n:], pivots


def portable_lu(matrix: Array) -> tuple[Array, Array]:
    """Both triangles in one matrix, and the order of the rows, as LAPACK's `getrf` finds them."""
    n = len(matrix)
    rows = jnp.arange(n, dtype=jnp.int32)

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        triangles, order = carry
        p = _pivot_row(row(triangles.T, k), k)
        triangles, order = _exchange(triangles, k, p), _exchange(order, k, p)
        column, pivot_row = row(triangles.T, k), row(triangles, k)
        pivot = row(column, k)
        multipliers = jnp.where(rows > k, column / jnp.where(pivot == 0, 1, pivot), 0)[:, None]
        triangles -= multipliers * jnp.where(rows > k, pivot_row, 0)[None]
        return jnp.where((rows > k)[:, None] & (rows == k)[None], multipliers, triangles), order

    return lax.fori_loop(jnp.int32(0), jnp.int32(n), eliminate, vary_like((matrix, rows), matrix))


def _pivot_row(column: Array, k: Array) -> Array:
    rows = jnp.arange(len(column), dtype=jnp.int32)
    return lax.argmax(jnp.where(rows >= k, jnp.abs(column), -1), 0, jnp.int32)


def _exchange(array: Array, k: Array, p: Array) -> Array:
    """Swaps two rows by masks, since an indexed update becomes a scatter under `vmap`."""
    rows = lax.broadcasted_iota(jnp.int32, array.shape, 0)
    return jnp.where(
        rows == k, row(array, p)[None], jnp.where(rows == p, row(array, k)[None], array)
    )
