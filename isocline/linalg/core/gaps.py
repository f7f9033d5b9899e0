"""The gaps between eigenvalues or singular values, which derivatives of vectors divide by."""

import jax.numpy as jnp
from jax import Array, lax

from .matrices import product
from .scalars import divide, epsilon, reciprocal, scaled, size, squared, tiny

_ROUNDINGS = 4


def uncertainties(left: Array, a: Array, right: Array, values: Array) -> Array:
    """How much of each of `values` = diag(leftᴴ a right) may be rounding error.

    That is about ε ‖a‖ for most matrices, but far less for the small values of a graded one.
    """
    left, a, right, values = lax.stop_gradient((left, a, right, values))
    terms = jnp.sum(size(left) * product(size(a) * epsilon(a), size(right)), axis=0)
    missed = size(jnp.sum(left.conj() * product(a, right), axis=0).real - values)
    return jnp.maximum(_ROUNDINGS * (terms + missed), tiny(a))


def inverse_gaps(values: Array, noise: Array) -> Array:
    """1 / (values[i] - values[j]), and zero where they coincide to within their `noise`."""
    gaps = values[:, None] - values
    return reciprocal(gaps, size(gaps) > noise[:, None] + noise)


def inverse_sums(values: Array, noise: Array) -> Array:
    """1 / (values[i] + values[j]), and zero where both are zero to within their `noise`."""
    sums = values[:, None] + values
    return reciprocal(sums, sums > noise[:, None] + noise)


def broadened_gaps(values: Array, width: float) -> Array:
    """The Lorentzian conj(g) / (|g|² + width²) in place of 1 / g, for each gap g.

    Liao, Liu, Wang & Xiang, Differentiable programming tensor networks, 2019.
    """
    gaps = values[:, None] - values
    shrink = 1 / lax.stop_gradient(jnp.maximum(size(gaps), jnp.maximum(width, tiny(values))))
    gaps = scaled(gaps, shrink)
    denominator = jnp.maximum(squared(gaps) + (width * shrink) ** 2, 0.25)
    return scaled(divide(gaps.conj(), denominator), shrink)
