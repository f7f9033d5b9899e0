"""The derivative of `eig`, whichever route found the eigenpairs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import repeat, row
from ..core.gaps import broadened_gaps
from ..core.matrices import adjoint, diagonal, indices, permuted, product
from ..core.routes import Method
from ..core.scalars import as_complex, larger_part, scaled, where
from ..systems.elimination import eliminate
from ..systems.general import Solve
from .eigenvectors import leading_entries, normalised
from .perturbation import near_triangular
from .reduction import reduce_to_triangle


class Eigenpairs(NamedTuple):
    values: Array
    right: Array | None
    left: Array | None


def eigenpairs_tangent(
    a: Array, frozen: Array, pairs: Eigenpairs, change: Array, method: Method, broadening: float
) -> Eigenpairs:
    """The change of the `pairs` of `a`, whose value is `frozen`."""
    if broadening:
        tangent = _broadened(pairs, as_complex(change), method, broadening)
    else:
        # A GPU has an `eig` of its own, but no Schur form.
        method = "auto" if method == "native" else method
        tangent = _exact(a, frozen, lax.stop_gradient(pairs), change, method)
    if jnp.iscomplexobj(a):
        return tangent
    return jax.tree.map(lambda x: where(pairs.values.imag == 0, as_complex(x.real), x), tangent)


def _exact(a: Array, frozen: Array, pairs: Eigenpairs, change: Array, method: Method) -> Eigenpairs:
    # The inverse of the eigenvectors would be shorter, but need not exist.
    reduction, _ = reduce_to_triangle(frozen, method)
    order = _matching(pairs.values, reduction.eigenvalues())

    def like(given: Array, vectors: Array) -> Array:
        return normalised(permuted(vectors, order, axis=1), leading_entries(given))

    def nearby(a: Array) -> Eigenpairs:
        b = reduction.reduced(a)
        values, x = near_triangular(b, reduction.t)
        right = None if pairs.right is None else like(pairs.right, reduction.right(x))
        left = None
        if pairs.left is not None:
            _, y = near_triangular(jnp.flip(adjoint(b)), jnp.flip(adjoint(reduction.t)))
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


def _broadened(pairs: Eigenpairs, change: Array, method: Method, width: float) -> Eigenpairs:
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
