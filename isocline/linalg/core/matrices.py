"""Small operations on one matrix, at full precision and without scatters."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import matmul
from .scalars import by_parts, cast, larger_part, over, power_of_two, scaled, squared, where

# Up to this many entries, a reduction would split the one fused kernel of a tiny solve.
_MOST_WRITTEN_OUT = 16


def product(*factors: Array) -> Array:
    """The matrix product, which a TPU would round to bfloat16 unless asked."""
    return functools.reduce(matmul, factors)


def adjoint(a: Array) -> Array:
    return a.conj().T


def hermitian_part(a: Array) -> Array:
    half = scaled(a, 0.5)
    return half + adjoint(half)


def from_lower(a: Array) -> Array:
    """The Hermitian matrix whose lower triangle is that of `a`."""
    rows, columns = grid(a)
    return where(rows > columns, a, where(rows < columns, adjoint(a), cast(a.real, a.dtype)))


def indices(n: int) -> Array:
    return lax.iota(jnp.int32, n)


def grid(a: Array) -> tuple[Array, Array]:
    """The row and the column of each entry."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, a.shape, axis) for axis in (0, 1))
    return rows, columns


def on_diagonal(a: Array, offset: int = 0) -> Array:
    rows, columns = grid(a)
    return rows + offset == columns


def identity(rows: int, columns: int, like: Array) -> Array:
    return cast(jnp.eye(rows, columns, dtype=bool), like.dtype)


def probe(like: Array) -> Array:
    """A fixed matrix of entries near ±1, with no pattern that a singular direction could avoid."""
    rows, columns = (x.astype(like.real.dtype) for x in grid(like))
    wave = jnp.sin((rows + 1.3) * (rows + 2.7 * columns + 0.7) + columns * columns)
    return cast(wave / 2 + jnp.where(wave < 0, -0.5, 0.5), like.dtype)


def diagonal(a: Array, offset: int = 0) -> Array:
    """Entry i is `a[i, i + offset]`, or zero if there is none."""
    if 0 < a.size <= _MOST_WRITTEN_OUT and offset == 0:
        return jnp.stack([a[i, i] for i in range(min(a.shape))])
    moved = shifted(a.T, offset).T if offset else a
    return by_parts(lambda part: part.ravel()[:: a.shape[1] + 1][: min(a.shape)], moved)


def has_zero_on_diagonal(a: Array) -> Array:
    return jnp.any(diagonal(a) == 0)


def shifted(x: Array, by: int) -> Array:
    """Entry i is `x[i + by]`, or zero if there is none."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(-by, by, 0)] + [(0, 0, 0)] * (x.ndim - 1))


def column(a: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(a, index, 1, keepdims=False, allow_negative_indices=False)


def entry(x: Array, index: Array) -> Array:
    """`x[index]` by a mask, so that `index` may differ along the last axes, or under `vmap`."""
    places = lax.broadcasted_iota(jnp.int32, x.shape, 0)
    return jnp.sum(where(places == index, x, 0), axis=0, dtype=x.dtype)


def permuted(a: Array, order: Array, axis: int = 0) -> Array:
    if a.size == 0:
        return a
    return by_parts(lambda part: jnp.take(part, order, axis, mode="clip", unique_indices=True), a)


def inverse_order(order: Array) -> Array:
    return jnp.zeros_like(order).at[order].set(indices(len(order)), unique_indices=True)


def largest(a: Array, axis: int | None = None) -> Array:
    """The largest real or imaginary part. It serves to scale, so it has no derivative."""
    if 0 < a.size <= _MOST_WRITTEN_OUT and axis is None:
        return functools.reduce(jnp.maximum, map(larger_part, _entries(lax.stop_gradient(a))))
    return jnp.max(larger_part(lax.stop_gradient(a)), axis, initial=0)


def unit_of(a: Array, axis: int | None = None) -> Array:
    """A power of two near the largest entry. Dividing by it is exact, and makes squares safe."""
    peak = largest(a, axis)
    return power_of_two(jnp.where(peak == 0, 1, peak))


def rescaled(a: Array) -> tuple[Array, Array]:
    """`a` over its unit, and that unit."""
    unit = unit_of(a)
    return scaled(a, 1 / unit), unit


def column_norms(a: Array) -> Array:
    unit = unit_of(a, axis=0)
    return jnp.sqrt(jnp.sum(squared(scaled(a, 1 / unit)), axis=0)) * unit


def unit_columns(a: Array) -> Array:
    a = scaled(a, 1 / unit_of(a, axis=0))
    return over(a, jnp.sqrt(jnp.sum(squared(a), axis=0)))


def is_finite(a: Array) -> Array:
    if 0 < a.size <= _MOST_WRITTEN_OUT:
        return functools.reduce(jnp.logical_and, map(jnp.isfinite, _entries(a)))
    return jnp.all(jnp.isfinite(a))


def _entries(a: Array) -> list[Array]:
    return [a[index] for index in np.ndindex(a.shape)]
