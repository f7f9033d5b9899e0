"""A user's function and its derivatives, as the compiled route computes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from ..native import flow
from ..native.arrays import Value, parts_of
from ..native.builder import Builder
from ..native.flow import outlined_values
from ..native.jacobians import Differential, Jacobian, JacobianEntries
from ..native.program import Function
from .derivatives import Indices, Leaves, TapelessSweeps, pulled, pushed
from .kernels import kernel
from .programs import Program

MOST_INLINED = 30  # operations; on the compiled route a longer function is called


class Form:
    """What has been worked out about a program."""

    def __init__(self, program: Program, places: list[int], structure: Any):
        self.program, self._places, self.structure = program, places, structure
        self.jacobian: Jacobian | None = None
        self.differential = functools.cache(
            functools.partial(Differential, program.compute, program.variables)
        )

    def operands(self, constants: list, arguments: tuple) -> list[Array]:
        return [*(constants[i] for i in self._places), *jax.tree.leaves(arguments)]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.program.result_types[0].shape

    @functools.cached_property
    def _written_out(self) -> Function | None:
        """Entry by entry, if that is at hand and spares it indices, or powers that fold away."""
        if self.jacobian is None:
            return None
        is_shorter = self.jacobian.operations < self.program.workload().powers
        return self.jacobian.original() if is_shorter or self.program.looks_up_indices else None

    def compute(self, b: Builder, *operands: Value) -> Sequence[Value]:
        if self._written_out is not None:
            return flow.call(b, self._written_out, [self._shape], parts_of(operands))
        if self.program.operations <= MOST_INLINED:
            return self.program.compute(b, *operands)
        return outlined_values(b, self, self.program.compute, operands)

    def call(self, operands: Leaves) -> Leaves:
        return kernel(self.compute, self.program.result_types, *operands, on_xla=self.program)


class GraphSweeps(TapelessSweeps):
    """The derivatives of a function, or of `entries` of its Jacobian, from its scalar graph."""

    def __init__(self, form: Form, entries: JacobianEntries | None):
        self.form, self.entries = form, entries

    def run(self, x: Leaves) -> tuple[Leaves, None]:
        return self.form.call(x) if self.entries is None else [evaluated(self.entries, x)], None

    def jvp(self, x: Leaves, tape: None, moved: Indices, tangents: Leaves) -> Leaves:
        return _called(
            lambda: self.form.differential(moved, self.entries).forward,
            list(map(jax.typeof, self.run(x)[0])),
            [*x, *tangents],
            None if self.entries else functools.partial(pushed, self._by_jax, moved),
        )

    def vjp(self, x: Leaves, tape: None, cotangents: Leaves, wanted: Indices) -> Leaves:
        return _called(
            lambda: self.form.differential(wanted, self.entries).reverse,
            [jax.typeof(x[i]).strip_weak_type() for i in wanted],
            [*x, *cotangents],
            None if self.entries else functools.partial(pulled, self._by_jax, len(x), wanted),
        )

    def _by_jax(self, x: Leaves) -> Leaves:
        return self.form.program(*x)


def evaluated(entries: JacobianEntries, operands: Leaves) -> Array:
    types = [jax.ShapeDtypeStruct((own.size,), own.dtype) for own in entries.outputs]
    return _called(lambda: entries, types, operands, None)[0]


def _called(
    function: Callable[[], Function], types: list, operands: Leaves, on_xla: Callable | None
) -> Leaves:
    """The `function` is built only if the compiled program needs it."""

    def compute(b: Builder, *values: Value) -> list:
        return flow.call(b, function(), [own.shape for own in types], parts_of(values))

    return kernel(compute, types, *operands, on_xla=on_xla)
