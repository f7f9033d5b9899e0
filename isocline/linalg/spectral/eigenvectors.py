"""Eigenvectors of a triangular matrix, and the normalisation of all eigenvectors."""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import repeat, row
from ..core.matrices import diagonal, grid, identity, largest, on_diagonal, product, unit_columns
from ..core.scalars import (
    cast,
    divide,
    epsilon,
    phase,
    power_of_two,
    scaled,
    size,
    squared,
    tiny,
    where,
)

# Entries of a unit vector within this many roundings of its largest count as tied with it.
_TIED = 64
_MOST_FROM_NOISE = 64


def _rounding(values: Array) -> Array:
    return jnp.maximum(epsilon(values) * size(values), jnp.sqrt(tiny(values)))


def ties(t: Array) -> Array:
    """Which pairs of eigenvalues are equal to within a rounding."""
    values = diagonal(t)
    return (size(values[:, None] - values) < _rounding(values)) & ~on_diagonal(t)


def separated_gaps(t: Array) -> Array:
    """t[i, i] - t[j, j], but at least a rounding."""
    values = diagonal(t)
    return where(ties(t), cast(_rounding(values), t.dtype), values[:, None] - values)


def triangular_eigenvectors(t: Array) -> Array:
    """The upper triangular X with t X = X diag(t), by back substitution in all columns at once.

    A column shrinks whenever an entry would exceed 1, so none overflows.
    """
    n, gaps = len(t), separated_gaps(t)
    rows, columns = grid(t)
    noise = 4 * n * epsilon(t) * largest(t)

    def step(count: Array, x: Array) -> Array:
        i = n - 1 - count
        excess, gap = product(row(t, i), x), row(gaps, i)
        # Rounding error over a far smaller gap would make the vectors of a repeated value parallel.
        is_noise = (size(excess) < noise) & (size(excess) > _MOST_FROM_NOISE * size(gap))
        is_solved = (columns[0] > i) & ~is_noise
        shrink = jnp.where(is_solved, power_of_two(jnp.minimum(1, size(gap) / size(excess))), 1)
        solved = -divide(scaled(excess, shrink), gap)
        return where((rows == i) & is_solved, solved, scaled(x, shrink))

    return repeat(1, n, step, identity(n, n, t), t)


def leading_entries(vectors: Array) -> Array:
    """A mask of the largest entry of each unit column, and of tied ones the first."""
    weights = squared(lax.stop_gradient(vectors))
    rows, _ = grid(vectors)
    is_largest = weights >= (1 - _TIED * epsilon(vectors)) * jnp.max(weights, axis=0, initial=0)
    return rows == jnp.min(jnp.where(is_largest, rows, len(rows)), axis=0, initial=len(rows))


def with_fixed_phase(vectors: Array, leading: Array) -> Array:
    """Turns each column so that its `leading` entry is real and positive."""
    turned = vectors * phase(jnp.sum(where(leading, vectors, 0), axis=0)).conj()
    return where(leading, cast(turned.real, turned.dtype), turned)


def normalised(vectors: Array, leading: Array | None = None) -> Array:
    """Unit columns with a fixed phase, by default that of their largest entry."""
    vectors = unit_columns(vectors)
    return with_fixed_phase(vectors, leading_entries(vectors) if leading is None else leading)
