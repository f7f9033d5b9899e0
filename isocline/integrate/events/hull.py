"""Bounds on a function over an interval, from samples of it.

The polynomial through the samples lies within the hull of its Bernstein coefficients, and is
monotone if they are: Farouki (2012), Comput. Aided Geom. Des. 29, 379-419. For a condition that is
linear in the state, that polynomial is the condition itself. For others, its highest Chebyshev
coefficients say how far off it may be.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...solvers.stages import combined

LEAST_DEGREE = 4
_DOUBT = 2, 8  # the weights of the last two Chebyshev coefficients


@functools.cache
def nodes(degree: int) -> np.ndarray:
    """The Chebyshev points from 0 to 1."""
    return (1 - np.cos(np.pi * np.arange(degree + 1) / degree)) / 2


@functools.cache
def _weights(degree: int) -> np.ndarray:
    x, k = nodes(degree)[:, None], np.arange(degree + 1)
    bernstein = np.array([math.comb(degree, i) for i in k]) * x**k * (1 - x) ** (degree - k)
    chebyshev = np.polynomial.chebyshev.chebvander(2 * x[:, 0] - 1, degree)
    tail = np.array(_DOUBT)[:, None] * np.linalg.inv(chebyshev)[-2:]
    return np.vstack([np.linalg.inv(bernstein), tail])


class Hull(NamedTuple):
    """Of several functions, side by side."""

    coefficients: Array
    doubt: Array

    @classmethod
    def of(cls, samples: Array) -> "Hull":
        """Row i of `samples` holds the values at node i."""
        largest = float(jnp.finfo(samples.dtype).max) ** 0.5  # a threshold may be infinite
        samples = jnp.clip(samples, -largest, largest)
        sums = combined(_weights(len(samples) - 1), samples - samples[:1])
        return cls(samples[:1] + sums[:-2], jnp.abs(sums[-2]) + jnp.abs(sums[-1]))

    def keeps_its_sign(self) -> Array:
        leads = jnp.sign(self.coefficients[:1]) * self.coefficients
        return jnp.all(leads > self.doubt[None], axis=0)

    def is_monotone(self) -> Array:
        rises = jnp.diff(self.coefficients, axis=0)
        return jnp.all(jnp.sign(rises[:1]) * rises > self.doubt[None], axis=0)

    def is_within(self, low: Array, high: Array) -> Array:
        return jnp.all((self.coefficients >= low[None]) & (self.coefficients <= high[None]), axis=0)
