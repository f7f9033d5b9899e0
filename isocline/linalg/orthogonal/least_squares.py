"""`lstsq`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import implicit
from ..core.arguments import as_matrix, as_number, as_right_side
from ..core.matrices import adjoint, identity, largest, product
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import epsilon, over, reciprocal, scaled, squared, where
from .svd import SVD, SVDResult


def lstsq(
    a: ArrayLike,
    b: ArrayLike,
    rcond: float | None = None,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> tuple[Array, Array, Array, Array]:
    """`(x, residuals, rank, s)`, where `x` is the shortest minimiser of ‖a @ x - b‖.

    Singular values up to `rcond` times the largest count as zero; the default is max(m, n) ε, and a
    negative value means ε. `residuals` holds squared norms, and is empty unless `a` is tall.
    NumPy also leaves it empty if the rank is low, but a shape cannot depend on values here.
    """
    a, rcond = as_matrix("a", a), None if rcond is None else as_number("rcond", rcond)
    return call("lstsq", _LeastSquares(method, rcond), throw, a=a, b=as_right_side(b, a))


def _residuals(a: Array, b: Array, x: Array) -> Array:
    if a.shape[0] <= a.shape[1]:
        return jnp.zeros(0, a.real.dtype)
    return jnp.atleast_1d(jnp.sum(squared(b - product(a, x)), axis=0))


@dataclasses.dataclass(frozen=True)
class _LeastSquares(Routine):
    rcond: float | None

    def bounded(self, outputs: tuple) -> tuple:
        return outputs[0], outputs[3]  # a squared residual may overflow beside a good solution

    def compute(self, *arrays: Array) -> Outcome:
        a, b = arrays
        factors, _, cause, _ = SVD(self.method).compute(a)
        u, s, vh = factors
        rcond = max(a.shape) * epsilon(a) if self.rcond is None else self.rcond
        kept = s > jnp.where(rcond < 0, epsilon(a), rcond) * largest(s)
        coordinates = scaled(product(adjoint(u), b).T, reciprocal(s, kept)).T
        x = product(adjoint(vh), coordinates)
        outputs = (x, _residuals(a, b, x), jnp.sum(kept, dtype=jnp.int32), s)
        return Outcome(outputs, (factors, kept), cause)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Any, tangents: tuple) -> tuple:
        # Golub & Pereyra, The differentiation of pseudo-inverses, 1973, theorem 4.3.
        (a, b), (da, db), x = inputs, tangents, outputs[0]
        (u, s, vh), kept = frozen
        inverse = product(scaled(adjoint(vh), reciprocal(s, kept)), adjoint(u))
        inverse = implicit(_pseudoinverse_tangent, (a,), inverse, frozen)
        dx = _solution_tangent(a, inverse, frozen, da, b, x) + product(inverse, db)
        _, residuals = jax.jvp(_residuals, (a, b, x), (da, db, dx))
        return dx, residuals, None, SVD(self.method).values_tangent(a, frozen[0], da)


def _solution_tangent(a: Array, inverse: Array, frozen: Any, change: Array, b: Array, x: Array):
    """d(A⁺) b, where x = A⁺ b."""
    (u, _, vh), kept = frozen
    change = _truncated(change, *frozen)

    def outside(basis: Array, first: Array, second: Array, y: Array) -> Array:
        """(I - first second) y. Its value comes from the `basis`, which loses no digits."""
        basis = where(kept, basis, 0)
        only_derivative = product(first - lax.stop_gradient(first), product(second, y))
        only_derivative += product(
            lax.stop_gradient(first), product(second - lax.stop_gradient(second), y)
        )
        rest = y - product(basis, product(adjoint(basis), y)) - only_derivative
        return where(jnp.sum(kept) < len(basis), rest, 0)

    of_residual = product(adjoint(inverse), product(adjoint(change), outside(u, a, inverse, b)))
    of_kernel = outside(
        adjoint(vh), inverse, a, product(adjoint(change), product(adjoint(inverse), x))
    )
    return product(inverse, of_residual - product(change, x)) + of_kernel


def _pseudoinverse_tangent(inputs: tuple, inverse: Array, frozen: Any, tangents: tuple) -> Array:
    """Only second derivatives need this. It forms nothing larger than `a`."""
    (a,), (change,), ((u, s, vh), kept) = inputs, tangents, frozen
    if a.shape[0] > a.shape[1]:
        transposed = SVDResult(vh.T, s, u.T), kept
        return _pseudoinverse_tangent((a.T,), inverse.T, transposed, (change.T,)).T
    return _solution_tangent(a, inverse, frozen, change, identity(len(a), len(a), a), inverse)


def _truncated(change: Array, factors: SVDResult, kept: Array) -> Array:
    """The change of the matrix that is left without its dropped singular values."""
    u, s, vh = factors
    core = product(adjoint(u), change, adjoint(vh))
    ratio = over(jnp.minimum(s[:, None], s), jnp.maximum(s[:, None], s))
    ratio = jnp.where(kept[:, None] != kept, ratio, 0)
    coupling = scaled(scaled(core, ratio) + adjoint(core), ratio / (1 - ratio**2))
    return change + product(u, coupling, vh)
