"""The stages of a step, written out one by one or rolled into a loop.

A stepper describes one stage, and is the same in both cases. Written out, a step runs about twice
as fast on a small system, but every stage holds its own copy of the field for XLA to compile.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import repeat, row, set_row
from ..system.system import System

# Stages are rolled if their copies of the field would hold more primitive operations than this.
_MOST_OPERATIONS_WRITTEN_OUT = 600

Carry = TypeVar("Carry")
Index = int | Array


class Stages(NamedTuple):
    """The vectors found so far: a list, or while rolled an array whose later rows are zero."""

    vectors: Any

    def combine(self, weights: np.ndarray, i: Index | None = None) -> Array:
        """Σ_j weights[j] vectors[j], or the same for row `i` of a matrix of weights."""
        if isinstance(self.vectors, list):
            chosen = weights if i is None else weights[i]
            # `lax` traces several times faster than the operators, and there are many of these.
            terms = [lax.mul(w.astype(x.dtype), x) for w, x in zip(chosen, self.vectors) if w != 0]
            return functools.reduce(lax.add, terms) if terms else jnp.zeros_like(self.vectors[0])
        assert i is not None
        return combined(entry(weights[:, : len(self.vectors)], i, self.vectors.dtype), self.vectors)

    def combine_each(self, weights: np.ndarray) -> Array:
        """`combine` for every row of a matrix of weights."""
        rows = [self.combine(row_of_weights) for row_of_weights in weights]
        return jnp.stack(rows) if rows else jnp.stack(self.vectors)[:0]

    def followed_by(self, i: Index, vector: Array) -> "Stages":
        if isinstance(self.vectors, list):
            return Stages([*self.vectors, vector])
        return Stages(set_row(self.vectors, i, vector))


def combined(weights: np.ndarray | Array, vectors: Array) -> Array:
    """Σ_j weights[..., j] vectors[j]."""
    weights = jnp.asarray(weights, vectors.dtype)[..., None]
    return jnp.sum(weights * jnp.expand_dims(vectors, range(weights.ndim - 2)), axis=-2)


def entry(table: np.ndarray, i: Index, dtype: np.dtype) -> Any:
    """`table[i]` for the index of a stage."""
    if isinstance(i, int) and np.ndim(table) == 1:
        return int(table[i]) if np.issubdtype(dtype, np.integer) else float(table[i])
    return row(jnp.asarray(table, dtype), i)


def slopes_at(system: System, ts: list[Array], ys: list[Array]) -> list[Array]:
    """The field at several points."""
    if len(ts) * system.field.operations <= _MOST_OPERATIONS_WRITTEN_OUT / 2:
        return list(map(system.field, ts, ys))
    return list(lax.map(lambda point: system.field(*point), (jnp.stack(ts), jnp.stack(ys))))


def extend(
    stages: Stages,
    count: int,
    stage: Callable[[Index, Stages, Carry], tuple[Stages, Carry]],
    carry: Carry,
    system: System,
) -> tuple[Stages, Carry]:
    """Runs `stage(i, stages, carry)` for each `i` that is missing from the first `count`."""
    known = len(stages.vectors)
    missing = count - known
    if missing < 2 or missing * system.field.operations <= _MOST_OPERATIONS_WRITTEN_OUT:
        for i in range(known, count):
            stages, carry = stage(i, stages, carry)
        return stages, carry
    padded = Stages(jnp.pad(jnp.stack(stages.vectors), ((0, missing), (0, 0))))
    stages, carry = repeat(known, count, lambda i, both: stage(i, *both), (padded, carry), stages)
    return Stages(list(stages.vectors)), carry
