"""`lstsq`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..._plumbing import implicit
from ..core.arguments import as_matrix, as_number, as_right_side
from ..core.matrices import adjoint, largest, product
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import epsilon, over, reciprocal, scaled, squared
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

    def compute(self, *arrays: Array) -> Outcome:
        a, b = arrays
        factors, _, cause = SVD(self.method).compute(a)
        u, s, vh = factors
        rcond = max(a.shape) * epsilon(a) if self.rcond is None else self.rcond
        kept = s > jnp.where(rcond < 0, epsilon(a), rcond) * largest(s)
        coordinates = scaled(product(adjoint(u), b).T, reciprocal(s, kept)).T
        x = product(adjoint(vh), coordinates)
        outputs = (x, _residuals(a, b, x), jnp.sum(kept, dtype=jnp.int32), s)
        return Outcome(outputs, (factors, kept), cause)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Any, tangents: tuple) -> tuple:
        (a, b), (da, db), x = inputs, tangents, outputs[0]
        (u, s, vh), kept = frozen
        inverse = product(scaled(adjoint(vh), reciprocal(s, kept)), adjoint(u))
        inverse = implicit(_pseudoinverse_tangent, (a,), inverse, frozen)
        dx = product(_pseudoinverse_tangent((a,), inverse, frozen, (da,)), b) + product(inverse, db)
        _, residuals = jax.jvp(_residuals, (a, b, x), (da, db, dx))
        return dx, residuals, None, SVD(self.method).values_tangent(a, frozen[0], da)


def _pseudoinverse_tangent(inputs: tuple, inverse: Array, frozen: Any, tangents: tuple) -> Array:
    """Golub & Pereyra, The differentiation of pseudo-inverses, 1973, theorem 4.3."""
    (a,), change = inputs, _truncated(tangents[0], *frozen)
    result = -product(inverse, change, inverse)
    of_range = product(inverse, adjoint(product(change, inverse)))
    of_kernel = product(adjoint(product(inverse, change)), inverse)
    result += of_range - product(of_range, a, inverse)
    return result + of_kernel - product(inverse, product(a, of_kernel))


def _truncated(change: Array, factors: SVDResult, kept: Array) -> Array:
    """The change of the matrix that is left without its dropped singular values."""
    u, s, vh = factors
    core = product(adjoint(u), change, adjoint(vh))
    ratio = over(jnp.minimum(s[:, None], s), jnp.maximum(s[:, None], s))
    ratio = jnp.where(kept[:, None] != kept, ratio, 0)
    coupling = scaled(scaled(core, ratio) + adjoint(core), ratio / (1 - ratio**2))
    return change + product(u, coupling, vh)
