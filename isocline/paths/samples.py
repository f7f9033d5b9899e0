"""Checks the user's times and data, and turns them into floating arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype
from jaxtyping import PyTree

from .._plumbing import as_any_array, as_time_array, is_tracer
from ..linalg.core import scalars


def read_times(ts: Any, *, may_repeat: bool) -> Array:
    """`ts` as floats. Bad times raise an error, or if they are traced all become NaN."""
    given = as_time_array(ts, "ts")
    if len(given) < 2:
        raise ValueError(f"`ts` has length {len(given)}. Pass at least two times.")
    is_floating = jnp.issubdtype(given.dtype, jnp.floating)
    dtype = canonicalize_dtype(given.dtype if is_floating else float)
    dtype = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    if not is_tracer(given):
        _check_times(np.asarray(given), dtype, may_repeat)
        return jnp.asarray(given, dtype)
    times = jnp.asarray(given, dtype)
    in_order = (times[1:] > times[:-1]) | (may_repeat & (given[1:] == given[:-1]))
    is_valid = jnp.all(in_order) & jnp.all(jnp.isfinite(times))
    # A factor spoils the derivatives too, where a selection would make them zero.
    return times * jnp.where(is_valid, 1, jnp.nan).astype(dtype)


def _check_times(given: np.ndarray, dtype: np.dtype, may_repeat: bool) -> None:
    with np.errstate(over="ignore"):
        times = given.astype(dtype)
    for i in np.flatnonzero(~np.isfinite(times)):
        raise ValueError(
            f"`ts` must be finite, but `ts[{i}]` is {times[i]}. Drop that row, as you must the "
            "padding of a solution. A missing value is marked by NaN in the data, not in `ts`."
        )
    for i in np.flatnonzero(given[1:] < given[:-1]):
        raise ValueError(
            f"`ts` must increase, but goes from {given[i]} to {given[i + 1]} at index {i + 1}. "
            "Sort the times, and the data with them."
        )
    for i in np.flatnonzero(times[1:] == times[:-1]):
        if given[i] != given[i + 1]:
            raise ValueError(
                f"`ts` holds {given[i]} and {given[i + 1]}, which {dtype} cannot tell apart. "
                "Measure time from the first sample, or enable `jax_enable_x64`."
            )
        if not may_repeat:
            raise ValueError(
                f"`ts` holds {given[i]} twice, and a spline has no slope there. Merge those "
                "samples, or use `LinearInterpolation`, which takes them for a jump."
            )


def read_data(data: PyTree, name: str, rows: int, ts: Array) -> PyTree:
    """A pytree of inexact arrays with `rows` rows each. Integers take the type of the times."""

    def read(path: tuple, leaf: Any) -> Array:
        label = name + jax.tree_util.keystr(path)
        array = _as_numbers(leaf, label)
        if array.shape[:1] != (rows,):
            raise ValueError(
                f"`{label}` has shape {array.shape}, but {len(ts)} times in `ts` call for a first "
                f"axis of length {rows}. Put time on the first axis of each array. A list of "
                "arrays counts as a pytree: if they are rows, stack them."
            )
        is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        return cast(array, canonicalize_dtype(array.dtype) if is_inexact else ts.dtype)

    arrays = jax.tree.map_with_path(read, data, is_leaf=_spells_an_array)
    if not jax.tree.leaves(arrays):
        raise ValueError(f"`{name}` holds no data. Pass an array, or a pytree of arrays.")
    return arrays


def read_row(value: PyTree, name: str, ys: PyTree) -> PyTree:
    """An option that gives one row for each array of `ys`. One number serves them all."""
    if value is None:
        return jax.tree.map(lambda _: None, ys)
    if _is_scalar(value):
        value = jax.tree.map(lambda _: value, ys)
    structure = jax.tree.structure(ys)
    try:
        entries = structure.flatten_up_to(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"`{name}` must be one number or have the structure of `ys`, {structure}, but has "
            f"{jax.tree.structure(value)}."
        ) from None

    def read(entry: Any, y: Array) -> Array:
        array = _as_numbers(entry, name)
        if jnp.iscomplexobj(array) and not jnp.iscomplexobj(y):
            raise ValueError(f"`{name}` is complex but `ys` is real. Make `ys` complex too.")
        try:
            return jnp.broadcast_to(cast(array, y.dtype), y.shape[1:])
        except ValueError:
            raise ValueError(
                f"`{name}` has shape {array.shape}. Pass one that broadcasts to a row of `ys`, "
                f"{y.shape[1:]}."
            ) from None

    return structure.unflatten(map(read, entries, jax.tree.leaves(ys)))


def spoil_unless_valid(ts: Array, tree: PyTree) -> PyTree:
    """Makes `tree` NaN if `read_times` made the times so."""
    factor = jnp.where(jnp.isnan(ts[0]), jnp.nan, 1)
    return jax.tree.map(lambda leaf: leaf * cast(factor, leaf.dtype), tree)


def cast(array: np.ndarray | Array, dtype: np.dtype) -> Array:
    """A conversion, which for values on the host comes before JAX can round them."""
    return (
        jnp.asarray(array, dtype) if isinstance(array, np.ndarray) else scalars.cast(array, dtype)
    )


def _is_scalar(node: Any) -> bool:
    return isinstance(node, int | float | complex) or getattr(node, "shape", None) == ()


def _spells_an_array(node: Any) -> bool:
    """Whether this is a tuple of numbers, or a list of numbers or of such rows.

    As a pytree it would have scalar leaves, which cannot be data.
    """
    if type(node) not in (list, tuple) or not node:
        return False
    return all(map(_is_scalar, node)) or (type(node) is list and all(map(_spells_an_array, node)))


def _as_numbers(leaf: Any, name: str) -> np.ndarray | Array:
    array = as_any_array(leaf, name)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"`{name}` must hold numbers, not {array.dtype}. Mark gaps with NaN.")
    if isinstance(leaf, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(leaf), np.nan, array)
    return array
