"""The collocation equations: the polynomials satisfy the equation at each interval's Gauss points.

No equation needs the field at an end, so it may be singular there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import row, set_row
from .nodes import blank, filled
from .piecewise import DEGREE, Mesh, Piece, as_node, basis_at, piece_of
from .problem import Problem

# Cast on the host before use: JAX remembers the type that it first gave this array, if x64 changes.
GAUSS = (np.polynomial.legendre.leggauss(DEGREE)[0] + 1) / 2
# The defect has the shape of a Legendre polynomial, which peaks at the ends and in the middle.
_CHECKS = 0, 0.5, 1
_INSET = 2**-7  # of a check from either end of the whole mesh, as a share of its interval


class Blocks(NamedTuple):
    """The derivatives of an interval's equations."""

    in_left: Array
    in_own: Array
    coupling: Array  # the mean of |h ∂f/∂y|


class Collocation(NamedTuple):
    problem: Problem
    mesh: Mesh

    def _increments(self, i: Array, thetas: Array | np.ndarray) -> tuple[Callable, Array]:
        """h f as a function of the time and the state, and the times of these points."""
        (start, h), span = self.mesh.interval(i), self.problem.span
        times = span.time(start + h * thetas.astype(h.dtype))
        return lambda t, y: h * span.rate * self.problem.field(t, y), times

    def residual(self, i: Array, piece: Piece) -> Array:
        increment, times = self._increments(i, GAUSS)
        return piece.rate(GAUSS) - jax.vmap(increment)(times, piece.value(GAUSS))

    def conditions(self, start: Array, end: Array) -> Array:
        return as_node(self.problem.boundary(start, end))

    def ends(self, values: Array) -> tuple[Array, Array]:
        return values[0, -1], row(values, self.mesh.intervals)[-1]

    def residuals(self, values: Array) -> Array:
        """In the form of the `values`, with the boundary conditions in row 0."""
        own = blank(values, values.shape[1:], self.mesh.intervals)
        own = set_row(own, 0, self.conditions(*self.ends(values)))
        return filled(own, self.mesh.intervals, lambda i: self.residual(i, piece_of(values, i)))

    def defects(self, i: Array, piece: Piece) -> Array:
        """h (y' - f) between the Gauss points, where it is largest."""
        inset = jnp.stack([i == 1, jnp.zeros_like(i, bool), i == self.mesh.intervals])
        checks = np.array(_CHECKS, piece.left.dtype)
        thetas = jnp.where(inset, checks + _INSET * (1 - 2 * checks), checks)
        increment, times = self._increments(i, thetas)
        return jax.vmap(lambda theta, t: piece.rate(theta) - increment(t, piece.value(theta)))(
            thetas, times
        )

    def blocks(self, i: Array, piece: Piece) -> Blocks:
        increment, times = self._increments(i, GAUSS)
        jacobian = jax.jacfwd if self.problem.field.has_forward_mode() else jax.jacrev
        slopes = jax.vmap(jacobian(increment, 1))(times, piece.value(GAUSS))
        n, (values, rates) = len(piece.left), basis_at(GAUSS).astype(slopes.dtype)
        # By Gauss point, equation, coefficient and component.
        identity = np.eye(n, dtype=slopes.dtype)[None, :, None, :]
        whole = rates[:, None, :, None] * identity - values[:, None, :, None] * slopes[:, :, None]
        return Blocks(
            whole[:, :, 0].reshape(DEGREE * n, n),
            whole[:, :, 1:].reshape(DEGREE * n, DEGREE * n),
            jnp.mean(abs(slopes), axis=0),
        )

    def boundary_block(self, values: Array) -> Array:
        """The derivative of the conditions in the two ends, side by side."""
        jacobian = jax.jacfwd if self.problem.boundary.has_forward_mode() else jax.jacrev
        return jnp.concatenate(jacobian(self.problem.boundary, (0, 1))(*self.ends(values)), axis=1)
