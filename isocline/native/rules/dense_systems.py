"""The elimination and substitution that solve a dense system, in blocks as wide as a vector.

Golub & Van Loan, Matrix Computations, 4th edition, sections 3.1 and 3.4.
"""

from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from .. import numbers
from ..arrays import MOST_DIFFERENTIATED, Mutable, Value, computed, constant
from ..builder import Builder, Nodes
from ..indices import Index, flat, run_from
from ..numbers import Number, Numbers, number_at
from ..program import Node, Unsupported
from ..translation import DIFFERENTIATED_BY_JAX, by_parts, result_type, rule
from .reductions import joined_by

_PANEL, _BLOCK = 8, 4  # the columns that are eliminated at once, and the unknowns found at once

DIFFERENTIATED_BY_JAX.update(["lu", "triangular_solve"])


def _require_one_matrix(matrix: Value) -> None:
    if len(matrix.shape) != 2:
        raise Unsupported("it has no rule for it on a batch of matrices")


def _where(b: Builder, test: Node, x: Number, y: Number) -> Number:
    return [b.select(test, p, q) for p, q in zip(x, y)]


@rule("lu")
def _lu(b: Builder, equation: JaxprEqn, matrix: Value) -> list[Value]:
    """Partial pivoting, as in LAPACK's `getrf`. A row with nothing to eliminate is skipped.

    The first panel is the narrow one, so that the columns to the right of each fill whole vectors.
    """
    _require_one_matrix(matrix)
    (m, n), dtype = matrix.shape, result_type(equation, 1)[1]
    a, lanes = Numbers.copy_of(matrix, is_scalars=False), min(_PANEL, max(n, 1))
    swaps = Mutable(b, min(m, n), dtype, is_scalars=False)
    order = Mutable.copy_of(constant(b, np.arange(m, dtype=dtype)), is_scalars=False)
    narrow = (n - 1) % lanes + 1

    def pivot_on(k: Index) -> None:
        def compare(i: Index, best: Node, place: Node) -> Nodes:
            own = numbers.size(b, a[i * n + k])
            wins = b.op("gt", own, best)
            return [b.select(wins, own, best), b.select(wins, b.of_index(i), place)]

        place = b.repeat(k + 1, m, compare, [numbers.size(b, a[k * n + k]), b.of_index(k)])[1]
        p, swaps[k] = b.index(place), b.convert(place, dtype)
        order[k], order[p] = order[p], order[k]

        def exchange(j: Index) -> None:
            a[k * n + j], a[p * n + j] = a[p * n + j], a[k * n + j]

        def exchange_rows() -> None:
            exchange(run_from(0, narrow))
            b.repeat(narrow, n, lambda j: exchange(run_from(j, lanes)), step=lanes)

        b.branch(b.op("ne", place, b.of_index(k)), exchange_rows)

    def panel(stop: Index) -> None:
        first = b.index(b.op("max", b.of_index(stop - lanes), 0))
        last, run = b.op("min", b.of_index(stop), m), run_from(first, lanes)

        def within(k: Index) -> None:
            pivot_on(k)
            columns, pivot, row = b.of_index(run), a[k * n + k], a[k * n + run]
            is_own, is_later = (b.op(name, columns, b.of_index(k)) for name in ("eq", "gt"))
            is_later = b.op("and", is_later, b.op("lt", columns, b.of_index(stop)))

            def eliminate(i: Index) -> None:
                old, factor = a[i * n + run], numbers.over(b, a[i * n + k], pivot)
                new = _where(b, is_later, numbers.minus(b, old, numbers.times(b, factor, row)), old)
                a[i * n + run] = _where(b, is_own, factor, new)

            def unless_zero(i: Index) -> None:
                b.branch(b.op("ne", numbers.size(b, a[i * n + k]), 0), lambda: eliminate(i))

            b.repeat(k + 1, m, unless_zero)

        def beside(i: Index) -> None:
            # A column that does not count has a factor of zero, for the panel's first row.
            end, factors, rows = b.op("min", last, b.of_index(i)), [], []
            for k in (first + k for k in range(lanes)):
                counts = b.op("lt", b.of_index(k), end)
                factors.append(_where(b, counts, a[i * n + k], a.zero))
                rows.append(b.index(b.mul(b.select(counts, b.of_index(k), b.of_index(first)), n)))

            def subtract(j: Index) -> None:
                total = a[run_from(i * n + j, lanes)]
                for factor, row in zip(factors, rows):
                    removed = numbers.times(b, factor, a[run_from(row + j, lanes)])
                    total = numbers.minus(b, total, removed)
                a[run_from(i * n + j, lanes)] = total

            size = joined_by(b, "add", [numbers.size(b, factor) for factor in factors])
            b.branch(b.op("ne", size, 0), lambda: b.repeat(stop, n, subtract, step=lanes))

        b.repeat(first, b.index(last), within)
        if n > lanes:
            b.repeat(first + 1, m, beside)

    if m and n:
        b.repeat(narrow, n + 1, panel, step=lanes)
    return [a.done((m, n)), swaps.done((min(m, n),)), order.done((m,))]


@rule("triangular_solve")
def _substitute(b: Builder, equation: JaxprEqn, matrix: Value, right: Value) -> Value:
    _require_one_matrix(matrix)
    params, n, shape = equation.params, matrix.shape[0], right.shape
    unrolls = b.writes_out and n <= MOST_DIFFERENTIATED
    matrix, x = by_parts(computed, matrix), Numbers.copy_of(right, is_scalars=unrolls)
    is_left = params["left_side"]
    is_transposed = params["transpose_a"] == is_left
    is_forward = params["lower"] != is_transposed
    lanes, parts = 1 if b.writes_out else _BLOCK, len(x.parts)

    def entry(i: Index, j: Index) -> Number:
        real, *imag = number_at(matrix, (j, i) if is_transposed else (i, j))
        return real, *(b.op("neg", part) if params["conjugate_a"] else part for part in imag)

    def line(other: Index) -> None:
        def place(i: Index) -> Index:
            return flat((i, other) if is_left else (other, i), shape)

        def known_terms(done: Index, first: Index, count: int) -> list[Number]:
            """For each row of a block, summed. The lanes follow the matrix through memory."""

            def add(turn: Index, *totals: Node) -> Any:
                j = turn if is_forward else n - lanes - turn
                pairs = [(run_from(first, count), j + k) for k in range(lanes)]
                if not is_transposed:
                    pairs = [(first + k, run_from(j, lanes)) for k in range(count)]
                terms = [numbers.times(b, entry(i, j), x[place(j)]) for i, j in pairs]
                return numbers.plus(b, totals, [part for term in terms for part in term])

            width, sums = (count, lanes) if is_transposed else (lanes, count)
            start = [b.splat(zero, width) for zero in x.zero] * sums
            totals = b.repeat(0, done, add, start, step=lanes, unrolls=unrolls)

            def total(k: int, own: Nodes) -> Node:
                if is_transposed:
                    return b.lane(joined_by(b, "add", own), k)
                return joined_by(b, "add", [b.lane(own[k], lane) for lane in range(lanes)])

            return [[total(k, totals[part::parts]) for part in range(parts)] for k in range(count)]

        def block(done: Index, count: int = lanes) -> None:
            first, found = done if is_forward else n - count - done, {}
            sums = known_terms(done, first, count)
            for k in range(count) if is_forward else reversed(range(count)):
                i = first + k
                rest = numbers.minus(b, x[place(i)], sums[k])
                for j, own in found.items():
                    rest = numbers.minus(b, rest, numbers.times(b, entry(i, first + j), own))
                found[k] = rest if params["unit_diagonal"] else numbers.over(b, rest, entry(i, i))
            # As one vector, or else the next block would wait to load it.
            columns = zip(*(found[k] for k in range(count)))
            x[place(run_from(first, count))] = [b.pack(v) if count > 1 else v[0] for v in columns]

        b.repeat(0, n - n % lanes, block, step=lanes, unrolls=unrolls)
        if n % lanes:
            block(n - n % lanes, n % lanes)

    b.repeat(0, shape[is_left], line, unrolls=unrolls)
    return x.done(shape)
