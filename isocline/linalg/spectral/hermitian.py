"""`eigh` and `eigvalsh`, for a Hermitian matrix or a definite pencil."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import as_flag, implicit, one_of
from ..core import failures
from ..core.arguments import as_broadening, as_square
from ..core.gaps import uncertainties
from ..core.matrices import (
    adjoint,
    diagonal,
    from_lower,
    hermitian_part,
    is_finite,
    permuted,
    product,
    rescaled,
    unit_columns,
)
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import epsilon, where
from ..systems.definite import Cholesky
from ..systems.substitution import left_divide
from .eigenpairs import broadened_vectors
from .eigenvectors import leading_entries, normalised, with_fixed_phase
from .perturbation import near_diagonal
from .schur import schur_form

_NOISE = 4  # the roundings of a diagonal entry that its pivot must exceed


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def eigh(
    a: ArrayLike,
    b: ArrayLike | str | None = None,
    UPLO: str = "L",
    *,
    lower: bool | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    broadening: float = 0.0,
    method: Method = "auto",
    throw: bool = True,
) -> EighResult:
    """The rising eigenvalues and the eigenvectors of the Hermitian matrix in one triangle of `a`.

    The normalisation and `broadening` are those of `eig`.

    Args:
        b: A positive definite matrix, read from the same triangle. Then `a @ v = b @ v * w`, and
            the vectors are scaled so that `vᴴ @ b @ v` is the identity. A string here is `UPLO`,
            which NumPy takes second.
        UPLO: The triangle to read, "L" or "U".
        lower: SciPy's way to name the triangle.
    """
    return _solved("eigh", a, b, UPLO, lower, as_broadening(broadening), method, throw)


def eigvalsh(
    a: ArrayLike,
    b: ArrayLike | str | None = None,
    UPLO: str = "L",
    *,
    lower: bool | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    method: Method = "auto",
    throw: bool = True,
) -> Array:
    """The eigenvalues of `eigh`."""
    return _solved("eigvalsh", a, b, UPLO, lower, 0.0, method, throw).eigenvalues


def _solved(
    name: str, a: Any, b: Any, uplo: Any, lower: Any, broadening: float, method: Method, throw: bool
) -> EighResult:
    letters = ("L", "U", "l", "u")
    # The default of `UPLO` cannot be told from a choice, so it gives way to any other.
    choices = {False} if one_of(uplo, "UPLO", letters).upper() == "U" else set()
    if isinstance(b, str):
        if b not in letters:
            raise ValueError(f"`b` must be a matrix, or 'L' or 'U' for `UPLO`, not {b!r}.")
        choices, b = choices | {b.upper() == "L"}, None
    if lower is not None:
        choices.add(as_flag(lower, "lower"))
    if len(choices) > 1:
        raise ValueError("Both triangles are named. Give only one of `UPLO` and `lower`, once.")
    options, a = (all(choices), broadening), as_square("a", a)
    if b is None:
        return call(name, _Eigh(method, *options), throw, a=a)
    b = as_square("b", b)
    if b.shape[-1] != a.shape[-1]:
        raise ValueError(f"`b` must be of the size of `a`, {a.shape[-2:]}, but is {b.shape[-2:]}.")
    return call(name, _Pencil(method, *options), throw, a=a, b=b)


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
        noise = uncertainties(basis, inputs[0], basis, values) if frozen is None else frozen

        def nearby(a: Array) -> EighResult:
            own, x = near_diagonal(product(adjoint(basis), a, basis), values, noise)
            return EighResult(own.real, normalised(product(basis, x), leading_entries(basis)))

        return jax.jvp(nearby, inputs, tangents)[1]


class _Pencil(_Eigh):
    """With B = L Lᴴ, the eigenpairs of L⁻¹ A L⁻ᴴ. Martin & Wilkinson, Reduction of the symmetric
    eigenproblem Ax = λBx and related problems to standard form, 1968.
    """

    matrices = 2

    def compute(self, *arrays: Array) -> Outcome:
        a, b = arrays
        factor = Cholesky(self.method, True).compute(b).outputs
        # A pivot that is only rounding would give a huge eigenvalue, and spoil all the others.
        is_definite = jnp.all(diagonal(factor).real ** 2 > _NOISE * epsilon(b) * diagonal(b).real)
        reduced = self._reduced(a, factor)
        standard, _, cause, _ = super().compute(where(is_finite(reduced), reduced, 0))
        cause = failures.if_else(~is_finite(reduced), failures.OVERFLOW, cause)
        cause = failures.if_else(~is_definite, failures.PENCIL_NOT_DEFINITE, cause)
        return Outcome(self._restored(standard, factor), (factor, standard), cause)

    def tangent(self, inputs: tuple, outputs: EighResult, frozen: Any, tangents: tuple) -> Any:
        (a, b), (values, basis), rule = inputs, lax.stop_gradient(outputs), super().tangent
        # The reduction's rounding splits a repeated eigenvalue too, and leaves no trace in it.
        noise = uncertainties(basis, a, basis, values)
        noise += jnp.abs(values) * uncertainties(basis, b, basis, jnp.ones_like(values))

        def nearby(a: Array, b: Array) -> EighResult:
            factor = implicit(Cholesky(self.method, True).tangent, (b,), frozen[0])
            standard = implicit(rule, (self._reduced(a, factor),), frozen[1], noise)
            return self._restored(standard, factor, basis)

        return jax.jvp(nearby, inputs, tangents)[1]

    def _reduced(self, a: Array, factor: Array) -> Array:
        half = left_divide(factor, a, self.method, lower=True)
        return hermitian_part(left_divide(factor, adjoint(half), self.method, lower=True))

    def _restored(
        self, standard: EighResult, factor: Array, like: Array | None = None
    ) -> EighResult:
        vectors = left_divide(adjoint(factor), standard.eigenvectors, self.method, lower=False)
        leading = leading_entries(unit_columns(vectors if like is None else like))
        return EighResult(standard.eigenvalues, with_fixed_phase(vectors, leading))
