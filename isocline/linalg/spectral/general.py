"""`eig`, `eigvals` and `eig_condition`, for matrices with no symmetry."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import as_flag, implicit
from ..core import failures
from ..core.arguments import as_broadening, as_square
from ..core.matrices import adjoint, is_finite, shifted, unit_of
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import as_complex, magnitude, over, scaled, squared, where
from .eigenpairs import Eigenpairs, broadened_tangent, exact_tangent
from .eigenvectors import leading_entries, triangular_eigenvectors, with_fixed_phase
from .reduction import reduce_to_triangle
from .refinement import refined


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class TwoSidedEigResult(NamedTuple):
    eigenvalues: Array
    left_eigenvectors: Array
    eigenvectors: Array


class EigConditionResult(NamedTuple):
    eigenvalues: Array
    condition_numbers: Array


def eig(
    a: ArrayLike,
    *,
    left: bool = False,
    broadening: float = 0.0,
    method: Method = "auto",
    throw: bool = True,
) -> EigResult | TwoSidedEigResult:
    """`(w, v)` with `a @ v = v * w`; with `left`, `(w, u, v)` with `uᴴ @ a = w[:, None] * uᴴ` too.

    All are complex, and in no set order. A real matrix gives exactly real eigenpairs and exactly
    conjugate ones, side by side with the positive imaginary part first. Each vector has length 1,
    and its largest entry is real and positive.

    Args:
        broadening: If positive, derivatives of the vectors divide by no gap between eigenvalues
            that is much smaller than this. Values are not affected.
    """
    routine = _Eig(method, True, as_flag(left, "left"), as_broadening(broadening))
    values, right, dual = call("eig", routine, throw, a=as_square("a", a))
    return EigResult(values, right) if dual is None else TwoSidedEigResult(values, dual, right)


def eigvals(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The eigenvalues of `eig`, without the work for the vectors."""
    return call("eigvals", _Eig(method, False, False), throw, a=as_square("a", a)).values


def eig_condition(
    a: ArrayLike, *, method: Method = "auto", throw: bool = True
) -> EigConditionResult:
    """The eigenvalues, and by how much each can move for a small change of `a` of norm 1.

    That is 1 / |uᴴ v| for its unit vectors: 1 for a simple eigenvalue of a normal matrix, and huge
    for a defective one. For other repeated eigenvalues it means nothing.
    """
    return call("eig_condition", _Condition(method, True, True), throw, a=as_square("a", a))


@dataclasses.dataclass(frozen=True)
class _Eig(Routine):
    right: bool
    left: bool
    broadening: float = 0.0
    keeps_reduction: bool = False

    def compute(self, *arrays: Array) -> Outcome:
        # JAX's routine for a GPU works on the host, and cannot be exported.
        return choose(
            self.method, self._native, self._portable, *arrays, on_tpu=False, on_gpu=False
        )

    def for_derivatives(self) -> "_Eig":
        return self if self.broadening else dataclasses.replace(self, keeps_reduction=True)

    def tangent(self, inputs: tuple, outputs: Any, frozen: Any, tangents: tuple) -> Any:
        (a,), (change,) = inputs, tangents
        if self.broadening:
            moved = broadened_tangent(outputs, as_complex(change), self.method, self.broadening)
        else:
            moved = exact_tangent(a, frozen, outputs, change, self.method)
        if jnp.iscomplexobj(a):
            return moved
        return jax.tree.map(lambda x: where(outputs.values.imag == 0, as_complex(x.real), x), moved)

    def _native(self, a: Array) -> Outcome:
        # Some builds of LAPACK are wrong when they scale a matrix themselves, which they do outside
        # this range. Scaling no further than needed leaves the small entries for their balancing.
        info = jnp.finfo(a.dtype)
        safe = 2.0 ** (-info.minexp // 2 - info.nmant - 2)
        unit = unit_of(a)
        unit = unit * (1 / jnp.clip(unit, 1, safe))
        values, *vectors = lax.linalg.eig(
            scaled(a, 1 / unit),
            compute_left_eigenvectors=self.left,
            compute_right_eigenvectors=self.right,
        )
        vectors = [with_fixed_phase(x, leading_entries(x)) for x in vectors]
        pairs = Eigenpairs(
            scaled(values, unit),
            vectors[-1] if self.right else None,
            vectors[0] if self.left else None,
        )
        # Not "native": on a GPU JAX has an `eig`, but no Schur form.
        reduction, cause = (
            reduce_to_triangle(a, "auto") if self.keeps_reduction else (None, failures.NONE)
        )
        return Outcome(
            pairs, reduction, failures.if_else(~is_finite(values), failures.NOT_CONVERGED, cause)
        )

    def _portable(self, a: Array) -> Outcome:
        reduction, cause = reduce_to_triangle(a, "portable", self.right or self.keeps_reduction)
        t, values, ends_pair = reduction.t, reduction.eigenvalues(), reduction.ends_pair

        def finished(a: Array, values: Array, vectors: Array) -> Array:
            vectors = refined(a, values, vectors)
            vectors = with_fixed_phase(vectors, leading_entries(vectors))
            if jnp.iscomplexobj(a):
                return vectors
            paired = where(ends_pair, shifted(vectors.T, -1).T.conj(), vectors)
            real = over(vectors.real, jnp.sqrt(jnp.sum(squared(vectors.real), axis=0)))
            return where(ends_pair | shifted(ends_pair, 1), paired, as_complex(real))

        right = left = None
        if self.right:
            right = finished(a, values, reduction.right(triangular_eigenvectors(t)))
        if self.left:
            flipped = triangular_eigenvectors(jnp.flip(adjoint(t)))
            left = finished(adjoint(a), values.conj(), reduction.left(jnp.flip(flipped)))
        return Outcome(
            Eigenpairs(values, right, left), reduction if self.keeps_reduction else None, cause
        )


def _conditions(pairs: Eigenpairs) -> EigConditionResult:
    values, right, left = pairs
    assert right is not None and left is not None
    return EigConditionResult(values, 1 / magnitude(jnp.sum(left.conj() * right, axis=0)))


class _Condition(_Eig):
    def bounded(self, outputs: EigConditionResult) -> Array:
        return outputs.eigenvalues

    def compute(self, *arrays: Array) -> Outcome:
        pairs, frozen, cause, _ = super().compute(*arrays)
        return Outcome(_conditions(pairs), (pairs, frozen), cause)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: tuple, tangents: tuple) -> tuple:
        rule = super().tangent
        return jax.jvp(lambda a: _conditions(implicit(rule, (a,), *frozen)), inputs, tangents)[1]
