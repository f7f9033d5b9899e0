"""The inner loop of the sparse elimination: from one row, subtract multiples of earlier ones.

Where much fills in, as on a grid, runs of pivot rows have their entries in the same columns. Such
rows are subtracted together, in vectors: Demmel et al. (1999), SIAM J. Matrix Anal. Appl. 20,
720-755.
"""

import functools
from collections.abc import Callable

import numpy as np

from ...native import numbers
from ...native.arrays import vector_lanes
from ...native.builder import Builder, Nodes
from ...native.indices import Index, run_from
from ...native.numbers import Number, Numbers
from .ordering import Elimination

_WIDTHS = 8, 4, 2, 1  # how many rows go together
# With fewer operations than this for each entry, the runs are too short to repay their branches.
_LEAST_OPERATIONS = 4


class EarlierRows:
    """Subtracts rows of `lu` from `dense`, and leaves their multipliers in `lu`."""

    def __init__(
        self,
        b: Builder,
        plan: Elimination,
        table: Callable[[np.ndarray], Callable[[Index], Index]],
        lu: Numbers,
        dense: Numbers,
        unrolls: bool,
    ):
        self.b, self.lu, self.dense, self.unrolls = b, lu, dense, unrolls
        self.starts, self.diagonals, self.places = map(
            table, (plan.starts, plan.diagonals, plan.places)
        )
        is_filled = plan.operations >= _LEAST_OPERATIONS * len(plan.places)
        self.runs = table(_runs(plan)) if is_filled and not unrolls else None

    def subtract(self, first: Index, stop: Index) -> None:
        """Those that these entries of L stand for."""
        b, runs = self.b, self.runs
        if runs is None:
            b.repeat(first, stop, lambda entry: self._subtract(entry, 1), unrolls=self.unrolls)
            return

        def widest(entry: Index, widths: tuple[int, ...]) -> Nodes:
            def first_width() -> Nodes:
                self._subtract(entry, widths[0])
                return [b.of_index(entry + widths[0])]

            if len(widths) == 1:
                return first_width()
            fits = b.op("ge", b.of_index(runs(entry)), widths[0])
            return b.branch(fits, first_width, lambda: widest(entry, widths[1:]))

        end = b.of_index(stop)
        b.loop(
            [b.of_index(first)],
            lambda own: b.op("lt", own[0], end),
            lambda own: widest(b.index(own[0]), _WIDTHS),
            True,
        )

    def _subtract(self, entry: Index, width: int) -> None:
        b, lu, dense, k = self.b, self.lu, self.dense, self.places(entry)
        pivots = [self.diagonals(k + row) for row in range(width)]
        factors: list[Number] = []

        def reduced(x: Number, entries: list[Index]) -> Number:
            terms = (numbers.times(b, own, lu[at]) for own, at in zip(factors, entries))
            return functools.reduce(functools.partial(numbers.minus, b), terms, x)

        for row, pivot in enumerate(pivots):
            factors.append(reduced(dense[k + row], [pivots[i] + (row - i) for i in range(row)]))
            lu[entry + row] = numbers.times(b, factors[row], lu[pivot])

        # All the rows end with the columns of the last.
        first, stop = pivots[-1] + 1, self.starts(k + width)
        shifts = [b.index(b.of_index(pivots[i] + (width - i) - first)) for i in range(width - 1)]

        def subtract(other: Index) -> None:
            j = self.places(other)
            dense[j] = reduced(dense[j], [other + shift for shift in (*shifts, 0)])

        if width > 1:
            lanes = vector_lanes(factors[0][0].dtype)
            whole = b.op("and", b.of_index(stop - first), -lanes)
            first, start = first + b.index(whole), first
            b.repeat(start, first, lambda other: subtract(run_from(other, lanes)), step=lanes)
        b.repeat(first, stop, subtract, unrolls=self.unrolls)


def _runs(plan: Elimination) -> np.ndarray:
    """For each entry of L, how many from it on have rows of U that end alike."""
    n, places = len(plan.rows), plan.places
    lengths = plan.starts[1:] - plan.diagonals
    upper = np.split(places, np.stack([plan.diagonals, plan.starts[1:]], 1).ravel())[1::2]
    nests = np.zeros(n, bool)
    for k in np.flatnonzero(lengths[:-1] == lengths[1:] + 1):
        nests[k] = np.array_equal(upper[k][1:], upper[k + 1])
    goes_on = nests[places] & (places + 1 < np.repeat(np.arange(n), np.diff(plan.starts)))
    ends = np.flatnonzero(~goes_on)
    entries = np.arange(len(places))
    return ends[np.searchsorted(ends, entries)] - entries + 1
