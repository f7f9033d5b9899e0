"""What is worked out once, on the host, from where a matrix has entries.

Columns that share no row get one colour, and one product gives them all: Curtis, Powell & Reid
(1974), J. Inst. Math. Appl. 13, 117-119.
"""

import dataclasses
import functools
import hashlib

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ..._plumbing import as_integer


@dataclasses.dataclass(frozen=True)
class Banded:
    """The pattern of a matrix with `lower` diagonals below the main one and `upper` above it."""

    lower: int
    upper: int

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            as_integer(count, name, least=0)

    def pattern(self, n: int) -> scipy.sparse.csr_array:
        offsets = np.arange(-min(self.lower, n - 1), min(self.upper, n - 1) + 1)
        return scipy.sparse.dia_array((np.ones((len(offsets), n), bool), offsets), (n, n)).tocsr()


class Constant:
    """A SciPy matrix that equals any other with its contents, so that it can key a cache."""

    def __init__(self, matrix: object):
        self.matrix = scipy.sparse.csr_array(matrix, copy=True)
        self.matrix.sum_duplicates()
        parts = self.matrix.indptr.astype(np.int64), self.matrix.indices.astype(np.int64)
        digest = hashlib.sha256(b"".join(x.tobytes() for x in (*parts, self.matrix.data)))
        self._key = self.matrix.shape, self.matrix.dtype, digest.digest()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __repr__(self) -> str:
        return f"<sparse {self.matrix.shape}, {self.matrix.nnz} entries>"


def colours_of(pattern: scipy.sparse.csr_array) -> np.ndarray:
    """For each column in turn, the first colour that none of its rows has yet."""
    by_column = pattern.tocsc()
    starts, rows = by_column.indptr.tolist(), by_column.indices.tolist()
    taken, colours = [0] * (len(pattern.indptr) - 1), []  # sets of colours, as bits
    for start, stop in zip(starts, starts[1:]):
        own, forbidden = rows[start:stop], 0
        for row in own:
            forbidden |= taken[row]
        bit = ~forbidden & (forbidden + 1)
        for row in own:
            taken[row] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours, np.int32)


@dataclasses.dataclass(frozen=True)
class Band:
    """An order of the rows and columns, and the band that the matrix has in it."""

    order: np.ndarray | None  # None for the given one
    lower: int
    upper: int


class Structure:
    """A square pattern that includes the diagonal. Equal patterns share one: use `structure_of`."""

    def __init__(self, pattern: scipy.sparse.csr_array):
        self.pattern = pattern
        self.size = len(pattern.indptr) - 1

    @functools.cached_property
    def colours(self) -> np.ndarray:
        return colours_of(self.pattern)

    @property
    def width(self) -> int:
        """The number of colours."""
        return int(self.colours.max()) + 1

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """For each colour and row, the column of its entry; −1 if it has none."""
        entries = self.pattern.tocoo()
        columns = np.full((self.width, self.size), -1, np.int32)
        columns[self.colours[entries.col], entries.row] = entries.col
        return columns

    def values_of(self, matrix: scipy.sparse.csr_array) -> np.ndarray:
        """The entries of a matrix that fits the pattern, laid out like `columns`."""
        entries, values = matrix.tocoo(), np.zeros(self.columns.shape)
        values[self.colours[entries.col], entries.row] = entries.data
        return values

    @functools.cached_property
    def band(self) -> Band:
        """The given order, or that of reverse Cuthill-McKee if its band is narrower."""
        entries = self.pattern.tocoo()

        def band(order: np.ndarray | None) -> Band:
            places = np.arange(self.size) if order is None else np.argsort(order)
            offsets = places[entries.col] - places[entries.row]
            return Band(order, int(-offsets.min()), int(offsets.max()))

        order = reverse_cuthill_mckee((self.pattern + self.pattern.T).tocsr(), symmetric_mode=True)
        return min(band(None), band(order.astype(np.int32)), key=lambda b: b.lower + b.upper)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """How far each entry lies beside the diagonal, with the rows in the order of the band."""
        order = np.arange(self.size) if self.band.order is None else self.band.order
        columns = self.columns[:, order]
        offsets = np.argsort(order)[columns] - np.arange(self.size)
        return np.where(columns < 0, 0, offsets).astype(np.int32)


def structure_of(pattern: scipy.sparse.csr_array) -> Structure:
    """Stored zeros count as entries."""
    ones = scipy.sparse.csr_array(
        (np.ones(len(pattern.indices), bool), pattern.indices, pattern.indptr), pattern.shape
    )
    return _shared(Constant(ones + Banded(0, 0).pattern(len(pattern.indptr) - 1)))


@functools.lru_cache(maxsize=32)
def _shared(pattern: Constant) -> Structure:
    return Structure(pattern.matrix)
