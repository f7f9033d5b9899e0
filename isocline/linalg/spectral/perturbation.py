"""Derivatives of eigenpairs, in a frozen basis in which the matrix is triangular or diagonal.

Each pair has its own equation, (B - λ) dx - x dλ = -dB x, in which one entry of dx is zero and dλ
takes its place. No other eigenvector enters it, so a simple pair keeps its derivatives of every
order whatever the other eigenvalues do. Magnus, On differentiating eigenvalues and eigenvectors,
1985.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import implicit, linear_solve, scan
from ..core.gaps import inverse_gaps
from ..core.matrices import (
    adjoint,
    diagonal,
    hermitian_part,
    identity,
    indices,
    largest,
    on_diagonal,
    product,
)
from ..core.routes import Method
from ..core.scalars import cast, epsilon, reciprocal, scaled, size, tiny, where
from ..systems.substitution import substitute
from .eigenvectors import separated_gaps, ties, triangular_eigenvectors


def near_diagonal(b: Array, values: Array, noise: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `b`, whose value is diag(values)."""
    eye = identity(len(b), len(b), b)
    m, x = implicit(
        _hermitian_tangent, (b,), (scaled(eye, values), eye), inverse_gaps(values, noise)
    )
    return diagonal(m), x


def _hermitian_tangent(inputs: tuple, outputs: tuple, weights: Array, tangents: tuple) -> tuple:
    """B X = X M, where M has a full block for each repeated eigenvalue.

    A change of B splits such an eigenvalue along directions of its own. With a diagonal M, the
    second derivative of the eigenspace would miss that.
    """
    (b,), (m, x), is_tied = inputs, outputs, weights == 0

    def apply(unknowns: Array) -> Array:
        dm, dx = where(is_tied, unknowns, 0), where(is_tied, 0, unknowns)
        return product(b, dx) - product(dx, m) - product(x, dm)

    solve = functools.partial(scaled, factor=jnp.where(is_tied, -1, weights))
    unknowns = linear_solve(apply, -product(tangents[0], x), solve)
    dx = where(is_tied, 0, unknowns)
    # The vectors of one eigenspace must stay orthogonal.
    overlaps = where(is_tied & ~on_diagonal(b), hermitian_part(product(adjoint(x), dx)), 0)
    return where(is_tied, unknowns, 0), dx - product(x, overlaps)


def near_triangular(b: Array, t: Array, method: Method) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `b`, whose value is the triangular `t`."""
    x = triangular_eigenvectors(t)
    frozen = (t, x, _weights(t, x)), _cluster_duals(t, x, method)
    return implicit(_tangent, (b,), (diagonal(t), x), frozen)


def _weights(t: Array, x: Array) -> Array:
    """The reciprocals of the pivots of `_substitute`.

    A repeated eigenvalue has no derivative, and its column could overflow. It is kept finite,
    because infinity times the zero weight of an unused output would spoil the others.
    """
    is_tied, is_own = ties(t), on_diagonal(t)
    pivots = where(is_own, -x, separated_gaps(t))
    weights = reciprocal(pivots, ~is_tied & (pivots != 0))
    trial = _substitute((t, x, weights), jnp.ones_like(t))
    is_tame = jnp.all(size(trial) < lax.rsqrt(tiny(t)), axis=0)
    is_tame &= size(diagonal(x)) > jnp.where(jnp.any(is_tied, axis=0), epsilon(t), 0)
    return where(is_tame, weights, cast(is_own / epsilon(t), t.dtype))


def _cluster_duals(t: Array, x: Array, method: Method) -> Array:
    """The rows of X⁻¹ for the eigenvalues with a close neighbour, if X is well-conditioned; or 0.

    Found one by one, the left vectors of such a cluster are not orthogonal to the others' right
    ones, and sums over the cluster would get wrong derivatives.
    """
    values, margin = diagonal(t), jnp.sqrt(epsilon(t))
    is_close = (size(values[:, None] - values) <= margin * largest(t)) & ~on_diagonal(t)
    route = "portable" if method == "portable" else "auto"
    inverse = substitute(x, identity(len(x), len(x), x), route, lower=False)
    is_used = jnp.any(is_close, axis=1) & jnp.all(size(inverse) * margin < 1)
    return where(is_used[:, None], inverse, 0)


def _solve(frozen: tuple, right: Array) -> Array:
    equations, duals = frozen
    is_replaced = on_diagonal(right) & (diagonal(duals) != 0)
    return where(is_replaced, -jnp.sum(duals.T * right, axis=0), _substitute(equations, right))


def _tangent(inputs: tuple, outputs: tuple, frozen: Any, tangents: tuple) -> tuple:
    (b,), (values, x) = inputs, outputs

    def unpacked(unknowns: Array) -> tuple[Array, Array]:
        return diagonal(unknowns), where(on_diagonal(unknowns), 0, unknowns)

    def apply(unknowns: Array) -> Array:
        of_values, dx = unpacked(unknowns)
        return product(b, dx) - dx * values - x * of_values

    return unpacked(
        linear_solve(apply, -product(tangents[0], x), functools.partial(_solve, frozen))
    )


def _substitute(frozen: tuple[Array, Array, Array], right: Array) -> Array:
    """Solves the equations of all pairs, a row at a time from the last."""
    places = indices(len(right))

    def step(known: tuple[Array, Array], of_row: tuple[Array, ...]) -> tuple[tuple, Array]:
        (of_values, dx), (i, t, x, weights, right) = known, of_row
        solved = weights * (right - product(t, dx) + x * of_values)
        dx = where((places[:, None] == i) & (places != i), solved, dx)
        return (where(places == i, solved, of_values), dx), solved

    start = jnp.zeros(len(right), right.dtype), jnp.zeros_like(right)
    return scan(step, start, (places, *frozen, right), (frozen, right), reverse=True)[1]
