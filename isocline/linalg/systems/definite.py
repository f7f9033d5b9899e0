"""`cholesky`, `cho_factor` and `cho_solve`, for Hermitian positive definite matrices.

Golub & Van Loan, Matrix Computations, section 4.2.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import as_flag, is_tracer, reduce_last, repeat, row
from ..core import failures
from ..core.arguments import as_pair, as_right_side, as_square
from ..core.matrices import adjoint, column, diagonal, from_lower, grid, on_diagonal, product
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import cast, divide, scaled, where
from . import written_out
from .substitution import left_divide, right_divide, substitute, triangle
from .system import System
from .triangular import triangle_failure


def cholesky(
    a: ArrayLike, /, *, upper: bool = False, method: Method = "auto", throw: bool = True
) -> Array:
    """The lower L with L Lᴴ = a, or Lᴴ if `upper`. Only that triangle of `a` is read."""
    routine = Cholesky(method, not as_flag(upper, "upper"))
    return call("cholesky", routine, throw, a=as_square("a", a))


def cho_factor(
    a: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> tuple[Array, bool]:
    """`(c, lower)` for `cho_solve`. The other triangle of `c` is zero."""
    lower = as_flag(lower, "lower")
    return call("cho_factor", Cholesky(method, lower), throw, a=as_square("a", a)), lower


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> Array:
    """Solves with the matrix that `cho_factor` factorised."""
    c, lower = as_pair("c_and_lower", c_and_lower, "cho_factor")
    c = as_square("c", c)
    if is_tracer(lower):  # the pair has passed through `jit`
        c, lower = jnp.where(lower, c, c.conj().mT), True
    routine = _SolveFactorised(method, as_flag(lower, "lower"))
    return call("cho_solve", routine, throw, c=c, b=as_right_side(b, c))


def _native(a: Array) -> Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


def _portable(a: Array) -> Array:
    rows, columns = grid(a)

    def step(k: Array, a: Array) -> Array:
        root = jnp.sqrt(row(column(a, k), k).real)
        below = divide(column(a, k), root)[:, None]
        finished = where(rows == k, cast(root, a.dtype), below)
        return where(columns == k, finished, where(columns > k, a - below * adjoint(below), a))

    return triangle(repeat(0, len(a), step, a, a), lower=True)


@dataclasses.dataclass(frozen=True)
class Cholesky(Routine):
    iterates = False
    lower: bool

    def read(self, matrix: Array) -> Array:
        lower = triangle(self._oriented(matrix), lower=True)
        return where(on_diagonal(lower), cast(lower.real, lower.dtype), lower)

    def bounded(self, outputs: Array) -> tuple:
        return ()  # no entry exceeds the root of one of the matrix

    def compute(self, *arrays: Array) -> Outcome:
        if written_out.fits(arrays[0]) and self.method != "native":
            factor = written_out.cholesky(arrays[0])
        else:
            factor = choose(self.method, _native, _portable, arrays[0])
        is_definite = reduce_last(lax.bitwise_and, diagonal(factor).real > 0)
        cause = failures.if_else(~is_definite, failures.NOT_POSITIVE_DEFINITE)
        return Outcome(self._oriented(factor), None, cause)

    def tangent(self, inputs: tuple, outputs: Array, frozen: Any, tangents: tuple) -> Array:
        # L⁻¹ dA L⁻ᴴ = L⁻¹ dL + (L⁻¹ dL)ᴴ, and L⁻¹ dL is lower triangular.
        factor = self._oriented(outputs)
        change = left_divide(factor, from_lower(tangents[0]), self.method, lower=True)
        change = right_divide(change, adjoint(factor), self.method, lower=False)
        half = where(on_diagonal(change), scaled(change, 0.5), triangle(change, lower=True))
        return self._oriented(product(factor, half))

    def _oriented(self, a: Array) -> Array:
        return a if self.lower else adjoint(a)


@dataclasses.dataclass(frozen=True)
class _SolveFactorised(System):
    lower: bool

    def read(self, matrix: Array) -> Array:
        return triangle(matrix if self.lower else adjoint(matrix), lower=True)

    def factorise(self, *arrays: Array) -> tuple[Array, Array]:
        return arrays[0], triangle_failure(arrays[0])

    def apply(self, matrix: Array, factors: Array, x: Array) -> Array:
        return product(matrix, product(adjoint(matrix), x))

    def solve(self, factors: Array, b: Array, transposed: bool) -> Array:
        factor = factors.conj() if transposed else factors
        halfway = substitute(factor, b, self.method, lower=True)
        return substitute(factor.conj(), halfway, self.method, lower=True, transposed=True)
