"""A delay equation, as `solve_dde` hands it to the loop."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .base import ODETerm


class DelayedField(eqx.Module):
    """`y' = f(t, y, past, args)`. Called as a vector field, it has all delays set to zero."""

    f: Callable[[Any, PyTree, Any, Any], PyTree]
    history: Callable[[Any, Any], PyTree]
    delays: list  # vectors of numbers, and functions of `(t, y, args)`
    starts_apart: bool = eqx.field(static=True)  # whether `y0` was given
    capacity: int | None = eqx.field(static=True)

    @property
    def count(self) -> int:
        return sum(1 if callable(own) else len(own) for own in self.delays)

    def __call__(self, t: Any, y: PyTree, args: Any) -> PyTree:
        stacked = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.count, *leaf.shape)), y)
        return self.with_past(t, y, stacked, args)

    def with_past(self, t: Any, y: PyTree, stacked: PyTree, args: Any) -> PyTree:
        """Each leaf of `stacked` has a row for each delay."""
        if not eqx.is_array(stacked):
            stacked = tuple(jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(self.count))
        return self.f(t, y, stacked, args)


class TermOnPast(ODETerm):
    """Its field closes over arrays that change from step to step, so nothing may be hoisted."""

    def __init__(self, vector_field: Callable[[Any, Any, Any], PyTree], jac_sparsity: Any):
        super().__init__(vector_field, jac_sparsity=jac_sparsity)
