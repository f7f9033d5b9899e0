"""The polynomial that every stepper's dense output is written as."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..system.layout import Layout


class Interpolant(NamedTuple):
    """y(θ) = y0 + θ increment + θ(1 − θ) Σ_l (2θ − 1)^l dense_coeffs[l], for 0 ≤ θ ≤ 1.

    Powers of 2θ − 1 keep the coefficients small. In powers of θ those of Vern9 reach 1e4, and
    their cancellation would cost float32 half its digits.
    """

    y0: Array
    y1: Array
    increment: Array  # y1 − y0, without the cancellation
    dense_coeffs: Array

    def value(self, theta: Array) -> Array:
        # Measured from the nearer end, so that both ends are exact.
        line = jnp.where(
            theta < 0.5, self.y0 + theta * self.increment, self.y1 - (1 - theta) * self.increment
        )
        return line + theta * (1 - theta) * self._polynomial(theta)[0]

    def derivative(self, theta: Array) -> Array:
        """dy/dθ."""
        polynomial, polynomial_slope = self._polynomial(theta)
        return (
            self.increment + (1 - 2 * theta) * polynomial + theta * (1 - theta) * polynomial_slope
        )

    def _polynomial(self, theta: Array) -> tuple[Array, Array]:
        """The sum over `dense_coeffs` and its derivative in θ, by Horner's rule."""
        x = 2 * theta - 1
        value = slope = jnp.zeros_like(self.y0)
        for row in reversed(list(self.dense_coeffs)):
            value, slope = value * x + row, slope * x + 2 * value
        return value, slope


class LocalInterpolation(eqx.Module):
    """The solution within one step that was taken by hand.

    Build it as `solver.interpolation_cls(t0=t0, t1=t1, **dense_info)`.
    """

    t0: Any
    t1: Any
    y0: PyTree
    y1: PyTree
    curve: Interpolant

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        """The state at `t0`, or its change from `t0` to `t1`."""
        y = self.curve.value(self._theta(t0))
        return self._unflatten(y if t1 is None else self.curve.value(self._theta(t1)) - y)

    def derivative(self, t: Any, left: bool = True) -> PyTree:
        """The interpolant's derivative in time."""
        return self._unflatten(self.curve.derivative(self._theta(t)) / self._length)

    @property
    def _length(self) -> Array:
        h = jnp.asarray(self.t1 - self.t0, self.curve.y0.dtype)
        return jnp.where(h == 0, 1, h)

    def _theta(self, t: Any) -> Array:
        return jnp.asarray(t - self.t0, self.curve.y0.dtype) / self._length

    def _unflatten(self, vector: Array) -> PyTree:
        return Layout.of(jax.tree.map(jnp.asarray, self.y0)).unflatten(vector)
