"""The steps that the iterative methods on an operator share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._plumbing import repeat
from ..core.matrices import product


def gram_schmidt(basis: Array, vector: Array) -> tuple[Array, Array]:
    """`vector` less its parts along the orthonormal rows of `basis`, and the sizes of those parts.

    Done twice, it is as accurate as the modified process, and is only products.
    """
    along = product(basis, vector)
    return vector - product(along, basis), along


def power_iteration(
    apply: Callable[[Array], Array],
    growth_of: Callable[[Array, Array], Array],
    vector: Array,
    turns: int,
) -> tuple[Array, Array]:
    """The vector after `turns`, a power of two, and the geometric mean of its growth in them.

    A mean, because a complex pair makes the growth oscillate. `growth_of(image, vector)` is the
    ratio of two norms.
    """

    def turn(_: Any, last: tuple[Array, Array]) -> tuple[Array, Array]:
        image = apply(last[0])
        growth = root = growth_of(image, last[0])
        for _ in range(turns.bit_length() - 1):
            root = jnp.sqrt(root)
        return image / jnp.where(growth > 0, growth, 1), last[1] * root

    start = vector, jnp.ones((), vector.dtype)
    return turn(1, turn(0, start)) if turns == 2 else repeat(0, turns, turn, start, vector)
