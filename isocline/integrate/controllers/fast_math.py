"""Arithmetic that is just accurate enough to choose a step.

Each step waits for the one before to size it. On a small system an exact logarithm and
exponential take as long as all the stages of Tsit5.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_MANTISSA_STEPS = 2.0**23
# The exponent's bias, less half the largest gap between log2(1 + m) and m for 0 <= m <= 1.
_EXPONENT_OF_ONE = 127 - 0.043


def fast_log(x: Array) -> Array:
    """ln |x| within 0.03, bounded by about ±88 for what float32 cannot hold. NaN counts as huge.

    A float's bits, read as an integer, are its logarithm interpolated between powers of two
    (Mitchell (1962), IRE Trans. Electronic Computers EC-11, 512-517).
    """
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    return bits.astype(x.dtype) * (math.log(2) / _MANTISSA_STEPS) - _EXPONENT_OF_ONE * math.log(2)


def fast_exp(x: Array) -> Array:
    """exp(x) within 0.3% from 1/2 to 2, and 4% from 1/5 to 10. It is at least 1/256."""
    x = at_least(x, -8)
    return ((1 + x / 8) + x * x / 128) ** 8


def at_most(x: Array, bound: ArrayLike) -> Array:
    """`bound` if `x` is NaN. This is one instruction, where `jnp.minimum` is three."""
    return jnp.where(x < bound, x, bound)


def at_least(x: Array, bound: ArrayLike) -> Array:
    """`bound` if `x` is NaN."""
    return jnp.where(x > bound, x, bound)
