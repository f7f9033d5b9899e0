"""Random bits from a key and a counter, with no key arrays, which the compiled route lacks."""

import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p


def random_words(key: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Two words for each pair of words of the counter. All are `uint32`, and the key is a pair."""
    # On a CPU, JAX fails on operands that belong to different `vmap`s. This puts each in all.
    zero = (key[0] ^ first ^ second) & np.uint32(0)
    return tuple(threefry2x32_p.bind(*(x ^ zero for x in (key[0], key[1], first, second))))
