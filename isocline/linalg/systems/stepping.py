"""The linear systems of a stiff step: factorise once, solve often, and check nothing.

For Gauss-Jordan elimination, Higham, Accuracy and Stability of Numerical Algorithms, section 14.4.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import row, vary_like
from ..core.matrices import identity
from ..core.scalars import divide
from .elimination import LU, eliminate, pivot_row

# Up to this size a system is inverted in plain XLA operations, which a CPU fuses with the loop
# around them. Above it LAPACK's LU is faster, although the call breaks that loop up.
LARGEST_INVERTED = 32
# Up to this size a product is elementwise, so that XLA fuses it with what computes the vector.
_LARGEST_FUSED_PRODUCT = 4


class Divisor(eqx.Module):
    """A real or complex matrix, ready to divide by. A singular one gives non-finite results."""

    @abc.abstractmethod
    def divide(self, right: Array, transposed: bool = False) -> Array:
        """The vector `x` with `matrix @ x = right`, as a constant of the matrix."""


class _Inverse(Divisor):
    inverse: Array

    def divide(self, right: Array, transposed: bool = False) -> Array:
        return times(self.inverse.T if transposed else self.inverse, right)


class _Triangles(Divisor):
    lu: LU

    def divide(self, right: Array, transposed: bool = False) -> Array:
        return self.lu.divide(right, transposed, "auto")


class Factorisation(eqx.Module):
    """A real square matrix, ready to solve with."""

    matrix: Array
    divisor: Divisor
    pivots: Array

    def solve(self, right: Array) -> Array:
        """The vector `x` with `matrix @ x = right`, differentiated through that equation."""
        return _solve(self, right)


@jax.jit
def _solve(factors: Factorisation, right: Array) -> Array:
    return lax.custom_linear_solve(
        lambda x: times(factors.matrix, x),
        vary_like(right, factors),
        solve=lambda _, right: factors.divisor.divide(right),
        transpose_solve=lambda _, right: factors.divisor.divide(right, transposed=True),
    )


def times(matrix: Array, vector: Array) -> Array:
    if len(vector) <= _LARGEST_FUSED_PRODUCT:
        return jnp.sum(matrix * vector[None], axis=1)
    return jnp.matmul(matrix, vector, precision=lax.Precision.HIGHEST)


def factorise(matrix: Array) -> Factorisation:
    values = lax.stop_gradient(matrix)
    if len(matrix) <= LARGEST_INVERTED:
        inverse, pivots = gauss_jordan(values)
        return Factorisation(matrix, _Inverse(inverse), pivots)
    lu = eliminate(values, "auto")
    return Factorisation(matrix, _Triangles(lu), lu.pivots)


def divisor_of(matrix: Array) -> Divisor:
    return factorise(matrix).divisor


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
