"""`eigh`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import one_of
from ..core import failures
from ..core.arguments import as_broadening, as_square
from ..core.gaps import uncertainties
from ..core.matrices import adjoint, diagonal, from_lower, is_finite, permuted, product, rescaled
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from .eigenpairs import broadened_vectors
from .eigenvectors import leading_entries, normalised, with_fixed_phase
from .perturbation import near_diagonal
from .schur import schur_form


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def eigh(
    a: ArrayLike,
    UPLO: str = "L",
    *,
    broadening: float = 0.0,
    method: Method = "auto",
    throw: bool = True,
) -> EighResult:
    """The rising eigenvalues and the eigenvectors of the Hermitian matrix in one triangle of `a`.

    The normalisation and `broadening` are those of `eig`.
    """
    lower = one_of(UPLO, "UPLO", ("L", "U", "l", "u")).upper() == "L"
    return call("eigh", _Eigh(method, lower, as_broadening(broadening)), throw, a=as_square("a", a))


def _native(a: Array) -> tuple[Array, Array, Array]:
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return values, vectors, failures.if_else(~is_finite(values), failures.NOT_CONVERGED)


def _portable(a: Array) -> tuple[Array, Array, Array]:
    # The Schur form of a Hermitian matrix is diagonal, but for rounding errors.
    (t, zh), cause = schur_form(a, "portable")
    values = diagonal(t).real
    order = jnp.argsort(values)
    return values[order], adjoint(permuted(zh, order)), cause


@dataclasses.dataclass(frozen=True)
class _Eigh(Routine):
    lower: bool
    broadening: float

    def read(self, matrix: Array) -> Array:
        return from_lower(matrix if self.lower else adjoint(matrix))

    def compute(self, *arrays: Array) -> Outcome:
        a, unit = rescaled(arrays[0])
        values, vectors, cause = choose(self.method, _native, _portable, a)
        vectors = with_fixed_phase(vectors, leading_entries(vectors))
        return Outcome(EighResult(values * unit, vectors), None, cause)

    def tangent(self, inputs: tuple, outputs: EighResult, frozen: Any, tangents: tuple) -> Any:
        if self.broadening:
            values, vectors = outputs
            mixing = product(adjoint(vectors), tangents[0], vectors)
            moved = broadened_vectors(values, vectors, mixing, self.broadening)
            return EighResult(diagonal(mixing).real, moved)
        values, basis = lax.stop_gradient(outputs)
        noise = uncertainties(basis, inputs[0], basis, values)

        def nearby(a: Array) -> EighResult:
            own, x = near_diagonal(product(adjoint(basis), a, basis), values, noise)
            return EighResult(own.real, normalised(product(basis, x), leading_entries(basis)))

        return jax.jvp(nearby, inputs, tangents)[1]
