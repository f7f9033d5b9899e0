"""The linear systems of Radau IIA, in which its three stages are coupled."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import causes
from ...linalg.systems.stepping import (
    LinearSolver,
    Matrix,
    Operator,
    iteration_matrix,
    linear_solver_of,
    matvec,
)
from ...nonlinear.krylov import Iterative
from ...nonlinear.newton import Newton
from ..stages import combined
from ..tableaux.implicit import radau_tableau

_RESTART = 10  # the preconditioner is nearly exact


class _Modes(NamedTuple):
    """The basis in which the three stages decouple, into one real system and one complex."""

    basis: np.ndarray
    inverse: np.ndarray
    value: complex  # the eigenvalue of the complex one


@functools.cache
def _modes() -> _Modes:
    values, vectors = np.linalg.eig(radau_tableau().a[1:, 1:])
    real, pair = np.argmin(np.abs(np.imag(values))), np.argmax(np.imag(values))
    basis = np.stack(
        [np.real(vectors[:, real]), np.real(vectors[:, pair]), -np.imag(vectors[:, pair])], axis=1
    )
    return _Modes(basis, np.linalg.inv(basis), complex(values[pair]))


def mode_solvers(
    mass: Matrix | None, jacobian: Matrix, h: Array
) -> tuple[LinearSolver, LinearSolver]:
    """For one Jacobian at all stages."""
    weights = (
        h * radau_tableau().gamma,
        lax.complex(h * _modes().value.real, h * _modes().value.imag),
    )
    real, pair = (linear_solver_of(iteration_matrix(mass, weight, jacobian)) for weight in weights)
    return real, pair


def solve_by_modes(linear_solvers: Sequence[LinearSolver], residuals: Array) -> Array:
    real, *parts = combined(_modes().inverse, residuals)
    pair = linear_solvers[1].solve(lax.complex(*parts))
    return combined(
        _modes().basis, jnp.stack([linear_solvers[0].solve(real), pair.real, pair.imag])
    )


def coupled_matrix(mass: Matrix | None, jacobians: Array, h: Array) -> Matrix:
    """δ_ij P − h a_ij J_i, with a dense Jacobian at each stage."""
    assert not isinstance(mass, Operator)
    a, size = jnp.asarray(radau_tableau().a[1:, 1:], h.dtype), 3 * jacobians.shape[1]
    blocks = a[:, None, :, None] * jacobians[:, :, None, :]
    masses = None if mass is None else jnp.kron(jnp.eye(3, dtype=h.dtype), mass)
    return iteration_matrix(masses, h, blocks.reshape(size, size))


class Coupled(Operator):
    """The same for any other Jacobians. GMRES solves with it, from the modes of the middle one."""

    mass: Matrix | None
    jacobians: list[Matrix]
    h: Array
    stages: Array
    newton: Newton
    is_algebraic: Array | None

    def matvec(self, vector: Array) -> Array:
        slopes = vector.reshape(self.stages.shape)
        moves = self.h * combined(radau_tableau().a[1:, 1:], slopes)
        return jnp.concatenate(
            [
                (k if self.mass is None else matvec(self.mass, k)) - matvec(jacobian, move)
                for k, jacobian, move in zip(slopes, self.jacobians, moves)
            ]
        )

    def linear_solver(self) -> LinearSolver:
        linear_solvers = mode_solvers(self.mass, self.jacobians[1], self.h)
        rows = None if self.is_algebraic is None else jnp.tile(self.is_algebraic, 3)
        cause = jnp.where(
            linear_solvers[0].failure == causes.NONFINITE_STEP,
            causes.NEWTON_FAILED,
            linear_solvers[0].failure,
        )
        scale = jax.vmap(self.newton.scale)(jnp.abs(self.stages)).ravel()
        return Iterative(
            self, _ByModes(linear_solvers), scale, self.newton, _RESTART, _RESTART, rows, cause
        )


class _ByModes(Operator):
    linear_solvers: tuple[LinearSolver, LinearSolver]

    def matvec(self, vector: Array) -> Array:
        return solve_by_modes(self.linear_solvers, vector.reshape(3, -1)).ravel()
