"""The row operations of `mass.py` for a SciPy matrix, worked out on the host and kept sparse."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from ..linalg.sparse.matrix import Sparse
from ..linalg.sparse.structure import Structure
from .mass import CANCELLED_ULPS, Mass

# Dependent rows are looked for in connected blocks up to this size. They would fill a larger one.
_LARGEST_BLOCK = 64


class Reduced(NamedTuple):
    rows: scipy.sparse.csr_array  # L
    projector: scipy.sparse.csr_array  # L M, whose rows are zero or have a largest entry of 1
    is_algebraic: np.ndarray
    is_slaved: np.ndarray

    def mass(self, structure: Structure, dtype: np.dtype) -> Mass:
        projector = Sparse.of(self.projector, structure, dtype)
        return Mass(projector, jnp.asarray(self.is_algebraic), jnp.asarray(self.is_slaved))


def reduce_sparse_rows(matrix: scipy.sparse.csr_array) -> Reduced:
    if not np.all(np.isfinite(matrix.data)):
        raise ValueError("`mass_matrix` is non-finite. Give one with no NaN or infinity.")
    matrix = scipy.sparse.csr_array(matrix, dtype=float, copy=True)
    matrix.eliminate_zeros()
    largest = abs(matrix).max(axis=1).toarray().ravel()
    is_algebraic, is_slaved = largest == 0, abs(matrix).sum(axis=0) == 0
    scales = _diagonal(1 / np.where(is_algebraic, 1, largest))
    scaled: Any = scales @ matrix
    combinations = _diagonal(np.ones(len(largest))).tolil()

    labels = connected_components(matrix, directed=False)[1]
    blocks = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    for block in (b for b in blocks if 1 < len(b) <= _LARGEST_BLOCK):
        kept, dependent, weights = _dependencies(scaled[block][:, block].toarray())
        combinations[np.ix_(block[dependent], block[kept])] = -weights
        is_algebraic[block[dependent]], is_slaved[block] = True, len(dependent) > 0
    projector = scipy.sparse.csr_array(_diagonal(~is_algebraic) @ scaled)
    projector.eliminate_zeros()
    return Reduced(combinations.tocsr() @ scales, projector, is_algebraic, is_slaved)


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
