"""The derivative of `eig`, whichever route found the eigenpairs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import repeat, row
from ..core.gaps import broadened_gaps
from ..core.matrices import adjoint, diagonal, indices, permuted, product
from ..core.routes import Method
from ..core.scalars import larger_part, scaled
from ..systems.elimination import eliminate
from ..systems.general import Solve
from .eigenvectors import leading_entries, normalised
from .perturbation import near_triangular
from .reduction import Reduction


class Eigenpairs(NamedTuple):
    values: Array
    right: Array | None
    left: Array | None


def exact_tangent(
    a: Array, reduction: Reduction, pairs: Eigenpairs, change: Array, method: Method
) -> Eigenpairs:
    """The change of the `pairs` of `a`, which may be defective."""
    pairs = lax.stop_gradient(pairs)
    order = _matching(pairs.values, reduction.eigenvalues())

    def like(given: Array, vectors: Array) -> Array:
        return normalised(permuted(vectors, order, axis=1), leading_entries(given))

    def nearby(a: Array) -> Eigenpairs:
        b = reduction.reduced(a)
        values, x = near_triangular(b, reduction.t, method)
        right = None if pairs.right is None else like(pairs.right, reduction.right(x))
        left = None
        if pairs.left is not None:
            _, y = near_triangular(jnp.flip(adjoint(b)), jnp.flip(adjoint(reduction.t)), method)
            left = like(pairs.left, reduction.left(jnp.flip(y)))
        return Eigenpairs(scaled(permuted(values, order), reduction.unit), right, left)

    return jax.jvp(nearby, (a,), (change,))[1]


def _matching(values: Array, candidates: Array) -> Array:
    """For each value in turn, the place of the nearest candidate that is not yet taken."""
    places = indices(len(values))

    def match(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        order, taken = carry
        distances = jnp.where(taken, jnp.inf, larger_part(candidates - row(values, i)))
        nearest = lax.argmin(distances, 0, jnp.int32)
        return jnp.where(places == i, nearest, order), taken | (places == nearest)

    return repeat(0, len(values), match, (places, places < 0), (values, candidates))[0]


def broadened_tangent(pairs: Eigenpairs, change: Array, method: Method, width: float) -> Eigenpairs:
    def one_side(values: Array, vectors: Array, change: Array) -> tuple[Array, Array]:
        factors = eliminate(lax.stop_gradient(vectors), method)
        mixing = Solve(method).solution(vectors, factors, product(change, vectors))
        return diagonal(mixing), broadened_vectors(values, vectors, mixing, width)

    assert pairs.right is not None
    values, right = one_side(pairs.values, pairs.right, change)
    if pairs.left is None:
        return Eigenpairs(values, right, None)
    return Eigenpairs(values, right, one_side(pairs.values.conj(), pairs.left, adjoint(change))[1])


def broadened_vectors(values: Array, vectors: Array, mixing: Array, width: float) -> Array:
    """The change of normalised eigenvectors V, given V⁻¹ dA V."""
    gaps = broadened_gaps(values, width)
    moved = -product(vectors, mixing * gaps if jnp.iscomplexobj(gaps) else scaled(mixing, gaps))
    leading = leading_entries(vectors)
    return jax.jvp(lambda v: normalised(v, leading), (vectors,), (moved,))[1]
