"""The states that a solution may take."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._plumbing import Traced, straight_through


class Domain(eqx.Module):
    """All states, unless a `mask` picks components that must not be negative.

    `nonnegative.py` continues the field outside it, and `projection.py` brings a step back in.
    """

    mask: Array | None = None
    explicit_field: Traced | None = None  # the continuation for the explicit steps of `Auto`

    @property
    def is_bounded(self) -> bool:
        return self.mask is not None

    def clip(self, y: Array) -> Array:
        """The nearest state inside. Overflow is left as it is, to be reported."""
        return y if self.mask is None else jnp.where(self.mask & (y < 0) & jnp.isfinite(y), 0, y)

    def clip_value(self, y: Array) -> Array:
        """The same, with the derivative of `y`."""
        return straight_through(y, self.clip(y)) if self.is_bounded else y
