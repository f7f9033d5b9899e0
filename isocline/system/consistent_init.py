"""The states that satisfy the algebraic equations of an index-1 DAE, and their slopes.

Such a state is fixed by its differential part P y. With J the Jacobian, the matrix G that has the
rows of P where they are not zero and those of J elsewhere is regular exactly when the index is 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import implicit_in
from ..errors import causes
from ..linalg.sparse.entries import Entries
from ..linalg.systems.stepping import Matrix, RowEquilibrated, factorise, linear_solver_of
from ..nonlinear.newton import Correction, DampedNewton
from .jacobian import linearise
from .mass import Mass
from .row_reduction import reduce_rows
from .system import System

# A diode's exponential comes down by one e-fold in each iteration.
_MOST_ITERATIONS = 200
# A larger sparse matrix counts as singular only if it cannot be solved with: its rank costs n³.
_LARGEST_RANKED = 100


class ConsistencyEquations(NamedTuple):
    """The equations P y = `differential` and the algebraic ones, at the time `t`."""

    system: System
    t: Array
    h: Array  # a short step, for difference quotients
    differential: Array

    @property
    def _is_algebraic(self) -> Array:
        assert isinstance(self.system.mass, Mass)
        return self.system.mass.is_algebraic

    def solve(self, guess: Array) -> tuple[Array, Array]:
        """The solution near `guess`, or else `guess`; and the cause of any failure."""
        frozen, start = lax.stop_gradient((self, guess))

        def correct(y: Array) -> Correction:
            residual, value = frozen._residual(y)
            linear_solver = linear_solver_of(frozen._matrix(y, value)[0])
            change = -linear_solver.solve(residual)
            return Correction(
                residual, change, change, y + change, y, lambda move: move, linear_solver.failure
            )

        rtol = jnp.asarray(jnp.finfo(start.dtype).eps ** 0.6, start.dtype)
        newton = DampedNewton(rtol, 0 * rtol, _MOST_ITERATIONS, jnp.max(jnp.abs(start)))
        y, outcome = newton.solve(correct, start, start, jnp.array(True))
        y = jnp.where(outcome.converged, y, start)

        value = frozen.system.field(frozen.t, y)
        cause = jnp.where(outcome.converged, causes.NONE, causes.INCONSISTENT)
        matrix = frozen._matrix(y, value)[0]
        if isinstance(matrix, Entries) and len(y) <= _LARGEST_RANKED:
            matrix = RowEquilibrated(matrix.dense())
        if isinstance(matrix, RowEquilibrated):
            is_singular = jnp.any(reduce_rows(matrix.values)[1].is_algebraic)
        else:
            is_singular = outcome.failure == causes.NONFINITE_STEP
            cause = jnp.where(outcome.failure == causes.NONE, cause, outcome.failure)
        cause = jnp.where(is_singular, causes.HIGHER_INDEX, cause)
        # A field that is not finite at the start has a diagnosis of its own.
        is_finite = jnp.all(jnp.isfinite(value))
        y = self.with_implicit_derivative(y, failed=(cause != causes.NONE) | ~is_finite)
        return y, jnp.where(is_finite, cause, causes.NONE)

    def with_implicit_derivative(self, y: Array, failed: Array | None = None) -> Array:
        """The solution `y`, with its derivatives."""
        return implicit_in(ConsistencyEquations._tangent, self, y, failed)

    def slope(self, y: Array) -> Array:
        """y' at the solution `y`, from the derivative of the algebraic equations."""
        value = self.system.field(self.t, y)
        matrix, time_derivative = self._matrix(y, value)
        drift = 0 if time_derivative is None else -time_derivative
        return factorise(matrix).solve(jnp.where(self._is_algebraic, drift, value))

    def _residual(self, y: Array) -> tuple[Array, Array]:
        value, moved = self.system.field(self.t, y), self.system.mass.matvec(y) - self.differential
        return jnp.where(self._is_algebraic, value, moved), value

    def _matrix(self, y: Array, value: Array) -> tuple[Matrix, Array | None]:
        """G, and the field's derivative in time."""
        jacobian, time_derivative, _ = linearise(self.system, self.t, self.h, y, value)
        weights = -self._is_algebraic.astype(y.dtype)
        return self.system.iteration_matrix(weights, jacobian), time_derivative

    def _tangent(self, y: Array, change: "ConsistencyEquations") -> Array:
        _, moved, value = jax.jvp(lambda own: own._residual(y), (self,), (change,), has_aux=True)
        return -factorise(self._matrix(y, value)[0]).solve(moved)


def consistent(system: System, t: Array, h: Array, y: Array) -> tuple[Array, Array]:
    """`y` moved onto any constraints, and the cause of a failure. `h` is any short step."""
    if not system.has_mass:
        return y, jnp.asarray(causes.NONE)
    return ConsistencyEquations(system, t, h, system.mass.matvec(y)).solve(y)


def slope_at(system: System, t: Array, h: Array, y: Array) -> Array:
    """y' at a consistent state."""
    if not system.has_mass:
        return system.field(t, y)
    return ConsistencyEquations(system, t, h, system.mass.matvec(y)).slope(y)
