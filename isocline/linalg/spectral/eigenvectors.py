"""Eigenvectors of a triangular matrix, and the normalisation of all eigenvectors."""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import repeat, row
from ..core.matrices import diagonal, grid, identity, product, unit_columns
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
# Gaps are often whole roundings, which no multiple of this cancels.
_IRRATIONAL = (5**0.5 - 1) / 2


def separated_gaps(t: Array) -> Array:
    """t[i, i] - t[j, j], as if equal eigenvalues were a rounding apart. The diagonal is not zero.

    The gaps stay those of one nearby matrix, so sums over a repeated eigenvalue remain right.
    """
    values = diagonal(t)
    rows, columns = grid(t)
    gaps = values[:, None] - values
    rounding = jnp.maximum(epsilon(t) * size(values), jnp.sqrt(tiny(t)))
    equal_before = jnp.sum((size(gaps) < rounding) & (rows < columns), 0, rounding.dtype)
    nudges = _IRRATIONAL * rounding * equal_before
    gaps += cast(nudges[:, None] - nudges, t.dtype)
    return where(size(gaps) < rounding * epsilon(t), cast(rounding, t.dtype), gaps)


def triangular_eigenvectors(t: Array) -> Array:
    """The upper triangular X with t X = X diag(t), by back substitution in all columns at once.

    A column shrinks whenever an entry would exceed 1, so none overflows.
    """
    n, gaps = len(t), separated_gaps(t)
    rows, columns = grid(t)

    def step(count: Array, x: Array) -> Array:
        i = n - 1 - count
        excess, gap = where(columns[0] > i, product(row(t, i), x), 0), row(gaps, i)
        shrink = power_of_two(jnp.minimum(1, size(gap) / size(excess)))
        return where(
            (rows == i) & (columns > i), -divide(scaled(excess, shrink), gap), scaled(x, shrink)
        )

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
