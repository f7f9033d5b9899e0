"""The sparse product, elimination and substitution of the compiled route, real or complex.

Each is a loop over tables of indices. For a small matrix the same loop is unrolled, the tables fold
away, and the numbers stay in registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from ..._plumbing.kernels import kernel
from ...native import flow, numbers
from ...native.arrays import Complex, Mutable, Value
from ...native.builder import Builder
from ...native.indices import Index
from ...native.numbers import Numbers, number_at
from ...native.program import Buffer, Node
from ...native.translation import real_dtype
from .ordering import Elimination, Pattern

# In multiplications. Unrolled code is about twice as fast, but LLVM takes 0.1 ms for each.
_MOST_UNROLLED = 600
_MOST_INLINED = 32  # entries; a call would take as long as their arithmetic


def _table(b: Builder, indices: np.ndarray) -> Callable[[Index], Index]:
    data = np.ascontiguousarray(indices, np.int32)
    buffer = Buffer(data.dtype, data.size, "constant", data)
    return lambda k: int(data[k]) if isinstance(k, int) else b.index(b.load(buffer, k))


def _unrolls(multiplications: int, values: Value) -> bool:
    return multiplications * (4 if isinstance(values, Complex) else 1) <= _MOST_UNROLLED


def _call(
    write: Callable,
    settings: tuple,
    size: int,
    *operands: Array,
    transposed: Callable | None = None,
) -> Array:
    """A vector from `write(b, *settings, *operands)`, of which a program holds one copy."""

    def compute(b: Builder, *values: Value) -> list[Value]:
        if operands[0].size <= _MOST_INLINED:
            return [write(b, *settings, *values)]
        key = write, *settings
        return flow.outlined_values(b, key, lambda b, *xs: [write(b, *settings, *xs)], values)

    dtype = np.result_type(*(x.dtype for x in operands))
    return kernel(
        compute, [jax.ShapeDtypeStruct((size,), dtype)], *operands, transposed=transposed
    )[0]


def multiply(pattern: Pattern, values: Array, vector: Array) -> Array:
    def transposed(values: Array, left: Array) -> Array:
        terms = values * left[pattern.rows]
        return jax.ops.segment_sum(terms, pattern.columns, pattern.size)

    if len(pattern.rows) == pattern.size**2 > _MOST_UNROLLED:
        return (values.reshape(pattern.size, pattern.size) * vector).sum(axis=1)
    return _call(_multiply, (pattern,), pattern.size, values, vector, transposed=transposed)


def _multiply(b: Builder, pattern: Pattern, values: Value, vector: Value) -> Value:
    unrolls = _unrolls(len(pattern.columns), values)
    starts, columns = _table(b, pattern.starts), _table(b, pattern.columns)
    result = Numbers.like(values if isinstance(values, Complex) else vector, pattern.size, unrolls)

    def add(k: Index, *total: Node) -> Any:
        term = numbers.times(b, number_at(values, (k,)), number_at(vector, (columns(k),)))
        return numbers.plus(b, total, term)

    def row(i: Index) -> None:
        result[i] = b.repeat(starts(i), starts(i + 1), add, result.zero, unrolls=unrolls)

    b.repeat(0, pattern.size, row, unrolls=unrolls)
    return result.done((pattern.size,))


def eliminate(elimination: Elimination, values: Array) -> Array:
    """L, the reciprocals of the pivots, and U, in the order of the schedule."""
    return _call(_eliminate, (elimination,), len(elimination.places), values)


def _eliminate(b: Builder, plan: Elimination, values: Value) -> Value:
    """Row by row, through a dense copy of the row: Duff, Erisman & Reid, Direct Methods for Sparse
    Matrices.
    """
    n, count = len(plan.rows), len(plan.places)
    unrolls = _unrolls(plan.operations + count - n, values)
    starts, diagonals, places, slots, schedule = (
        _table(b, own)
        for own in (plan.starts, plan.diagonals, plan.places, plan.slots, plan.schedule)
    )
    lu, dense, result = (Numbers.like(values, size, unrolls) for size in (count, n, count))
    each = functools.partial(b.repeat, unrolls=unrolls)

    def row(i: Index) -> None:
        first, diagonal, last = starts(i), diagonals(i), starts(i + 1)

        def subtract_earlier(entry: Index) -> None:
            k = places(entry)
            own, pivot = dense[k], diagonals(k)

            def subtract(other: Index) -> None:
                j = places(other)
                dense[j] = numbers.minus(b, dense[j], numbers.times(b, own, lu[other]))

            lu[entry] = numbers.times(b, own, lu[pivot])
            each(pivot + 1, starts(k + 1), subtract)

        each(first, last, lambda k: dense.__setitem__(places(k), lu[k]))
        each(first, diagonal, subtract_earlier)
        inverse = lu[diagonal] = numbers.reciprocal(b, dense[i])
        each(
            diagonal + 1,
            last,
            lambda k: lu.__setitem__(k, numbers.times(b, dense[places(k)], inverse)),
        )

    each(0, count, lambda k: lu.__setitem__(k, lu.zero))
    each(0, len(plan.slots), lambda k: lu.__setitem__(slots(k), number_at(values, (k,))))
    each(0, n, row)
    each(0, count, lambda k: result.__setitem__(k, lu[schedule(k)]))
    return result.done((count,))


def substitute(elimination: Elimination, factors: Array, right: Array, transposed: bool) -> Array:
    other = functools.partial(substitute, elimination, transposed=not transposed)
    settings = elimination, transposed
    return _call(_substitute, settings, len(right), factors, right, transposed=other)


def _substitute(
    b: Builder, plan: Elimination, transposed: bool, factors: Value, right: Value
) -> Value:
    n, below = len(plan.rows), len(plan.lower.targets)
    unrolls = _unrolls(len(plan.places), factors)
    x, result = (Numbers.like(factors, n, unrolls) for _ in range(2))
    each = functools.partial(b.repeat, unrolls=unrolls)
    sweeps, orders = [(plan.lower, 0), (plan.upper, below + n)], [plan.rows, plan.columns]
    if transposed:
        sweeps, orders = sweeps[::-1], orders[::-1]
    given, wanted = (_table(b, order) for order in orders)

    def sweep(own: Any, first: int) -> None:
        count, (targets, sources) = len(own.targets), (_table(b, table) for table in own)

        def step(turn: Index) -> None:
            k = count - 1 - turn if transposed else turn
            i, j = (sources(k), targets(k)) if transposed else (targets(k), sources(k))
            x[i] = numbers.minus(b, x[i], numbers.times(b, number_at(factors, (first + k,)), x[j]))

        each(0, count, step)

    each(0, n, lambda i: x.__setitem__(i, number_at(right, (given(i),))))
    sweep(*sweeps[0])
    each(0, n, lambda i: x.__setitem__(i, numbers.times(b, x[i], number_at(factors, (below + i,)))))
    sweep(*sweeps[1])
    each(0, n, lambda i: result.__setitem__(wanted(i), x[i]))
    return result.done((n,))


def unwritten(like: Any, model: Array) -> list[Array]:
    """Arrays with the types of `like`, whose contents are never read. They cost no time."""

    def compute(b: Builder, _: Value) -> list[Value]:
        return [
            numbers.value_of(
                [
                    Mutable(b, own.size, real_dtype(own.dtype), is_scalars=False).done(own.shape)
                    for _ in range(1 + (own.dtype.kind == "c"))
                ]
            )
            for own in like
        ]

    return kernel(compute, like, model)
