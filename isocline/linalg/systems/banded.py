"""`solve_banded`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..._plumbing import transpose_of, vary_like
from ..core import failures
from ..core.arguments import as_matrix, as_right_side
from ..core.matrices import grid
from ..core.routes import Method
from ..core.routine import call
from ..core.scalars import by_parts, where
from ..sparse.band import BandLU, eliminate_band
from .system import System


def solve_banded(
    l_and_u: tuple[int, int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> Array:
    """Solves with the matrix `a` whose entries are `ab[u + i - j, j] = a[i, j]`, with pivoting.

    It has `l` diagonals below the main one and `u` above. JAX has no such routine, so every
    `method` is the portable one.
    """
    is_pair = isinstance(l_and_u, tuple | list) and len(l_and_u) == 2
    if not is_pair or not all(isinstance(x, int | np.integer) and x >= 0 for x in l_and_u):
        raise TypeError(
            "`l_and_u` must be the numbers of diagonals below and above the main one, as two "
            f"Python integers, not {l_and_u!r}."
        )
    (lower, upper), ab = map(int, l_and_u), as_matrix("ab", ab)
    if ab.shape[-2] != lower + upper + 1:
        raise ValueError(
            f"`ab` must have l + u + 1 = {lower + upper + 1} rows, but has shape {ab.shape}."
        )
    square = jax.ShapeDtypeStruct((ab.shape[-1],) * 2, ab.dtype)
    routine = _Banded(method, lower, upper)
    return call("solve_banded", routine, throw, ab=ab, b=as_right_side(b, square))


@dataclasses.dataclass(frozen=True)
class _Banded(System):
    lower: int
    upper: int

    def read(self, matrix: Array) -> Array:
        diagonals, columns = grid(matrix)
        rows = columns + diagonals - self.upper
        return where((rows >= 0) & (rows < matrix.shape[1]), matrix, 0)

    def factorise(self, *arrays: Array) -> tuple[BandLU | None, Array]:
        if not arrays[0].size:
            return None, jnp.asarray(failures.NONE)
        factors = eliminate_band(_skewed(arrays[0][::-1], self.lower).T, self.lower)
        return factors, failures.if_else(jnp.any(factors.is_lost), failures.SINGULAR)

    def apply(self, matrix: Array, factors: BandLU | None, x: Array) -> Array:
        terms = jnp.expand_dims(matrix[::-1], range(2, x.ndim + 1)) * x[None]
        return jnp.sum(_skewed(terms, self.lower), axis=0)

    def solve(self, factors: BandLU | None, b: Array, transposed: bool) -> Array:
        if factors is None:
            return b
        b = vary_like(b, factors)
        return transpose_of(factors.solve, b)(b) if transposed else factors.solve(b)


def _skewed(diagonals: Array, lower: int) -> Array:
    """Entry `[d, i]` is `diagonals[d, i + d − lower]`, or zero: by rows instead of by columns."""
    if jnp.iscomplexobj(diagonals):
        return by_parts(lambda part: _skewed(part, lower), diagonals)
    count, n, *rest = diagonals.shape
    # Read back with rows one longer, each row starts one place further on.
    unpadded = [(0, 0)] * len(rest)
    flat = jnp.pad(diagonals, [(0, 0), (lower, count - lower), *unpadded]).reshape(
        count * (n + count), *rest
    )
    return jnp.pad(flat, [(0, count), *unpadded]).reshape(count, n + count + 1, *rest)[:, :n]
