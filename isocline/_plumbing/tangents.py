"""Reading, inside `jax.jvp`, the tangents that it carries."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .batching import batch_size, to_front
from .primitives import primitive


@jax.custom_jvp
def _tangent_of(x: Array) -> Array:
    return jnp.zeros_like(x)


_tangent_of.defjvp(lambda _, tangents: (tangents[0], jnp.zeros_like(tangents[0])))


def tangent_of(x: Array) -> Array:
    """Its tangent in the innermost `jax.jvp`, as a constant. It must never meet reverse mode."""
    return lax.stop_gradient(_tangent_of(x))


def _batch(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int | None]:
    if axes[1] is None:
        return largest_over_directions(jnp.max(operands[0], axis=axes[0]), operands[1]), None
    return largest_over_directions(*to_front(operands, axes, batch_size(operands, axes))), 0


_largest_p = primitive("largest_over_directions", lambda x, _: x, lambda x, _: x, batch=_batch)


def largest_over_directions(x: Array, primal: Array) -> Array:
    """The largest `x` over each enclosing `vmap` that does not reach `primal`, as a constant.

    So the columns of `jax.jacfwd` can share their steps, and with those the state.
    """
    return _largest_p.bind(*lax.stop_gradient((x, primal)))
