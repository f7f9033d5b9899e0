"""A sparse matrix, stored by the colours of its columns, and its direct factorisation."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import pseudo_random_like, transpose_of, vary_like
from ...errors import causes
from ..core.matrices import indices, unit_of
from ..core.scalars import by_parts, cast, epsilon, over, size, where
from ..systems.stepping import LinearSolver, Operator, RowScaled
from .band import BandLU, eliminate_band
from .blocks import BlockLU, eliminate_blocks
from .structure import Structure

# A band with more diagonals than this beside the main one is faster in blocks.
_WIDEST_BY_ROWS = 24


class Sparse(Operator):
    values: Array  # laid out like `structure.columns`, and zero where there is no entry
    structure: Structure = eqx.field(static=True)
    violates_sparsity: ArrayLike = (
        False  # whether it stands for a matrix with entries elsewhere too
    )

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array, structure: Structure, dtype: np.dtype) -> "Sparse":
        return cls(constant(structure.values_of(matrix).astype(dtype)), structure, np.False_)

    @classmethod
    def diagonal(cls, entries: Array, structure: Structure) -> "Sparse":
        is_diagonal = constant(structure.columns) == indices(structure.size)[None]
        return cls(jnp.where(is_diagonal, entries[None], 0), structure, np.False_)

    def matvec(self, vector: Array) -> Array:
        return jnp.sum(cast(self.values, vector.dtype) * self._picked(vector), axis=0)

    def abs_matvec(self, vector: Array) -> Array:
        return jnp.sum(size(self.values) * self._picked(vector), axis=0)

    def _picked(self, vector: Array) -> Array:
        columns = constant(self.structure.columns)
        return where(columns < 0, 0, _take(vector, jnp.maximum(columns, 0)))

    def subtracted_from(self, mass: "Sparse | None", weight: Array) -> "Sparse":
        if mass is None:
            mass = Sparse.diagonal(jnp.ones_like(self.values[0]), self.structure)
        scaled = by_parts(lambda part: jnp.atleast_1d(part)[None] * self.values, weight)
        return Sparse(
            cast(mass.values, scaled.dtype) - scaled, self.structure, self.violates_sparsity
        )

    def linear_solver(self) -> LinearSolver:
        """Rows are first scaled to one size, as in `RowEquilibrated`."""
        units = unit_of(self.values, axis=0)
        evened = Sparse(over(self.values, units[None]), self.structure, self.violates_sparsity)
        return RowScaled(evened._factorised(), units)

    def _factorised(self) -> LinearSolver:
        structure, band = self.structure, self.structure.band
        values = self.values if band.order is None else _take(self.values, constant(band.order))
        offsets = constant(structure.offsets)
        cause = jnp.where(self.violates_sparsity, causes.WRONG_PATTERN, causes.NONE)
        if band.lower + band.upper <= _WIDEST_BY_ROWS:
            places = (indices(band.lower + band.upper + 1) - band.lower)[None, None]
            rows = jnp.sum(where(offsets[:, :, None] == places, values[:, :, None], 0), axis=0)
            return _Direct(eliminate_band(rows, band.lower), cause, structure)
        factors = eliminate_blocks(values, offsets, max(band.lower, band.upper))
        is_unsound = (cause == causes.NONE) & ~self._is_solved_by(
            _Direct(factors, cause, structure)
        )
        return _Direct(factors, jnp.where(is_unsound, causes.NEEDS_PIVOTING, cause), structure)

    def _is_solved_by(self, linear_solver: LinearSolver) -> Array:
        """Whether a trial solve has a small backward error. A non-finite matrix is excused."""
        sums = self.abs_matvec(jnp.ones_like(size(self.values[0])))
        right = cast(sums * pseudo_random_like(sums), self.values.dtype)
        x = linear_solver.solve(right)
        bound = jnp.sqrt(epsilon(sums)) * sums * (1 + jnp.max(size(x)))
        is_solved = jnp.all((size(self.matvec(x) - right) <= bound) & jnp.isfinite(bound))
        return is_solved | ~jnp.all(jnp.isfinite(sums))


class _Direct(LinearSolver):
    factors: BandLU | BlockLU
    cause: Array
    structure: Structure = eqx.field(static=True)

    def solve(self, right: Array, transposed: bool = False) -> Array:
        order, right = self.structure.band.order, vary_like(right, self)
        solve = transpose_of(self.factors.solve, right) if transposed else self.factors.solve
        if order is None:
            x = solve(right)
        else:
            x = _take(
                solve(_take(right, constant(order))), constant(np.argsort(order).astype(np.int32))
            )
        spoiler = jnp.where(self.cause == causes.NONE, 1, jnp.nan).astype(size(x).dtype)
        return by_parts(lambda part: spoiler * part, x)

    @property
    def failure(self) -> Array:
        return jnp.where(self.cause == causes.NONE, causes.NONFINITE_STEP, self.cause)


def stored_entries(structure: Structure) -> int:
    """How many numbers a factorisation holds."""
    lower, upper = structure.band.lower, structure.band.upper
    is_by_rows = lower + upper <= _WIDEST_BY_ROWS
    return structure.size * (2 * lower + upper + 1 if is_by_rows else max(lower, upper))


def constant(table: np.ndarray) -> Array:
    """A table that XLA must not fold into larger ones, at a cost that would grow with its size."""
    return lax.optimization_barrier(jnp.asarray(table))


def _take(array: Array, places: Array) -> Array:
    return by_parts(lambda part: part.at[..., places].get(mode="promise_in_bounds"), array)
