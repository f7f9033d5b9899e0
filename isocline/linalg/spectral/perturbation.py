"""Derivatives of eigenpairs, in a frozen basis in which the matrix is triangular or diagonal.

Each pair has its own equation, (B - λ) dx - x dλ = -dB x, in which one entry of dx is zero and dλ
takes its place. No other eigenvector enters it, so a simple pair keeps its derivatives of every
order whatever the other eigenvalues do. Magnus, On differentiating eigenvalues and eigenvectors,
1985.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import implicit, linear_solve, vary_like
from ..core.gaps import inverse_gaps
from ..core.matrices import diagonal, identity, indices, largest, on_diagonal, product
from ..core.scalars import cast, epsilon, reciprocal, tiny, where
from .eigenvectors import separated_gaps, triangular_eigenvectors


def near_diagonal(b: Array, values: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `b`, whose value is diag(values)."""
    weights = cast(where(on_diagonal(b), -1, inverse_gaps(values)), b.dtype)
    pairs = cast(values, b.dtype), identity(len(b), len(b), b)
    return implicit(functools.partial(_tangent, jnp.multiply), (b,), pairs, weights)


def near_triangular(b: Array, t: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `b`, whose value is the triangular `t`."""
    x = triangular_eigenvectors(t)
    pivots = where(on_diagonal(t), -x, separated_gaps(t))
    weights = reciprocal(pivots, pivots != 0)
    # A defective eigenvalue has no derivative, and its column may overflow. It is kept finite,
    # because infinity times the zero weight of an unused output would spoil the others.
    growth = largest(jnp.nan_to_num(_substitute((t, x, weights), jnp.ones_like(t)), nan=jnp.inf), 0)
    ceiling = lax.rsqrt(tiny(t))
    is_hopeless = (growth * epsilon(t) > ceiling) | (diagonal(x) == 0)
    weights = where(is_hopeless, where(on_diagonal(t), cast(ceiling, t.dtype), 0), weights)
    return implicit(
        functools.partial(_tangent, _substitute), (b,), (diagonal(t), x), (t, x, weights)
    )


def _tangent(
    solve: Callable, inputs: tuple, outputs: tuple, frozen: tuple, tangents: tuple
) -> tuple:
    (b,), (values, x) = inputs, outputs

    def unpacked(unknowns: Array) -> tuple[Array, Array]:
        return diagonal(unknowns), where(on_diagonal(unknowns), 0, unknowns)

    def apply(unknowns: Array) -> Array:
        of_values, dx = unpacked(unknowns)
        return product(b, dx) - dx * values - x * of_values

    return unpacked(linear_solve(apply, -product(tangents[0], x), functools.partial(solve, frozen)))


def _substitute(frozen: tuple[Array, Array, Array], right: Array) -> Array:
    """Solves the equations of all pairs, a row at a time from the last."""
    places = indices(len(right))

    def step(known: tuple[Array, Array], of_row: tuple[Array, ...]) -> tuple[tuple, Array]:
        (of_values, dx), (i, t, x, weights, right) = known, of_row
        solved = weights * (right - product(t, dx) + x * of_values)
        dx = where((places[:, None] == i) & (places != i), solved, dx)
        return (where(places == i, solved, of_values), dx), solved

    start = vary_like((jnp.zeros(len(right), right.dtype), jnp.zeros_like(right)), (frozen, right))
    return lax.scan(step, start, (places, *frozen, right), reverse=True)[1]
