"""First derivatives of a routed program, each as one routed program of its own.

The two routes keep different tapes, and the route is known only when a program is lowered. So no
tape passes between calls: a reverse sweep first solves again.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array

from ..native.arrays import Value
from ..native.builder import Builder
from ..native.jaxprs import traced
from ..native.translation import translate
from .derivatives import Indices, Leaves, TapelessSweeps, differentiable, pulled, pushed
from .kernels import closure_of, for_compiled_derivatives, kernel
from .programs import Program
from .routes import Reporter, routed


def routed_with_derivatives(
    program: Program,
    operands: Sequence[Array],
    reporter: Reporter,
    against_batches: str | None,
    constant: Collection[int],
) -> tuple[Leaves, Array]:
    """As `routed`. The results at the places in `constant` have no derivative."""
    types = enumerate(program.result_types)
    moving = [i for i, own in types if own.dtype.kind in "fc" and i not in constant]
    sweeps = _RoutedSweeps(program, reporter, against_batches, moving)
    outputs, (results, number) = differentiable(sweeps, list(operands))
    for i, output in zip(moving, outputs):
        results[i] = output
    return results, number


class _RoutedSweeps(TapelessSweeps):
    def __init__(
        self, program: Program, reporter: Reporter, against_batches: str | None, moving: list[int]
    ):
        self.program, self.reporter = program, reporter
        self.against_batches, self.moving = against_batches, moving

    def run(self, x: Leaves) -> tuple[Leaves, Any]:
        results, number = routed(self.program, x, self.reporter, self.against_batches)
        others = [None if i in self.moving else result for i, result in enumerate(results)]
        return [results[i] for i in self.moving], (others, number)

    def jvp(self, x: Leaves, tape: None, moved: Indices, tangents: Leaves) -> Leaves:
        types = [self.program.result_types[i] for i in self.moving]
        return self._routed(lambda f, *xs: pushed(f, moved, *xs), types, [*x, *tangents])

    def vjp(self, x: Leaves, tape: None, cotangents: Leaves, wanted: Indices) -> Leaves:
        types, count = [jax.typeof(x[i]) for i in wanted], len(x)
        return self._routed(lambda f, *xs: pulled(f, count, wanted, *xs), types, [*x, *cotangents])

    def _routed(self, sweep: Callable[..., Leaves], types: list, operands: Leaves) -> Leaves:
        given, types = list(map(jax.typeof, operands)), [own.strip_weak_type() for own in types]

        def through(program: Program, *xs: Array) -> Leaves:
            def function(x: Leaves) -> Leaves:
                results = program(*x)
                return [results[i] for i in self.moving]

            return sweep(function, *xs)

        def compute(b: Builder, *values: Value) -> list[Value]:
            compiled = functools.partial(through, for_compiled_derivatives(self.program))
            return translate(b, traced(compiled, given), values)

        on_xla = functools.partial(through, self.program)
        program, own, _ = closure_of(lambda: kernel(compute, types, *operands, on_xla=on_xla))
        return routed(program, own, self.reporter.lenient(), self.against_batches)[0]
