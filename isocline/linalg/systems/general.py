"""`solve`, `inv`, `lu_factor` and `lu_solve`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import one_of, vary_like
from ..core import failures
from ..core.arguments import as_array, as_matrix, as_pair, as_right_side, as_square
from ..core.matrices import (
    diagonal,
    grid,
    has_zero_on_diagonal,
    identity,
    inverse_order,
    is_finite,
    largest,
    permuted,
    product,
)
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import where
from .elimination import LU, eliminate
from .substitution import left_divide, right_divide, triangle
from .system import System


def solve(a: ArrayLike, b: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The `x` with `a @ x = b`. As in NumPy, `b` is one vector or has shape (..., n, k)."""
    a = as_square("a", a)
    return call("solve", Solve(method), throw, a=a, b=as_right_side(b, a))


def inv(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The inverse of `a`."""
    return call("inv", _Inverse(method), throw, a=as_square("a", a))


def lu_factor(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> tuple[Array, Array]:
    """`(lu, piv)` as in SciPy. A singular matrix has factors too; it is `lu_solve` that fails."""
    return call("lu_factor", _Factor(method), throw, a=as_matrix("a", a))


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> Array:
    """Solves with the matrix that `lu_factor` factorised, its transpose (1) or its adjoint (2)."""
    lu, piv = as_pair("lu_and_piv", lu_and_piv, "lu_factor")
    lu, piv = as_square("lu", lu), as_array("piv", piv)
    if not jnp.issubdtype(piv.dtype, jnp.integer) or piv.shape[-1:] != lu.shape[-1:]:
        raise ValueError(
            f"`piv` must hold an integer for each row of `lu`, as `lu_factor` returns it, but is "
            f"{piv.dtype} with shape {piv.shape} beside shape {lu.shape}."
        )
    routine = _SolveFactorised(method, one_of(trans, "trans", (0, 1, 2)))
    return call("lu_solve", routine, throw, ("piv",), lu=lu, piv=piv, b=as_right_side(b, lu))


def _cause(factors: LU, matrix: Array) -> Array:
    singular = failures.if_else(factors.is_singular(largest(matrix)), failures.SINGULAR)
    return failures.if_else(~is_finite(factors.pivots), failures.OVERFLOW, singular)


class Solve(System):
    def factorise(self, *arrays: Array) -> tuple[LU, Array]:
        factors = eliminate(arrays[0], self.method)
        return factors, _cause(factors, arrays[0])

    def apply(self, matrix: Array, factors: LU, x: Array) -> Array:
        return product(matrix, x)

    def solve(self, factors: LU, b: Array, transposed: bool) -> Array:
        return factors.solve(b, transposed, self.method)


class _Inverse(Routine):
    iterates = False

    def compute(self, *arrays: Array) -> Outcome:
        (a,) = arrays
        return Solve(self.method).compute(a, identity(len(a), len(a), a))

    def tangent(self, inputs: tuple, outputs: Array, frozen: Any, tangents: tuple) -> Array:
        return -product(outputs, tangents[0], outputs)


@dataclasses.dataclass(frozen=True)
class _SolveFactorised(Solve):
    trans: int

    def read(self, matrix: Array) -> Array:
        return matrix.conj() if self.trans == 2 else matrix

    def factorise(self, *arrays: Array) -> tuple[LU, Array]:
        triangles, piv = arrays
        n = len(triangles)
        swaps = vary_like(jnp.clip(piv, 0, max(n - 1, 0)).astype(jnp.int32), triangles)
        factors = LU(
            triangles, swaps, lax.linalg.lu_pivots_to_permutation(swaps, n), diagonal(triangles)
        )
        invalid = jnp.any(swaps != piv)
        return factors, failures.if_else(
            invalid, failures.INVALID_PIVOTS, _cause(factors, triangles)
        )

    def apply(self, matrix: Array, factors: LU, x: Array) -> Array:
        lower, upper = triangle(matrix, lower=True, unit=True), triangle(matrix, lower=False)
        if self.trans:
            return product(upper.T, product(lower.T, permuted(x, factors.order)))
        return permuted(product(lower, product(upper, x)), inverse_order(factors.order))

    def solve(self, factors: LU, b: Array, transposed: bool) -> Array:
        return factors.solve(b, transposed != bool(self.trans), self.method)


class _Factor(Routine):
    iterates = False

    def compute(self, *arrays: Array) -> Outcome:
        factors = eliminate(arrays[0], self.method)
        return Outcome(
            (factors.triangles, factors.swaps),
            factors.order,
            has_no_derivative=has_zero_on_diagonal(factors.triangles),
        )

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Array, tangents: tuple) -> tuple:
        # L⁻¹ dA U⁻¹ = L⁻¹ dL + dU U⁻¹, a strictly lower and an upper triangle.
        lu, _ = outputs
        m, n = lu.shape
        lower = triangle(_completed(lu, m), lower=True, unit=True)
        upper = triangle(_completed(lu, n), lower=False)
        change = left_divide(lower, permuted(tangents[0], frozen), self.method, lower=True)
        change = right_divide(change, upper, self.method, lower=False)
        is_below = jnp.greater(*grid(lu))
        of_lower, of_upper = where(is_below, change, 0), where(is_below, 0, change)
        return product(lower, of_lower) + product(of_upper, upper), None


def _completed(a: Array, n: int) -> Array:
    """`a` cut or extended to n by n, with the identity where it has no entries."""
    padding = [(0, n - length, 0) for length in a.shape]
    padded = lax.pad(a, jnp.zeros((), a.dtype), padding)
    rows, columns = grid(padded)
    return where((rows == columns) & (rows >= min(a.shape)), 1, padded)
