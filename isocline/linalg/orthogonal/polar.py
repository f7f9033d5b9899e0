"""`polar`. Higham, Functions of Matrices, chapter 8."""

import dataclasses

import jax
from jax import Array
from jax.typing import ArrayLike

from ..._plumbing import linear_solve, one_of
from ..core.arguments import as_matrix
from ..core.gaps import inverse_sums, uncertainties
from ..core.matrices import adjoint, hermitian_part, product
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import reciprocal, scaled
from .svd import SVD, SVDResult


def polar(
    a: ArrayLike, side: str = "right", *, method: Method = "auto", throw: bool = True
) -> tuple[Array, Array]:
    """`(u, p)` with `u @ p = a`, or `p @ u = a` for the left `side`.

    `u` has orthonormal columns or rows, and `p` is Hermitian and positive semidefinite.
    """
    routine = _Polar(method, one_of(side, "side", ("right", "left")))
    return call("polar", routine, throw, a=as_matrix("a", a))


@dataclasses.dataclass(frozen=True)
class _Polar(Routine):
    side: str

    def compute(self, *arrays: Array) -> Outcome:
        factors, _, cause, _ = SVD(self.method).compute(*arrays)
        u = product(factors.U, factors.Vh)
        return Outcome((u, self._stretch(arrays[0], u)), factors, cause)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: SVDResult, tangents: tuple) -> tuple:
        # Unlike the singular vectors, the factors are smooth where singular values coincide.
        (a,), (u, _), (change,) = inputs, outputs, tangents
        if a.shape[0] >= a.shape[1]:
            du = _unitary_tangent(a, u, frozen, change)
        else:
            du = _unitary_tangent(
                a.T, u.T, SVDResult(frozen.Vh.T, frozen.S, frozen.U.T), change.T
            ).T
        return du, jax.jvp(self._stretch, (a, u), (change, du))[1]

    def _stretch(self, a: Array, u: Array) -> Array:
        factors = (adjoint(u), a) if self.side == "right" else (a, adjoint(u))
        return hermitian_part(product(*factors))


def _unitary_tangent(a: Array, u: Array, factors: SVDResult, change: Array) -> Array:
    """Solves (A Uᴴ) dU + dU (Uᴴ A) = dA - U dAᴴ U for a matrix that is not wide."""
    left, s, vh = factors
    noise = uncertainties(left, a, adjoint(vh), s)

    def solve(right: Array) -> Array:
        right = product(right, adjoint(vh))
        within = product(adjoint(left), right)
        result = product(left, scaled(within, inverse_sums(s, noise)))
        if a.shape[0] > a.shape[1]:
            result += scaled(right - product(left, within), reciprocal(s, s > noise))
        return product(result, vh)

    def apply(x: Array) -> Array:
        return product(a, product(adjoint(u), x)) + product(x, product(adjoint(u), a))

    return linear_solve(apply, change - product(u, product(adjoint(change), u)), solve)
