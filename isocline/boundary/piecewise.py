"""A continuous function that is a polynomial on each interval of a mesh.

On an interval it is the chord between its ends, plus bubbles that vanish at both: the integrals of
Legendre's polynomials.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import repeat, row, set_row
from .nodes import blank, sweep

DEGREE = 4  # which is also the number of collocation points in an interval


def _legendre(theta: Any) -> list:
    x = 2 * theta - 1
    own = [0 * x + 1, x]
    for n in range(1, DEGREE):
        own.append(((2 * n + 1) * x * own[n] - n * own[n - 1]) / (n + 1))
    return own


def _bubbles(theta: Any) -> list:
    own = _legendre(theta)
    return [(own[n + 1] - own[n - 1]) / 2 for n in range(1, DEGREE)]


def _bubble_rates(theta: Any) -> list:
    own = _legendre(theta)
    return [(2 * n + 1) * own[n] for n in range(1, DEGREE)]


def basis_at(theta: np.ndarray) -> np.ndarray:
    """The weight of each coefficient of a `Piece` in its values, and in its rates."""
    one = np.ones_like(theta)
    values, rates = [1 - theta, *_bubbles(theta), theta], [-one, *_bubble_rates(theta), one]
    return np.array([values, rates]).swapaxes(1, 2)


def _column(theta: Any, like: Array) -> Any:
    """Fixed points stay on the host in full precision, until their weights are known."""
    return theta[..., None] if isinstance(theta, np.ndarray) else theta.astype(like.dtype)


def _times(weight: Any, x: Array) -> Array:
    return weight.astype(x.dtype) * x


class Piece(NamedTuple):
    """The polynomial on one interval, as a function of θ from 0 to 1."""

    left: Array
    own: Array  # the coefficient of each bubble, and last the value at the right end

    def value(self, theta: Any) -> Array:
        theta = _column(theta, self.left)
        chord = _times(1 - theta, self.left) + _times(theta, self.own[-1])
        return chord + sum(map(_times, _bubbles(theta), self.own[:-1]))

    def rate(self, theta: Any) -> Array:
        """The derivative in θ."""
        slopes = _bubble_rates(_column(theta, self.left))
        return self.own[-1] - self.left + sum(map(_times, slopes, self.own[:-1]))

    @property
    def size(self) -> Array:
        return jnp.maximum(abs(self.left), jnp.max(abs(self.own), axis=0))


def piece_of(values: Array, i: Array) -> Piece:
    """Row `i` belongs to the interval that ends at node `i`. Row 0 has no bubbles."""
    return Piece(row(values, i - 1)[-1], row(values, i))


def as_node(y: Array) -> Array:
    """A row with no bubbles."""
    return jnp.pad(y[None], ((DEGREE - 1, 0), (0, 0)))


class Mesh(NamedTuple):
    times: Array  # increasing
    intervals: Array  # how many are in use

    def interval(self, i: Array) -> tuple[Array, Array]:
        """The start and length of the one that ends at node `i`."""
        start = row(self.times, i - 1)
        return start, row(self.times, i) - start

    def locate(self, t: Array) -> Array:
        """The interval that holds `t`, or the nearest."""

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            is_past = t > row(self.times, middle)
            return jnp.where(is_past, middle, low), jnp.where(is_past, high, middle)

        bounds = jnp.zeros_like(self.intervals), self.intervals
        return repeat(0, len(self.times).bit_length(), halve, bounds, (self, t))[0] + 1


class Piecewise(NamedTuple):
    mesh: Mesh
    values: Array  # by node, coefficient and component

    def at(self, t: Array, i: Array) -> tuple[Array, Array]:
        """The value and the slope at a time in interval `i`."""
        (start, h), piece = self.mesh.interval(i), piece_of(self.values, i)
        theta = (t - start) / h
        return piece.value(theta), piece.rate(theta) / h

    def resampled(self, mesh: Mesh) -> Array:
        """The values on another mesh, by interpolation at Chebyshev's points."""
        points = (1 - np.cos(np.pi * np.arange(1, DEGREE + 1) / DEGREE)) / 2
        fit = np.linalg.inv(np.stack(_bubbles(points[:-1]), axis=1)).astype(self.values.dtype)

        def interpolate(i: Array, left: Array, _: Array) -> tuple[Array, Array]:
            start, h = mesh.interval(i)

            def sample(j: Array, ys: Array) -> Array:
                t = start + h * row(jnp.asarray(points, h.dtype), j)
                return set_row(ys, j, self.at(t, self.mesh.locate(t))[0])

            ys = repeat(0, DEGREE, sample, as_node(left), mesh)
            bulges = ys[:-1] - left - _times(points[:-1, None], ys[-1] - left)
            return ys[-1], jnp.concatenate([fit @ bulges, ys[-1:]])

        values = set_row(
            blank(self.values, self.values.shape[1:], mesh.intervals), 0, self.values[0]
        )
        return sweep(mesh.intervals, interpolate, self.values[0, -1], values)[1]
