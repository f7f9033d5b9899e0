"""Arrays while a program is translated. Each can give the node at any position.

A small one is its scalars, which end up in registers. A large one is a buffer, or a formula that
is computed inside whatever loop reads it, so that elementwise operations fuse.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .builder import Builder
from .indices import Index, Position, Shape, flat, run_from
from .program import Buffer, Copy, Node, Unsupported

# An array stays scalars up to this many entries, or that many if its rows would not fill a vector.
_MOST_SCALARS, _MOST_IN_SHORT_ROWS = 6, 36
MOST_WRITTEN_OUT = 2**16
MOST_SELECTED = 4  # a computed index picks among this many scalars without going through memory
MOST_DIFFERENTIATED = 64  # and among this many that are being differentiated
_MOST_FOLDED = 2**21
_VECTOR_BYTES = 32
DEAR = 20  # the cost of `exp`


class Array(abc.ABC):
    cost = 0  # in operations for each entry that is read

    def __init__(self, b: Builder, shape: Shape, dtype: np.dtype):
        self.b, self.shape, self.dtype = b, shape, dtype
        self.size = math.prod(shape)

    @abc.abstractmethod
    def at(self, position: Position) -> Node: ...

    def item(self) -> Node:
        """The first entry."""
        return self.at((0,) * len(self.shape))

    def nodes(self) -> list[Node]:
        return [self.at(position) for position in positions(self.shape)]


class Complex(NamedTuple):
    real: Array
    imag: Array

    @property
    def shape(self) -> Shape:
        return self.real.shape


Value = Array | Complex


class Uniform(Array):
    """One scalar at every position."""

    def __init__(self, b: Builder, node: Node, shape: Shape = ()):
        super().__init__(b, shape, node.dtype)
        self.node = node

    def at(self, position: Position) -> Node:
        return self.node


class Scalars(Array):
    def __init__(self, b: Builder, nodes: list[Node], shape: Shape, dtype: np.dtype):
        super().__init__(b, shape, dtype)
        self.entries = nodes

    def at(self, position: Position) -> Node:
        b, index = self.b, flat(position, self.shape)
        if isinstance(index, int):
            return self.entries[index]
        if not index.terms:
            return b.pack([self.entries[index.offset + k * index.step] for k in range(index.lanes)])
        if self.size <= MOST_SELECTED or any(node.is_active for node in self.entries):
            return _picked(b, self.entries, index)
        return b.load(in_memory(self), index)

    def nodes(self) -> list[Node]:
        return self.entries


class Stored(Array):
    def __init__(self, b: Builder, buffer: Buffer, shape: Shape):
        super().__init__(b, shape, buffer.dtype)
        self.buffer = buffer

    def at(self, position: Position) -> Node:
        return self.b.load(self.buffer, flat(position, self.shape))


class Constant(Array):
    """Known while compiling. An axis that was broadcast takes no memory."""

    def __init__(self, b: Builder, values: np.ndarray):
        super().__init__(b, values.shape, values.dtype)
        self.values = values
        self.compact = values[tuple(slice(None if stride else 1) for stride in values.strides)]
        self._buffer: Buffer | None = None

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            self._buffer = Buffer(self.dtype, self.compact.size, "constant", self.compact.ravel())
        return self._buffer

    def at(self, position: Position) -> Node:
        shape = self.compact.shape
        own = tuple(i if length > 1 else 0 for i, length in zip(position, shape))
        return self.b.load(self.buffer, flat(own, shape))


class Formula(Array):
    def __init__(
        self, b: Builder, at: Callable[[Position], Node], shape: Shape, dtype: np.dtype, cost: int
    ):
        super().__init__(b, shape, dtype)
        self._at, self.cost = at, cost

    def at(self, position: Position) -> Node:
        return self._at(position)


class Mutable:
    """An array that is being filled or updated, by its flat index."""

    def __init__(self, b: Builder, size: int, dtype: np.dtype, is_scalars: bool):
        self.b, self.dtype = b, dtype
        self._entries = [b.constant(0, dtype)] * size if is_scalars else []
        self._buffer = None if is_scalars else b.allocate(dtype, size)

    @classmethod
    def copy_of(cls, array: Array, is_scalars: bool) -> "Mutable":
        own = cls(array.b, array.size, array.dtype, is_scalars)
        if own._buffer is None:
            own._entries = list(array.nodes())
        else:
            copy_into(own._buffer, array)
        return own

    def __getitem__(self, index: Index) -> Node:
        if self._buffer is not None:
            return self.b.load(self._buffer, index)
        if isinstance(index, int):
            return self._entries[index]
        return _picked(self.b, self._entries, index)

    def __setitem__(self, index: Index, value: Node) -> None:
        b = self.b
        if self._buffer is not None:
            b.store(self._buffer, index, value)
        elif isinstance(index, int):
            self._entries[index] = value
        else:
            place = b.of_index(index)
            for i, old in enumerate(self._entries):
                self._entries[i] = b.select(b.op("eq", place, i), value, old)

    def write(self, array: Array, index_of: Callable[[Position], Index]) -> None:
        """Puts each entry of `array` at the index for its position."""

        def put(position: Position) -> None:
            self[index_of(position)] = array.at(position)

        if self._buffer is None or isinstance(array, Scalars):
            for position in positions(array.shape):
                put(position)
        else:
            for_each(self.b, array.shape, put, vector_lanes(self.dtype, array.cost))

    def done(self, shape: Shape) -> Array:
        if self._buffer is None:
            return from_nodes(self.b, self._entries, shape, self.dtype)
        self._buffer.is_filled = True
        return Stored(self.b, self._buffer, shape)


def _picked(b: Builder, nodes: list[Node], index: Index) -> Node:
    if len(nodes) > MOST_DIFFERENTIATED:
        raise Unsupported("the state is read at an index that is not known while compiling")
    place, picked = b.of_index(index), nodes[0]
    for i, node in enumerate(nodes[1:], 1):
        picked = b.select(b.op("eq", place, i), node, picked)
    return picked


def positions(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def vector_lanes(dtype: np.dtype, cost: int = 0) -> int:
    """A dear formula mostly waits for its own results, so it takes twice as many."""
    return _VECTOR_BYTES // max(dtype.itemsize, 4) * (2 if cost >= DEAR else 1)


def is_small(b: Builder, shape: Shape) -> bool:
    """Whether an array of this shape is kept as scalars."""
    size = math.prod(shape)
    if b.writes_out:
        return size <= MOST_WRITTEN_OUT
    return size <= _MOST_SCALARS or (size <= _MOST_IN_SHORT_ROWS and shape[-1] <= _MOST_SCALARS)


def for_each(b: Builder, shape: Shape, body: Callable[[Position], None], lanes: int = 1) -> None:
    """Loops over all positions, with so many `lanes` of the last axis at once."""

    def inside(outer: Position) -> None:
        length = shape[len(outer)]
        if len(outer) < len(shape) - 1:
            b.repeat(0, length, lambda i: inside((*outer, i)))
            return
        whole = length - length % lanes
        unrolls = whole <= 2 * lanes and len(shape) == 1
        b.repeat(
            0, whole, lambda i: body((*outer, run_from(i, lanes))), step=lanes, unrolls=unrolls
        )
        if whole < length:
            body((*outer, run_from(whole, length - whole)))

    if 0 not in shape:
        inside(()) if shape else body(())


def from_nodes(b: Builder, nodes: list[Node], shape: Shape, dtype: np.dtype) -> Array:
    if len(nodes) == 1:
        return Uniform(b, nodes[0], shape)
    if all(node.op == "constant" for node in nodes):
        return constant(b, np.array([node.value for node in nodes], dtype).reshape(shape))
    return Scalars(b, nodes, shape, dtype)


def constant(b: Builder, values: np.ndarray) -> Array:
    if values.size == 1 or (values.size and not any(values.strides)):
        return Uniform(b, b.constant(values.flat[0], values.dtype), values.shape)
    return Constant(b, values)


def values_of(array: Array) -> np.ndarray | None:
    """Its numbers, if they are known while compiling."""
    if isinstance(array, Uniform) and array.node.op == "constant":
        return np.broadcast_to(array.node.value, array.shape)
    return array.values if isinstance(array, Constant) else None


def computed(array: Array, lanes: int | None = None) -> Array:
    """The same array, whose entries now cost nothing to read."""
    return detached(array, lanes) if array.cost else array


def detached(array: Array, lanes: int | None = None) -> Array:
    """The same array, which no longer reads others. Those can then be updated in place."""
    if not isinstance(array, Formula):
        return array
    if is_small(array.b, array.shape):
        return from_nodes(array.b, array.nodes(), array.shape, array.dtype)
    return Stored(array.b, _filled(array, lanes), array.shape)


def _filled(array: Array, lanes: int | None = None) -> Buffer:
    b, shape = array.b, array.shape
    buffer = b.allocate(array.dtype, array.size)
    if isinstance(array, Scalars) or (isinstance(array, Formula) and array.size <= _MOST_SCALARS):
        for index, node in enumerate(array.nodes()):
            b.store(buffer, index, node)
    else:
        # One long loop serves short rows better, and a uniform array does not mind its shape.
        shape = (array.size,) if isinstance(array, Uniform) else shape
        lanes = lanes or vector_lanes(array.dtype, array.cost)
        for_each(b, shape, lambda at: b.store(buffer, flat(at, shape), array.at(at)), lanes)
    buffer.is_filled = True
    return buffer


def in_memory(array: Array) -> Buffer:
    """A buffer that holds the array in row-major order. It must not be written to."""
    if isinstance(array, Stored):
        return array.buffer
    if isinstance(array, Constant) and array.compact.size == array.size:
        return array.buffer
    return array.b.once(array, lambda: _filled(array))


def copy_into(buffer: Buffer, array: Array) -> None:
    """The copy is dropped later if the two can share their memory."""
    is_held = isinstance(array, Stored | Constant)
    array.b.emit(Copy(buffer, in_memory(array) if is_held else _filled(array)))


def view(array: Array, shape: Shape, source: Callable[[Position], Position]) -> Array:
    """The array whose entry at each position is that of `array` at `source(position)`."""
    b = array.b
    if isinstance(array, Uniform):
        return Uniform(b, array.node, shape)
    if math.prod(shape) == 1:
        return Uniform(b, array.at(source((0,) * len(shape))), shape)
    if math.prod(shape) > array.size:
        array = computed(array)
    seen = Formula(b, lambda position: array.at(source(position)), shape, array.dtype, array.cost)
    if isinstance(array, Scalars) and (seen.size <= array.size or is_small(b, shape)):
        return from_nodes(b, seen.nodes(), shape, array.dtype)
    return seen


def broadcast(array: Array, shape: Shape, axes: Sequence[int]) -> Array:
    """Its axes become `axes` of the result."""
    if array.shape == shape:
        return array
    if array.size == 1:
        return Uniform(array.b, array.item(), shape)
    if isinstance(array, Constant):
        lengths = dict(zip(axes, array.shape))
        spread = array.values.reshape([lengths.get(axis, 1) for axis in range(len(shape))])
        return Constant(array.b, np.broadcast_to(spread, shape))
    kept = [axis if length > 1 else None for axis, length in zip(axes, array.shape)]
    return view(array, shape, lambda at: tuple(0 if axis is None else at[axis] for axis in kept))


def reshaped(array: Array, shape: Shape) -> Array:
    b = array.b
    if array.shape == shape:
        return array
    if isinstance(array, Uniform):
        return Uniform(b, array.node, shape)
    if isinstance(array, Constant):
        return Constant(b, array.values.reshape(shape))
    if isinstance(array, Formula):
        if [n for n in shape if n != 1] == [n for n in array.shape if n != 1]:

            def source(position: Position) -> Position:
                moving = (i for i, length in zip(position, shape) if length != 1)
                return tuple(0 if length == 1 else next(moving) for length in array.shape)

            return view(array, shape, source)
        if is_small(b, shape):
            return from_nodes(b, array.nodes(), shape, array.dtype)
    if isinstance(array, Scalars):
        return Scalars(b, array.entries, shape, array.dtype)
    return Stored(b, in_memory(array), shape)


def mapped(
    function: Callable[..., Node],
    operands: Sequence[Array],
    shape: Shape,
    dtype: np.dtype,
    cost: int = 1,
) -> Array:
    """`function` of the entries at each position. Axes of length one are broadcast."""
    b = operands[0].b
    if all(x.size == 1 or isinstance(x, Uniform) for x in operands):
        return Uniform(b, function(*(x.item() for x in operands)), shape)
    if math.prod(shape) <= _MOST_FOLDED and all(values_of(x) is not None for x in operands):
        tables: Any = (
            b.constant(x.compact, x.dtype) if isinstance(x, Constant) else x.item()
            for x in operands
        )
        return constant(b, np.broadcast_to(function(*tables).value, shape))
    spread = [broadcast(x, shape, range(len(x.shape))) for x in operands]
    cost += sum(x.cost for x in set(spread))
    return Formula(b, lambda at: function(*(x.at(at) for x in spread)), shape, dtype, cost)


def parts_of(values: Sequence[Value]) -> list[Array]:
    """The real arrays that the values consist of."""
    return [part for value in values for part in (value if isinstance(value, Complex) else [value])]


def regrouped(parts: Sequence[Array], are_complex: Sequence[bool]) -> list[Value]:
    rest = iter(parts)
    return [Complex(next(rest), next(rest)) if flag else next(rest) for flag in are_complex]
