"""Between the user's times and those of a mesh, which increase and have no derivative."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Span(NamedTuple):
    """When its ends move, the mesh stretches with them.

    The terms that say so are zero in value, so a time keeps all its digits.
    """

    ends: Array

    @property
    def sign(self) -> Array:
        return jnp.where(self.ends[1] < self.ends[0], -1, 1).astype(self.ends.dtype)

    @property
    def length(self) -> Array:
        return abs(lax.stop_gradient(self.ends[1] - self.ends[0]))

    @property
    def rate(self) -> Array:
        """Of the user's time in that of the mesh."""
        return self.sign + self._stretch

    def time(self, on_mesh: Array) -> Array:
        return self.sign * on_mesh + self._shift(on_mesh)

    def on_mesh(self, t: Array) -> Array:
        return self.sign * t - self._shift(self.sign * t) / self.rate

    @property
    def _moves(self) -> Array:
        return self.ends - lax.stop_gradient(self.ends)

    @property
    def _stretch(self) -> Array:
        return (self._moves[1] - self._moves[0]) / self.length

    def _shift(self, on_mesh: Array) -> Array:
        start = self.sign * lax.stop_gradient(self.ends[0])
        return self._moves[0] + self._stretch * (on_mesh - start)
