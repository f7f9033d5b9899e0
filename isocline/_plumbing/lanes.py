"""Kernels that see their whole batch, as a last axis of lanes.

Under `vmap`, a slice at an offset of each member's own becomes a gather, and its update a scatter.
A kernel that sees the lanes can move them in step, and its innermost loops run along the batch.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


def in_lanes(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one member, which `vmap` runs as lanes of `kernel`. It has no derivative."""
    lanes = custom_vmap(kernel)

    @lanes.def_vmap
    def widen(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        width = arrays[0].shape[-1]

        def merge(x: Array, is_batched: bool) -> Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], size * width)

        def split(x: Array) -> Array:
            return jnp.moveaxis(x.reshape(*x.shape[:-1], size, width), -2, 0)

        results = jax.tree.map(split, lanes(*map(merge, arrays, batched)))
        return results, jax.tree.map(lambda _: True, results)

    def member(*arrays: Array) -> Any:
        return jax.tree.map(lambda x: x[..., 0], lanes(*(x[..., None] for x in arrays)))

    return member
