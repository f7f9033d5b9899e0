"""Elimination and substitution for tiny matrices, entry by entry.

With no loop and no reduction, XLA fuses a whole solve into one kernel that runs along the batch.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..core.scalars import cast, divide, epsilon, larger_part, size, where

LARGEST = 4


def fits(a: Array) -> bool:
    return a.size > 0 and max(a.shape) <= LARGEST


def entries(a: Array) -> list[list[Array]]:
    return [[a[i, j] for j in range(a.shape[1])] for i in range(len(a))]


def eliminate(a: Array) -> tuple[Array, Array, Array, Array]:
    """The fields of an `LU`."""
    m, n = a.shape
    rows, swaps = [[*row, jnp.int32(i)] for i, row in enumerate(entries(a))], []
    for k in range(min(m, n)):
        p, best = jnp.int32(k), rows[k]
        for i in range(k + 1, m):
            is_larger = size(rows[i][k]) > size(best[k])
            p, best = lax.select(is_larger, jnp.int32(i), p), _choose(is_larger, rows[i], best)
        pivot = where(best[k] == 0, 1, best[k])
        for i in range(k + 1, m):
            row = rows[i] = _choose(p == i, rows[k], rows[i])
            row[k] = divide(row[k], pivot)
            row[k + 1 : n] = [row[j] - row[k] * best[j] for j in range(k + 1, n)]
        rows[k] = best
        swaps.append(p)
    triangles = jnp.stack([jnp.stack(row[:n]) for row in rows])
    pivots = jnp.stack([rows[k][k] for k in range(len(swaps))])
    return triangles, jnp.stack(swaps), jnp.stack([row[n] for row in rows]), pivots


def cholesky(a: Array) -> Array:
    rows, zero = entries(a), jnp.zeros((), a.dtype)
    for i, row in enumerate(rows):
        for j in range(i + 1):
            for k in range(j):
                row[j] -= row[k] * rows[j][k].conj()
            row[j] = (
                divide(row[j], rows[j][j].real) if j < i else cast(jnp.sqrt(row[j].real), a.dtype)
            )
    return jnp.stack(
        [
            jnp.stack([x if j <= i else zero for j, x in enumerate(row)])
            for i, row in enumerate(rows)
        ]
    )


def substitute(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    coefficients, x = entries(a), {}
    for i in range(len(a))[:: 1 if lower else -1]:
        remainder = b[i]
        for j in x:
            remainder -= coefficients[i][j] * x[j]
        x[i] = remainder if unit else divide(remainder, coefficients[i][i])
    return jnp.stack([x[i] for i in range(len(a))])


def permuted(b: Array, order: Array) -> Array:
    rows = jnp.unstack(b)
    return jnp.stack([lax.select_n(source, *rows) for source in jnp.unstack(order)])


def is_singular(triangles: Array) -> Array:
    """See `LU.is_singular`."""
    sizes = [list(map(larger_part, row)) for row in entries(triangles)]
    eps, found = epsilon(triangles), jnp.array(False)
    for k, row in enumerate(sizes):
        noise = sum(eps * row[j] * sizes[j][k] for j in range(k))
        found |= (row[k] == 0) | (row[k] < noise)
    return found


def _choose(flag: Array, if_true: list[Array], if_false: list[Array]) -> list[Array]:
    return [lax.select(flag, x, y) for x, y in zip(if_true, if_false)]
