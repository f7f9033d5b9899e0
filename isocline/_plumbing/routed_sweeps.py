"""First derivatives of a routed program, each as one routed program of its own.

The two routes keep different tapes, and the route is known only when a program is lowered. So no
tape passes between calls: a reverse sweep first solves again.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from ..native.arrays import Value
from ..native.builder import Builder
from ..native.jaxprs import traced
from ..native.translation import translate
from .derivatives import Indices, Leaves, Sweeps, differentiable, pulled, pushed
from .kernels import closure_of, for_compiled_derivatives, kernel
from .programs import Program
from .routes import Reporter, routed


class Check(NamedTuple):
    """What is done to derivatives outside their program, since it may call the host."""

    apply: Callable[[Leaves, Leaves, Array], Leaves]  # to them, what they came from, and a result
    place: int  # of that result


def routed_with_derivatives(
    program: Program,
    operands: Sequence[Array],
    reporter: Reporter,
    against_batches: str | None,
    constant: Collection[int],
    check: Check | None,
) -> tuple[Leaves, Array]:
    """As `routed`. The results at the places in `constant` have no derivative."""
    types = enumerate(program.result_types)
    moving = [i for i, own in types if own.dtype.kind in "fc" and i not in constant]
    sweeps = _RoutedSweeps(program, reporter, against_batches, moving, check)
    outputs, (results, number) = differentiable(sweeps, list(operands))
    for i, output in zip(moving, outputs):
        results[i] = output
    return results, number


@dataclasses.dataclass(eq=False)
class _RoutedSweeps(Sweeps):
    """Its tape is the result that the `check` reads."""

    program: Program
    reporter: Reporter
    against_batches: str | None
    moving: list[int]
    check: Check | None

    def run(self, x: Leaves) -> tuple[Leaves, Any]:
        results, number = routed(self.program, x, self.reporter, self.against_batches)
        others = [None if i in self.moving else result for i, result in enumerate(results)]
        return [results[i] for i in self.moving], (others, number)

    def record(self, x: Leaves) -> tuple[Leaves, Any, Any]:
        outputs, extras = self.run(x)
        return outputs, extras, self.check and extras[0][self.check.place]

    def tape(self, x: Leaves, earlier: Any) -> Any:
        return earlier

    def jvp(self, x: Leaves, tape: Any, moved: Indices, tangents: Leaves) -> Leaves:
        types = [self.program.result_types[i] for i in self.moving]
        results = self._routed(lambda f, *xs: pushed(f, moved, *xs), types, [*x, *tangents])
        return self.check.apply(results, tangents, tape) if self.check else results

    def vjp(self, x: Leaves, tape: Any, cotangents: Leaves, wanted: Indices) -> Leaves:
        types, count = [jax.typeof(x[i]) for i in wanted], len(x)
        operands = [*x, *cotangents]
        results = self._routed(lambda f, *xs: pulled(f, count, wanted, *xs), types, operands)
        return self.check.apply(results, cotangents, tape) if self.check else results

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
