"""The linear systems of a stiff step: factorise once, solve often, and check nothing."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import by_columns, linear_solve, pseudo_random_like, vary_like
from ...errors import causes
from ..core.matrices import identity, product, unit_of
from ..core.scalars import by_parts, cast, over
from .elimination import LU, eliminate
from .inversion import gauss_jordan

# Up to this size a system is inverted in plain XLA operations, which a CPU fuses with the loop
# around them. Above it LAPACK's LU is faster, although the call breaks that loop up.
LARGEST_INVERTED = 32
# Up to this size a product is elementwise, so that XLA fuses it with what computes the vector.
_LARGEST_FUSED_PRODUCT = 4


class LinearSolver(eqx.Module):
    """A real or complex matrix, ready to solve with. A singular one gives non-finite results."""

    @abc.abstractmethod
    def solve(self, right: Array, transposed: bool = False) -> Array:
        """The vector `x` with `matrix @ x = right`, as a constant of the matrix."""

    def solve_inexact(self, right: Array, unit: ArrayLike = 1) -> tuple[Array, ArrayLike]:
        """An `x` whose error, times `unit`, is well within the tolerance; and any iterations."""
        return self.solve(right), 0

    @property
    def failure(self) -> ArrayLike:
        """The cause, if a finite `right` gives a non-finite result."""
        return causes.NONFINITE_STEP


class Operator(eqx.Module):
    """A square matrix that is not a plain array. The functions here take either."""

    @abc.abstractmethod
    def matvec(self, vector: Array) -> Array: ...

    def linear_map(self, is_repaired: bool = False) -> Callable[[Array], Array]:
        """`matvec`, for many products. If it `is_repaired`, it may be only nearly linear."""
        return self.matvec

    def abs_matvec(self, vector: Array) -> Array:
        """|A| v for v ≥ 0; unless the entries are known, a rough value from below."""
        signs = jnp.sign(pseudo_random_like(vector))
        probes = jnp.stack([vector, signs * vector, jnp.roll(signs, 1) * vector])
        return jnp.max(jnp.abs(jax.vmap(self.matvec)(probes)), axis=0)

    def subtracted_from(self, mass: Any, weight: Array) -> "Operator":
        """For a Jacobian: see `iteration_matrix`."""
        raise NotImplementedError

    def linear_solver(self) -> LinearSolver:
        """For a step's matrix."""
        raise NotImplementedError

    def factorised(self) -> "Factorisation":
        return Factorisation(self, lax.stop_gradient(self).linear_solver(), None)


Matrix = Array | Operator


class RowEquilibrated(Operator):
    """A dense matrix whose rows are scaled to one size before pivots are chosen among them.

    An algebraic row shrinks with the step, and would lose to entries that are small in their own.
    """

    values: Array

    def matvec(self, vector: Array) -> Array:
        return matvec(self.values, vector)

    def linear_solver(self) -> LinearSolver:
        units = unit_of(self.values, axis=1)
        return RowScaled(linear_solver_of(over(self.values, units[:, None])), units)


class RowScaled(LinearSolver):
    """For the matrix whose rows are those of `inner` times `units`."""

    inner: LinearSolver
    units: Array

    def solve(self, right: Array, transposed: bool = False) -> Array:
        if transposed:
            return over(self.inner.solve(right, True), self.units)
        return self.inner.solve(over(right, self.units))

    @property
    def failure(self) -> ArrayLike:
        return self.inner.failure


class _Inverse(LinearSolver):
    inverse: Array

    def solve(self, right: Array, transposed: bool = False) -> Array:
        return matvec(self.inverse.T if transposed else self.inverse, right)


class _Triangles(LinearSolver):
    lu: LU

    def solve(self, right: Array, transposed: bool = False) -> Array:
        return self.lu.solve(right, transposed, "auto")


class Factorisation(eqx.Module):
    """A real square matrix, ready to solve with."""

    matrix: Matrix
    linear_solver: LinearSolver
    pivots: Array | None

    def solve(self, right: Array) -> Array:
        """The vector `x` with `matrix @ x = right`, differentiated through that equation."""
        return _solve(self, right)


@jax.jit
def _solve(factors: Factorisation, right: Array) -> Array:
    factors, right = vary_like((factors, right), (factors, right))
    # Inside `jit` a matrix's tables stay constants. `shard_map` would recast them as operands.
    apply, solve_with = matvec, type(factors.linear_solver).solve
    if isinstance(factors.matrix, Operator):
        apply, solve_with = jax.jit(apply), jax.jit(solve_with, static_argnums=2)
    return linear_solve(
        functools.partial(apply, factors.matrix),
        right,
        lambda right: solve_with(factors.linear_solver, right, False),
        lambda right: solve_with(factors.linear_solver, right, True),
    )


def matvec(matrix: Matrix, vector: Array) -> Array:
    if isinstance(matrix, Operator):
        return matrix.matvec(vector)
    if len(vector) <= _LARGEST_FUSED_PRODUCT:
        return jnp.sum(matrix * vector[None], axis=1)
    return product(matrix, vector)


def abs_matvec(matrix: Matrix, vector: Array) -> Array:
    if isinstance(matrix, Operator):
        return matrix.abs_matvec(vector)
    return matvec(jnp.abs(matrix), vector)


def iteration_matrix(mass: Matrix | None, weight: Array, jacobian: Matrix) -> Matrix:
    """P − w J, for a real or complex `weight`, or one for each row. No `mass` is the identity."""
    if isinstance(jacobian, Operator):
        return jacobian.subtracted_from(mass, weight)
    assert not isinstance(mass, Operator)
    scaled = by_parts(lambda w: (w[:, None] if w.ndim else w) * jacobian, weight)
    if mass is None:
        return identity(len(scaled), len(scaled), scaled) - scaled
    return RowEquilibrated(cast(mass, scaled.dtype) - scaled)


def factorise(matrix: Matrix) -> Factorisation:
    if isinstance(matrix, Operator):
        return matrix.factorised()
    values = lax.stop_gradient(matrix)
    if len(values) <= LARGEST_INVERTED:
        inverse, pivots = gauss_jordan(values)
        return Factorisation(matrix, _Inverse(inverse), pivots)
    lu = eliminate(values, "auto")
    lu = lu._replace(triangles=by_columns(lu.triangles))
    return Factorisation(matrix, _Triangles(lu), lu.pivots)


def linear_solver_of(matrix: Matrix) -> LinearSolver:
    return factorise(matrix).linear_solver
