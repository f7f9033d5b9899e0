"""The gaps between eigenvalues or singular values, which derivatives of vectors divide by."""

import jax.numpy as jnp
from jax import Array, lax

from .scalars import divide, epsilon, reciprocal, scaled, size, squared, tiny

# Values within this many roundings of each other count as one repeated value.
_ROUNDINGS = 8


def inverse_gaps(values: Array) -> Array:
    """1 / (values[i] - values[j]), and zero where they coincide."""
    gaps, sizes = values[:, None] - values, size(lax.stop_gradient(values))
    noise = _ROUNDINGS * epsilon(values) * jnp.maximum(sizes[:, None], sizes)
    return reciprocal(gaps, size(gaps) > jnp.maximum(noise, tiny(values)))


def broadened_gaps(values: Array, width: float) -> Array:
    """The Lorentzian conj(g) / (|g|² + width²) in place of 1 / g, for each gap g.

    Liao, Liu, Wang & Xiang, Differentiable programming tensor networks, 2019.
    """
    gaps = values[:, None] - values
    shrink = 1 / lax.stop_gradient(jnp.maximum(size(gaps), jnp.maximum(width, tiny(values))))
    gaps = scaled(gaps, shrink)
    denominator = jnp.maximum(squared(gaps) + (width * shrink) ** 2, 0.25)
    return scaled(divide(gaps.conj(), denominator), shrink)
