"""Loops, branches and calls that pass whole arrays."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .arrays import (
    Array,
    Complex,
    Constant,
    Stored,
    Value,
    constant,
    copy_into,
    from_nodes,
    in_memory,
    is_small,
    parts_of,
    regrouped,
    values_of,
)
from .builder import Builder, Nodes
from .indices import Shape
from .program import Buffer, Call, Copy, Function, Node

_LONG = 2**8  # entries; filling more with one constant, for each call, would take too long

Arrays = list[Array]
Type = tuple[Shape, np.dtype]


def type_of(array: Array) -> Type:
    return array.shape, array.dtype


class _Slots:
    """Where arrays of given types cross the border of a block: as scalars, or in buffers."""

    def __init__(self, b: Builder, types: Sequence[Type]):
        self.b, self.types = b, types
        self.buffers = [
            None if is_small(b, shape) else Buffer(dtype, math.prod(shape))
            for shape, dtype in types
        ]

    def put(self, arrays: Sequence[Array]) -> Nodes:
        """Fills the buffers, and returns the scalars."""
        nodes, copies = [], []
        for array, buffer in zip(arrays, self.buffers, strict=True):
            if buffer is None:
                nodes += array.nodes()
            elif not (isinstance(array, Stored) and array.buffer is buffer):
                # By way of a second buffer, since other arrays may still read the first.
                copies.append(Copy(buffer, spare := Buffer(array.dtype, array.size)))
                copy_into(spare, array)
        for copy in copies:
            self.b.emit(copy)
        return nodes

    def get(self, nodes: Nodes) -> Arrays:
        rest = iter(nodes)
        return [
            from_nodes(self.b, [next(rest) for _ in range(math.prod(shape))], shape, dtype)
            if buffer is None
            else Stored(self.b, buffer, shape)
            for (shape, dtype), buffer in zip(self.types, self.buffers)
        ]


def loop(
    b: Builder, start: Arrays, test: Callable[[Arrays], Node], body: Callable[[Arrays], Arrays]
) -> Arrays:
    slots = _Slots(b, list(map(type_of, start)))
    ends = b.loop(
        slots.put(start),
        lambda nodes: test(slots.get(nodes)),
        lambda nodes: slots.put(body(slots.get(nodes))),
    )
    return slots.get(ends)


def branch(
    b: Builder,
    test: Node,
    if_true: Callable[[], Arrays],
    if_false: Callable[[], Arrays],
    types: Sequence[Type],
) -> Arrays:
    if test.op == "constant":
        return if_true() if test.value else if_false()
    slots = _Slots(b, types)
    return slots.get(b.branch(test, lambda: slots.put(if_true()), lambda: slots.put(if_false())))


def function_of(
    b: Builder, types: Sequence[Type], body: Callable[..., Sequence[Array]]
) -> tuple[Function, list[Shape]]:
    """Writes `body(b, *inputs)` into the new builder `b`. Returns the shapes of its results too."""
    inputs = [Buffer(dtype, math.prod(shape), "input") for shape, dtype in types]
    results = body(b, *(Stored(b, buffer, shape) for buffer, (shape, _) in zip(inputs, types)))
    outputs = [Buffer(result.dtype, result.size, "output") for result in results]
    for buffer, result in zip(outputs, results):
        copy_into(buffer, result)
    return Function(inputs, outputs, b.body), [result.shape for result in results]


def call(b: Builder, function: Function, shapes: list[Shape], inputs: Sequence[Array]) -> Arrays:
    outputs = [Buffer(buffer.dtype, buffer.size) for buffer in function.outputs]
    b.emit(Call(function, list(map(in_memory, inputs)), outputs))
    return [Stored(b, buffer, shape) for buffer, shape in zip(outputs, shapes)]


def outlined(
    b: Builder, key: object, body: Callable[..., Sequence[Array]], operands: Sequence[Array]
) -> Arrays:
    """`body(b, *operands)` as a function, of which a program has one for each `key`.

    Constant operands are part of the function, so that their zeros are seen.
    """
    if b.writes_out:
        return list(body(b, *operands))
    known = [values_of(x) if isinstance(x, Constant) or x.size > _LONG else None for x in operands]
    passed = [x for x, values in zip(operands, known) if values is None]
    key = key, *map(_identity, operands, known)

    def specialised(b: Builder, *inputs: Array) -> Sequence[Array]:
        rest = iter(inputs)
        return body(b, *(next(rest) if own is None else constant(b, own) for own in known))

    if key not in b.functions:
        types = list(map(type_of, passed))
        b.functions[key] = *function_of(Builder(b.functions), types, specialised), known
    function, shapes, _ = b.functions[key]
    return call(b, function, shapes, passed)


def _identity(array: Array, values: np.ndarray | None) -> object:
    if values is None:
        return type_of(array)
    return id(values) if isinstance(array, Constant) else (type_of(array), values.flat[0].tobytes())


def outlined_values(
    b: Builder, key: object, compute: Callable[..., Sequence[Value]], operands: Sequence[Value]
) -> list[Value]:
    """`outlined`, for operands and results that may be complex."""
    flags = tuple(isinstance(x, Complex) for x in operands)

    def body(inner: Builder, *parts: Array) -> Arrays:
        results = compute(inner, *regrouped(parts, flags))
        b.functions["results", key, flags] = [isinstance(x, Complex) for x in results]
        return parts_of(results)

    parts = outlined(b, (key, flags), body, parts_of(operands))
    return regrouped(parts, b.functions["results", key, flags])
