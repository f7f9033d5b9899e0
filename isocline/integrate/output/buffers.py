"""Pytrees of arrays with a leading axis of slots, which a loop fills.

Most have a spare last slot. A write that must not happen goes there, which is cheaper than a branch
and, under `vmap`, than a select over the whole buffer.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import row, select, set_row


def unused(like: PyTree, slots: int) -> PyTree:
    """Slots for values like `like`, holding inf or what a cast of it gives."""

    def fill(leaf: Array) -> Array:
        is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
        padding = jnp.iinfo(leaf.dtype).min if is_integer else jnp.inf
        return jnp.full((slots, *leaf.shape), padding, leaf.dtype)

    return jax.tree.map(fill, like)


def read(buffers: PyTree, slot: Array) -> PyTree:
    return jax.tree.map(lambda buffer: row(buffer, slot), buffers)


def write(buffers: PyTree, slot: Array, values: PyTree, due: Array) -> PyTree:
    """Puts `values` in a slot if they are `due`, and in the spare one if not."""

    def write_one(buffer: Array, value: Array) -> Array:
        return set_row(buffer, jnp.where(due, slot, len(buffer) - 1), value)

    return jax.tree.map(write_one, buffers, values)


def overwrite(buffers: PyTree, slot: Array, values: PyTree, due: Array) -> PyTree:
    """`write`, for buffers with no spare slot."""
    values = select(due, values, read(buffers, slot))
    return jax.tree.map(lambda buffer, value: set_row(buffer, slot, value), buffers, values)
