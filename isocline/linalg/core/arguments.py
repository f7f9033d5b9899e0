"""Checks on the form of the arguments, which raise while tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a dense array of numbers, but JAX cannot make one of this "
            f"{type(value).__name__}."
        ) from error


def as_matrix(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if array.ndim < 2:
        raise ValueError(
            f"`{name}` must be a matrix or a batch of matrices, with shape (..., m, n), but has "
            f"shape {array.shape}."
        )
    return array


def as_square(name: str, value: Any) -> Array:
    array = as_matrix(name, value)
    if array.shape[-2] != array.shape[-1]:
        raise ValueError(
            f"`{name}` must be square, with shape (..., n, n), but has shape {array.shape}. Batch "
            "axes come first; for a rectangular system, use `lstsq`."
        )
    return array


def as_right_side(value: Any, matrix: Array | jax.ShapeDtypeStruct) -> Array:
    """`b` as in NumPy 2: one vector if it has one axis, and otherwise a batch of matrices."""
    b, rows = as_array("b", value), matrix.shape[-2]
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != rows:
        raise ValueError(
            f"`b` must have shape ({rows},) or (..., {rows}, k) to match a matrix of shape "
            f"{matrix.shape}, but has shape {b.shape}. For a batch of vectors, pass `b[..., None]`."
        )
    return b


def as_pair(name: str, value: Any, source: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"`{name}` must be the pair that `{source}` returns.")
    return value[0], value[1]


def as_number(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(
            f"`{name}` must be a Python number, known while tracing, not {type(value).__name__}."
        )
    if not np.isfinite(value):
        raise ValueError(f"`{name}` must be finite, not {value}.")
    return float(value)


def as_broadening(value: Any) -> float:
    if as_number("broadening", value) < 0:
        raise ValueError(f"`broadening` is a width, and must not be negative, but is {value}.")
    return float(value)
