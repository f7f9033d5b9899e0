"""Indexing by a traced integer that is known not to be negative, which saves a check each time."""

from jax import Array, lax
from jax.typing import ArrayLike


def row(array: Array, index: ArrayLike) -> Array:
    """`array[index]`. An index past the end reads the last row."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def set_row(array: Array, index: ArrayLike, value: Array) -> Array:
    """`array.at[index].set(value)`."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
