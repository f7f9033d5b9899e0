"""Normal numbers as a pure function of a key and a counter.

Box & Muller (1958), Ann. Math. Stat. 29, 610-611, on 64 bits for each pair. Both precisions use the
same bits, and so give the same numbers but for rounding. None lies beyond 6.76 deviations.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing.random_bits import random_words

# So that no counter is one with which JAX splits the same key.
_FIRST_PAIR = 2**31
_TAYLOR_TERMS = {4: 7, 8: 11}  # by the size of a float; they reach its precision up to π/2


def key_words(key: Any) -> Array:
    """The two words that stand for a key of JAX's, of either style."""
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if is_typed else key
    if not (is_typed or dtype == np.uint32) or np.shape(words) not in ((2,), (4,)):
        raise TypeError(
            f"`key` must be one key, such as `jax.random.key(0)`, not {key!r}. For many paths, "
            "build each inside a function that `jax.vmap` or `ensemble` maps over the keys."
        )
    return words if len(words) == 2 else jnp.stack(random_words(words[:2], words[2], words[3]))


def normals(
    key: Array, counter: Array, shape: tuple[int, int], dtype: np.dtype, variance: Any = 1
) -> Array:
    count = math.prod(shape)
    pairs = np.uint32(_FIRST_PAIR) + lax.iota(np.uint32, (count + 1) // 2)
    first, second = random_words(key, counter.astype(np.uint32), pairs)
    radius = jnp.sqrt(-2 * variance * jnp.log((first.astype(dtype) + 0.5) * 2.0**-32))
    # The angle covers half a turn, and the bit that it leaves out picks the half.
    bits = lax.bitcast_convert_type(second, np.int32)
    angle = (bits | 1).astype(dtype) * (math.pi * 2.0**-32)
    sine, cosine = angle * _taylor(angle, 1), _taylor(angle, 0)
    both = radius * sine, radius * jnp.where(bits & 1 == 0, cosine, -cosine)
    return jnp.concatenate(both)[:count].reshape(shape)


def _taylor(angle: Array, first_power: int) -> Array:
    """The series of the cosine, or of the sine over its angle. It needs no reduction of range."""
    total, square = jnp.zeros_like(angle), angle * angle
    for k in reversed(range(_TAYLOR_TERMS[angle.dtype.itemsize])):
        total = total * square + (-1) ** k / math.factorial(2 * k + first_power)
    return total
