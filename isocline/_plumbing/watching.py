"""A program that shows its operations to an observer as they are lowered.

That is after dead code is dropped, the branch for the platform is picked, and composite operations
and Isocline's own have unfolded, so the observer sees what the compiler would.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from ..native import jaxprs
from .primitives import UNFOLDINGS, primitive
from .rewriting import holds_programs, with_equations, with_programs

Path = tuple[JaxprEqn, ...]  # the calls, loops and branches around an operation, and then itself


class Observer(abc.ABC):
    @abc.abstractmethod
    def wants(self, operation: JaxprEqn) -> bool:
        """Whether to `see` it."""

    @abc.abstractmethod
    def see(self, path: Path) -> bool:
        """Notes an operation, and says whether to keep it. Otherwise zeros stand in for it."""


def watched(closed: Any, observer: Observer, around: Path = ()) -> Callable[..., list]:
    """The function of `closed`, to be lowered for an accelerator or only to be looked at."""

    def inside(path: Path, program: Any) -> Any:
        return with_equations(program, lambda equation: change((*path, equation)))

    def change(path: Path) -> JaxprEqn:
        equation = path[-1]
        if holds_programs(equation):
            return with_programs(equation, lambda program: inside(path, program))
        if _unfolding(equation) or observer.wants(equation):
            return equation.replace(primitive=_watched_p, params={"watch": _Watch(path, observer)})
        return equation

    jaxpr, constants = jaxprs.opened(inside(around, closed))
    return lambda *arrays: jaxprs.evaluate(jaxpr, constants, *arrays)


def alone(operation: JaxprEqn) -> Callable[..., list]:
    """One operation, as a function of its operands."""

    def function(*operands: Any) -> list:
        results = operation.primitive.bind(*operands, **operation.params)
        return list(results) if operation.primitive.multiple_results else [results]

    return function


def _unfolding(equation: JaxprEqn) -> Callable[..., list] | None:
    if unfold := UNFOLDINGS.get(equation.primitive):
        return functools.partial(unfold, **equation.params)
    # A type that stands for several arrays can pass only through JAX's own primitives.
    is_plain = not any(var.aval.is_high for var in (*equation.invars, *equation.outvars))
    return jaxprs.expanded(equation) if jaxprs.is_composite(equation) and is_plain else None


@dataclasses.dataclass(frozen=True, eq=False)
class _Watch:
    path: Path
    observer: Observer

    def evaluate(self, *operands: Any) -> list:
        equation = self.path[-1]
        if unfold := _unfolding(equation):
            closed = jax.make_jaxpr(unfold)(*operands)
            return watched(closed, self.observer, self.path)(*operands)
        if self.observer.see(self.path):
            return alone(equation)(*operands)
        types: list = [result.aval for result in equation.outvars]
        return lax.optimization_barrier([lax.full(kind.shape, 0, kind.dtype) for kind in types])


_watched_p = primitive(
    "watched",
    lambda *operands, watch: watch.evaluate(*operands),
    lambda *_, watch: ([var.aval for var in watch.path[-1].outvars], watch.path[-1].effects),
    multiple_results=True,
    has_effects=True,
)
