"""Reading and writing one row of an array, at an index that may differ between batch members.

Under `vmap` those are a gather and a scatter. A TPU runs a scatter as a loop over the members, and
lays out the operands of both with their short axis last, padded to 128. So there they are masks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .batching import batch_size, to_front
from .primitives import instantiate_zeros, is_tracer, is_undefined_primal, mapped_aval, primitive
from .sharding import vary_like

# A mask passes over a member's whole array. Beyond this size one turn of that loop is quicker.
_MOST_MASKED = 2**15


def row(array: Array, index: ArrayLike, axis: int = 0) -> Array:
    """`array[index]` for an index that is not negative. One past the end reads the last row."""
    if not _may_be_masked(array, index):
        return _sliced(array, index, axis=axis)
    return _row_p.bind(*vary_like((array, index), (array, index)), axis=axis)


def set_row(array: Array, index: ArrayLike, value: Array, axis: int = 0) -> Array:
    """`array.at[index].set(value)`."""
    if not _may_be_masked(array, index) or value.ndim == array.ndim:
        return _updated(array, index, value, axis=axis)
    operands = array, index, jnp.asarray(value, array.dtype)
    return _set_row_p.bind(*vary_like(operands, operands), axis=axis)


def _may_be_masked(array: Array, index: Any) -> bool:
    dtype = array.dtype
    # A TPU has few operations on complex128.
    is_served = isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype == np.complex64)
    return is_tracer(index) and is_served


def _sliced(array: Array, index: ArrayLike, *, axis: int) -> Array:
    return lax.dynamic_index_in_dim(
        array, index, axis, keepdims=False, allow_negative_indices=False
    )


def _updated(array: Array, index: ArrayLike, value: Array, *, axis: int) -> Array:
    value = value if value.ndim == array.ndim else jnp.expand_dims(value, axis)
    return lax.dynamic_update_index_in_dim(array, value, index, axis, allow_negative_indices=False)


def _mask(array: Array, index: Array, axis: int) -> Array:
    places = lax.broadcasted_iota(index.dtype, array.shape, axis)
    return places == jnp.clip(index, 0, array.shape[axis] - 1)


def _picked(array: Array, index: Array, *, axis: int) -> Array:
    own = lax.select(_mask(array, index, axis), array, jnp.zeros_like(array))
    return jnp.any(own, axis) if array.dtype == bool else jnp.sum(own, axis, array.dtype)


def _overlaid(array: Array, index: Array, value: Array, *, axis: int) -> Array:
    return jnp.where(_mask(array, index, axis), jnp.expand_dims(value, axis), array)


def _batch(
    function: Callable,
    plain: Callable,
    masked: Callable,
    operands: Sequence,
    axes: Sequence,
    *,
    axis: int,
) -> tuple[Array, int]:
    size = batch_size(operands, axes)
    if axes[1] is None:
        array, _, *value = to_front(operands, axes, size)
        return function(array, operands[1], *value, axis=axis + 1), 0
    plain, masked = (
        jax.vmap(functools.partial(f, axis=axis), tuple(axes)) for f in (plain, masked)
    )
    member = [length for i, length in enumerate(operands[0].shape) if i != axes[0]]
    if math.prod(member[axis:]) > _MOST_MASKED:
        return plain(*operands), 0
    return lax.platform_dependent(*operands, tpu=masked, default=plain), 0


def _row_jvp(primals: Sequence, tangents: Sequence, *, axis: int) -> tuple[Array, Array]:
    array, index = primals
    return row(array, index, axis), row(instantiate_zeros(tangents[0]), index, axis)


def _row_transpose(cotangent: Any, array: Any, index: Array, *, axis: int) -> list:
    zeros = jnp.zeros(array.aval.shape, array.aval.dtype)
    return [set_row(zeros, index, instantiate_zeros(cotangent), axis), None]


def _set_row_jvp(primals: Sequence, tangents: Sequence, *, axis: int) -> tuple[Array, Array]:
    (array, index, value), (d_array, d_value) = primals, map(instantiate_zeros, tangents[::2])
    return set_row(array, index, value, axis), set_row(d_array, index, d_value, axis)


def _set_row_transpose(cotangent: Any, array: Any, index: Array, value: Any, *, axis: int) -> list:
    cotangent = instantiate_zeros(cotangent)
    own = row(cotangent, index, axis)
    others = set_row(cotangent, index, jnp.zeros_like(own), axis)
    return [
        others if is_undefined_primal(array) else None,
        None,
        own if is_undefined_primal(value) else None,
    ]


_row_p = primitive(
    "row",
    _sliced,
    lambda array, _, axis: mapped_aval(array.shape[axis], axis, array),
    batch=functools.partial(_batch, row, _sliced, _picked),
    jvp=_row_jvp,
    transpose=_row_transpose,
)
_set_row_p = primitive(
    "set_row",
    _updated,
    lambda array, *_, axis: array,
    batch=functools.partial(_batch, set_row, _updated, _overlaid),
    jvp=_set_row_jvp,
    transpose=_set_row_transpose,
)
