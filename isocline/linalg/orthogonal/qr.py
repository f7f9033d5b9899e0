"""`qr`."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import implicit, one_of
from ..core.arguments import as_matrix
from ..core.matrices import adjoint, grid, has_zero_on_diagonal, product, unit_of
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import scaled, where
from ..systems.substitution import right_divide
from .householder import orthogonalise, reduce


class QRResult(NamedTuple):
    Q: Array
    R: Array


def qr(a: ArrayLike, mode: str = "reduced", *, method: Method = "auto", throw: bool = True) -> Any:
    """`(Q, R)` with `Q @ R = a`. The modes are NumPy's: "reduced", "complete", "r" and "raw"."""
    a, mode = as_matrix("a", a), one_of(mode, "mode", ("reduced", "complete", "r", "raw"))
    return call("qr", _Raw(method) if mode == "raw" else _QR(method, mode), throw, a=a)


def complement_tangent(basis: Array, change: Array) -> Array:
    """Extends the `change` of the leading columns of a square unitary `basis` to the others.

    Those are fixed only as a subspace, so they get the smallest change that keeps them orthogonal.
    """
    leading, others = jnp.split(basis, [change.shape[1]], axis=1)
    return jnp.hstack([change, -product(leading, product(adjoint(change), others))])


def skew_from_lower(a: Array) -> Array:
    """The skew-Hermitian matrix whose lower triangle is that of `a`, up to a real diagonal."""
    rows, columns = grid(a)
    mirrored = -adjoint(a)
    return where(rows > columns, a, where(rows < columns, mirrored, scaled(a + mirrored, 0.5)))


@dataclasses.dataclass(frozen=True)
class _QR(Routine):
    iterates = False
    mode: str

    def compute(self, *arrays: Array) -> Outcome:
        (a,) = arrays
        is_complete = self.mode == "complete"
        units = unit_of(a, axis=0)  # a TPU's own routine squares without scaling
        q, r = choose(
            self.method,
            lambda a: tuple(lax.linalg.qr(a, full_matrices=is_complete)),
            lambda a: orthogonalise(a, len(a) if is_complete else min(a.shape)),
            scaled(a, 1 / units),
        )
        factors = QRResult(q, scaled(r, units))
        outputs, frozen = (factors.R, factors) if self.mode == "r" else (factors, None)
        return Outcome(outputs, frozen, has_no_derivative=has_zero_on_diagonal(r))

    def tangent(self, inputs: tuple, outputs: Any, frozen: Any, tangents: tuple) -> Any:
        if self.mode == "r":
            rule = _QR(self.method, "reduced").tangent
            return rule(inputs, implicit(rule, inputs, frozen), None, tangents).R
        # Qᴴ dA R⁻¹ = Qᴴ dQ + dR R⁻¹: a skew-Hermitian matrix and an upper triangle.
        k, (change,) = min(inputs[0].shape), tangents
        q, r = outputs.Q[:, :k], outputs.R[:k]
        moved = right_divide(change[:, :k], r[:, :k], self.method, lower=False)
        within = product(adjoint(q), moved)
        turn = skew_from_lower(within)
        dq = product(q, turn) if len(q) == k else moved + product(q, turn - within)
        dr = jnp.triu(product(adjoint(q), change) - product(turn, r))
        dr = jnp.vstack([dr, jnp.zeros_like(outputs.R[k:])])
        return QRResult(complement_tangent(outputs.Q, dq), dr)


class _Raw(Routine):
    def compute(self, *arrays: Array) -> Outcome:
        def native(a: Array) -> tuple[Array, Array]:
            transposed, taus = jnp.linalg.qr(a, mode="raw")
            return transposed.T, taus

        units = unit_of(arrays[0], axis=0)
        packed, taus = choose(self.method, native, reduce, scaled(arrays[0], 1 / units))
        return Outcome((where(jnp.greater(*grid(packed)), packed, scaled(packed, units)).T, taus))

    def tangent(self, inputs: tuple, outputs: Any, frozen: Any, tangents: tuple) -> Any:
        raise NotImplementedError('`qr` has no derivative with `mode="raw"`. Use "reduced".')
