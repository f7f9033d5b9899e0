"""The row operations of `mass.py` for a large system, where they must keep the matrix sparse."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from jax import Array, lax
from scipy.sparse.csgraph import connected_components

from .._plumbing import is_tracer
from ..linalg.sparse.matrix import Sparse
from ..linalg.sparse.structure import Banded, Constant, Structure, structure_of
from .flatten import real_form
from .layout import Layout
from .mass import Mass
from .row_reduction import CANCELLED_ULPS

# Dependent rows are looked for in connected blocks up to this size. They would fill a larger one.
_LARGEST_BLOCK = 64


class Reduced(NamedTuple):
    rows: scipy.sparse.csr_array  # L
    reduced_mass: scipy.sparse.csr_array  # L M, whose rows are zero or have a largest entry of 1
    is_algebraic: np.ndarray
    is_algebraic_variable: np.ndarray

    def mass(self, structure: Structure, dtype: np.dtype) -> Mass:
        reduced_mass = Sparse.of(self.reduced_mass, structure, dtype)
        return Mass(
            reduced_mass, jnp.asarray(self.is_algebraic), jnp.asarray(self.is_algebraic_variable)
        )


def reduce_sparse_rows(matrix: scipy.sparse.csr_array) -> Reduced:
    if not np.all(np.isfinite(matrix.data)):
        raise ValueError("`mass_matrix` is non-finite. Give one with no NaN or infinity.")
    matrix = scipy.sparse.csr_array(matrix, dtype=float, copy=True)
    matrix.eliminate_zeros()
    largest = abs(matrix).max(axis=1).toarray().ravel()
    is_algebraic, is_algebraic_variable = largest == 0, abs(matrix).sum(axis=0) == 0
    scales = _diagonal(1 / np.where(is_algebraic, 1, largest))
    scaled: Any = scales @ matrix
    combinations = _diagonal(np.ones(len(largest))).tolil()

    labels = connected_components(matrix, directed=False)[1]
    blocks = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    for block in (b for b in blocks if 1 < len(b) <= _LARGEST_BLOCK):
        kept, dependent, weights = _dependencies(scaled[block][:, block].toarray())
        combinations[np.ix_(block[dependent], block[kept])] = -weights
        is_algebraic[block[dependent]], is_algebraic_variable[block] = True, len(dependent) > 0
    reduced_mass = scipy.sparse.csr_array(_diagonal(~is_algebraic) @ scaled)
    reduced_mass.eliminate_zeros()
    return Reduced(combinations.tocsr() @ scales, reduced_mass, is_algebraic, is_algebraic_variable)


def scaled_mass(given: Any, layout: Layout, y: Array) -> tuple[Array, Mass]:
    """For L that only scales each row. The algebraic equations are then M's own zero rows."""
    if isinstance(given, Constant):
        reduced = reduce_sparse_rows(on_flat_state(given.matrix, layout))
        if reduced.rows.count_nonzero() > layout.size:
            raise ValueError(
                "With GMRES, the algebraic equations must be zero rows of `mass_matrix`, but it "
                "has rows that depend on others. Make zero rows of them, or use `jac_sparsity`."
            )
        mass = reduced.mass(structure_of(reduced.reduced_mass), y.dtype)
        return jnp.asarray(reduced.rows.diagonal(), y.dtype), mass
    if np.ndim(given) == 2:
        matrix = real_form(jnp.asarray(given), layout)
        largest = lax.stop_gradient(jnp.max(jnp.abs(matrix), axis=1))
        scales = 1 / jnp.where(largest == 0, 1, largest)
        return scales, Mass(scales[:, None] * matrix, largest == 0, jnp.all(matrix == 0, axis=0))
    diagonal = jnp.broadcast_to(jnp.asarray(given).astype(y.dtype), layout.entries)
    diagonal = jnp.concatenate([diagonal, diagonal[layout.complex_entries]])
    is_zero, structure = diagonal == 0, structure_of(Banded(0, 0).pattern(layout.size))
    # A matrix that is not finite must stay so, to be reported.
    reduced_mass = Sparse.diagonal(jnp.where(is_zero, 0, 1 + 0 * diagonal), structure)
    return 1 / jnp.where(is_zero, 1, diagonal), Mass(reduced_mass, is_zero, is_zero)


def known_pattern(given: Any) -> Constant | None:
    """Where a mass matrix, or its diagonal, is not zero; unless it is traced."""
    if isinstance(given, Constant):
        return Constant(given.matrix != 0)
    if given is None or is_tracer(given) or np.ndim(given) not in (1, 2):
        return None
    is_entry = np.asarray(given) != 0
    return Constant(is_entry if is_entry.ndim == 2 else _diagonal(is_entry) != 0)


def on_flat_state(matrix: scipy.sparse.csr_array, layout: Layout) -> scipy.sparse.csr_array:
    """A real matrix, as it acts on real and imaginary parts."""
    pairs = layout.complex_entries
    return scipy.sparse.csr_array(scipy.sparse.block_diag([matrix, matrix[pairs][:, pairs]]))


def _dependencies(block: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The independent rows, the others, and the weights of the first in each of those."""
    factors: Any = scipy.linalg.qr(block.T, mode="r", pivoting=True)
    triangle, order = factors
    negligible = CANCELLED_ULPS * len(block) * np.finfo(float).eps * abs(triangle[0, 0])
    rank = np.sum(np.abs(np.diag(triangle)) > negligible)
    weights = scipy.linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
    return order[:rank], order[rank:], weights.T


def _diagonal(entries: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.dia_array((entries[None].astype(float), [0]), (len(entries),) * 2).tocsr()
