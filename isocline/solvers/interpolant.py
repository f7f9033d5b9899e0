"""The polynomial that every stepper's dense output is written as."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Interpolant(NamedTuple):
    """y(θ) = y0 + θ increment + θ(1 − θ) Σ_l (2θ − 1)^l bends[l], for 0 ≤ θ ≤ 1.

    Powers of 2θ − 1 keep the coefficients small. In powers of θ those of Vern9 reach 1e4, and
    their cancellation would cost float32 half its digits.
    """

    y0: Array
    y1: Array
    increment: Array  # y1 − y0, without the cancellation
    bends: Array

    def value(self, theta: Array) -> Array:
        # Measured from the nearer end, so that both ends are exact.
        line = jnp.where(
            theta < 0.5, self.y0 + theta * self.increment, self.y1 - (1 - theta) * self.increment
        )
        return line + theta * (1 - theta) * self._bend(theta)[0]

    def derivative(self, theta: Array) -> Array:
        """dy/dθ."""
        bend, bend_slope = self._bend(theta)
        return self.increment + (1 - 2 * theta) * bend + theta * (1 - theta) * bend_slope

    def _bend(self, theta: Array) -> tuple[Array, Array]:
        """The sum over `bends` and its derivative in θ, by Horner's rule."""
        x = 2 * theta - 1
        value = slope = jnp.zeros_like(self.y0)
        for row in reversed(list(self.bends)):
            value, slope = value * x + row, slope * x + 2 * value
        return value, slope
