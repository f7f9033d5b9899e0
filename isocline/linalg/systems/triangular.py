"""`solve_triangular`."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike

from ..._plumbing import as_flag, one_of
from ..core import failures
from ..core.arguments import as_right_side, as_square
from ..core.matrices import has_zero_on_diagonal, product
from ..core.routes import Method
from ..core.routine import call
from .substitution import substitute, triangle
from .system import System

_TRANS = (0, 1, 2, "N", "T", "C")


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> Array:
    """Solves with one triangle of `a`, its transpose (1 or "T") or its adjoint (2 or "C")."""
    a, trans = as_square("a", a), _TRANS.index(one_of(trans, "trans", _TRANS)) % 3
    flags = as_flag(lower, "lower"), as_flag(unit_diagonal, "unit_diagonal")
    routine = _Triangular(method, trans, *flags)
    return call("solve_triangular", routine, throw, a=a, b=as_right_side(b, a))


def triangle_failure(t: Array) -> Array:
    """The cause of failure of a solve with a triangular matrix."""
    return failures.if_else(has_zero_on_diagonal(t), failures.SINGULAR)


@dataclasses.dataclass(frozen=True)
class _Triangular(System):
    trans: int
    lower: bool
    unit: bool

    def read(self, matrix: Array) -> Array:
        return triangle(matrix.conj() if self.trans == 2 else matrix, self.lower, self.unit)

    def factorise(self, *arrays: Array) -> tuple[Array, Array]:
        return arrays[0], triangle_failure(arrays[0])

    def apply(self, matrix: Array, factors: Array, x: Array) -> Array:
        return product(matrix.T if self.trans else matrix, x)

    def solve(self, factors: Array, b: Array, transposed: bool) -> Array:
        transposed = transposed != bool(self.trans)
        return substitute(factors, b, self.method, lower=self.lower, transposed=transposed)
