"""A user's function and its derivatives, as the compiled route computes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax import Array
from jax.extend.core import Jaxpr

from ..native import flow
from ..native.arrays import Value, parts_of
from ..native.builder import Builder
from ..native.flow import outlined_values
from ..native.jacobians import Differential, Jacobian, JacobianEntries
from ..native.jaxprs import equations
from ..native.program import Function
from .derivatives import Indices, Leaves, TapelessSweeps, pulled, pushed
from .kernels import Program, kernel

_FREE_OPERATIONS = set("broadcast_in_dim convert_element_type fence reshape slice squeeze".split())
_INDEXING = ("gather", "scatter")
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

    @functools.cached_property
    def operations(self) -> int:
        names = (equation.primitive.name for equation in equations(self.program.jaxpr))
        return sum(name not in _FREE_OPERATIONS for name in names)

    @functools.cached_property
    def live_inputs(self) -> list[bool]:
        return _live_inputs(self.program.jaxpr)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.program.result_types[0].shape

    @functools.cached_property
    def _written_out(self) -> Function | None:
        """Entry by entry, if that is at hand and spares it looking indices up."""
        names = (equation.primitive.name for equation in equations(self.program.jaxpr))
        if self.jacobian is None or not any(name.startswith(_INDEXING) for name in names):
            return None
        return self.jacobian.original()

    def compute(self, b: Builder, *operands: Value) -> Sequence[Value]:
        if self._written_out is not None:
            return flow.call(b, self._written_out, [self._shape], parts_of(operands))
        if self.operations <= MOST_INLINED:
            return self.program.compute(b, *operands)
        return outlined_values(b, self, self.program.compute, operands)


def _live_inputs(jaxpr: Jaxpr) -> list[bool]:
    live = {id(var) for var in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if any(id(var) in live for var in equation.outvars):
            used = [True] * len(equation.invars)
            if equation.primitive.name == "jit":
                used = _live_inputs(equation.params["jaxpr"].jaxpr)
            live.update(id(var) for var, is_used in zip(equation.invars, used) if is_used)
    return [id(var) in live for var in jaxpr.invars]


class GraphSweeps(TapelessSweeps):
    """The derivatives of a function, or of `entries` of its Jacobian, from its scalar graph."""

    def __init__(self, form: Form, entries: JacobianEntries | None):
        self.form, self.entries = form, entries

    def run(self, x: Leaves) -> tuple[Leaves, None]:
        if self.entries is not None:
            return [evaluated(self.entries, x)], None
        program = self.form.program
        return kernel(self.form.compute, program.result_types, *x, on_xla=program), None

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
