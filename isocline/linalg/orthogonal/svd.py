"""`svd`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import as_flag, implicit
from ..core import failures
from ..core.arguments import as_matrix, as_square
from ..core.gaps import inverse_gaps, inverse_sums, uncertainties
from ..core.matrices import adjoint, diagonal, is_finite, product, rescaled
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import reciprocal, scaled
from . import jacobi
from .qr import complement_tangent


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> Any:
    """`(U, S, Vh)` with `S` falling, or `S` alone. `hermitian` is a hint that changes nothing."""
    a = as_square("a", a) if as_flag(hermitian, "hermitian") else as_matrix("a", a)
    full = as_flag(full_matrices, "full_matrices")
    routine = SVD(method, full) if as_flag(compute_uv, "compute_uv") else _Values(method)
    return call("svd", routine, throw, a=a)


def _compiles_for_tpu() -> bool:
    return not jax.enable_x64.value


def _cause(values: Array) -> Array:
    return failures.if_else(~is_finite(values), failures.NOT_CONVERGED)


@dataclasses.dataclass(frozen=True)
class SVD(Routine):
    full: bool = False

    def compute(self, *arrays: Array) -> Outcome:
        a, unit = rescaled(arrays[0])
        u, s, vh = choose(
            self.method,
            lambda a: tuple(lax.linalg.svd(a, full_matrices=self.full)),
            lambda a: jacobi.decompose(a, self.full),
            a,
            on_tpu=_compiles_for_tpu(),
        )
        return Outcome(SVDResult(u, s * unit, vh), None, _cause(s))

    def tangent(self, inputs: tuple, outputs: SVDResult, frozen: Any, tangents: tuple) -> SVDResult:
        # Uᴴ dA V = Uᴴ dU S + dS - S Vᴴ dV, where Uᴴ dU and Vᴴ dV are skew-Hermitian.
        s, (change,) = outputs.S, tangents
        u, v = outputs.U[:, : len(s)], adjoint(outputs.Vh[: len(s)])
        core = product(adjoint(u), change, v)
        noise = uncertainties(u, inputs[0], v, s)
        together = scaled(core + adjoint(core), -inverse_gaps(s, noise) / 2)
        apart = scaled(core - adjoint(core), inverse_sums(s, noise) / 2)

        def of_vectors(basis: Array, turn: Array, moved: Array, within: Array) -> Array:
            own = basis[:, : len(s)]
            result = product(own, turn)
            if len(own) > len(s):
                result += scaled(moved - product(own, within), reciprocal(s, s > noise))
            return complement_tangent(basis, result)

        du = of_vectors(outputs.U, together + apart, product(change, v), core)
        moved = product(adjoint(change), u)
        dv = of_vectors(adjoint(outputs.Vh), together - apart, moved, adjoint(core))
        return SVDResult(du, diagonal(core).real, adjoint(dv))

    def values_tangent(self, a: Array, factors: SVDResult, change: Array) -> Array:
        """The change of the singular values, given frozen `factors` of `a`."""
        u, _, vh = implicit(self.tangent, (a,), factors)
        return jnp.sum(u.conj() * product(change, adjoint(vh)), axis=0).real


class _Values(Routine):
    def compute(self, *arrays: Array) -> Outcome:
        a, unit = rescaled(arrays[0])
        s = choose(
            self.method,
            lambda a: lax.linalg.svd(a, full_matrices=False, compute_uv=False),
            lambda a: jacobi.decompose(a, False)[1],
            a,
            on_tpu=_compiles_for_tpu(),
        )
        return Outcome(s * unit, None, _cause(s))

    def for_derivatives(self) -> Routine:
        return _ValuesWithVectors(self.method)

    def tangent(self, inputs: tuple, outputs: Array, frozen: SVDResult, tangents: tuple) -> Array:
        return SVD(self.method).values_tangent(inputs[0], frozen, tangents[0])


class _ValuesWithVectors(_Values):
    def compute(self, *arrays: Array) -> Outcome:
        factors, _, cause, _ = SVD(self.method).compute(*arrays)
        return Outcome(factors.S, factors, cause)
