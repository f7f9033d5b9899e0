"""A program that shows its operations to an observer as they are lowered.

That is after dead code is dropped, the branch for the platform is picked, and Isocline's own
primitives have unfolded, so the observer sees what the compiler would.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.core
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir

from .schedules import UNFOLDINGS

Path = tuple[JaxprEqn, ...]  # the calls, loops and branches around an operation, and then itself

# These hold a program of their own, yet are one operation.
_INDIVISIBLE = ("scatter", "reduce", "select_and", "pallas")


class Observer(abc.ABC):
    @abc.abstractmethod
    def wants(self, operation: JaxprEqn) -> bool:
        """Whether to `see` it."""

    @abc.abstractmethod
    def see(self, path: Path) -> bool:
        """Notes an operation, and says whether to keep it. Otherwise zeros stand in for it."""


def watched(closed: Any, observer: Observer, around: Path = ()) -> Callable[..., list]:
    """The function of `closed`, to be lowered for an accelerator or only to be looked at."""
    jaxpr = _rewritten(closed.jaxpr, observer, around)
    return lambda *arrays: jax.core.eval_jaxpr(jaxpr, closed.consts, *arrays)


def alone(operation: JaxprEqn) -> Callable[..., list]:
    """One operation, as a function of its operands."""

    def function(*operands: Any) -> list:
        results = operation.primitive.bind(*operands, **operation.params)
        return list(results) if operation.primitive.multiple_results else [results]

    return function


def _rewritten(value: Any, observer: Observer, around: Path) -> Any:
    """`value` itself if it holds nothing to watch, so that shared calls stay shared."""
    if isinstance(value, Jaxpr):
        equations = [_rewritten_equation((*around, own), observer) for own in value.eqns]
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if type(value).__name__ == "ClosedJaxpr":  # newer versions of JAX have merged it into `Jaxpr`
        jaxpr = _rewritten(value.jaxpr, observer, around)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, tuple):
        parts = [_rewritten(part, observer, around) for part in value]
        if not _are_same(parts, value):
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def _are_same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those))


def _rewritten_equation(path: Path, observer: Observer) -> JaxprEqn:
    equation = path[-1]
    name, params = equation.primitive.name, equation.params
    if any(True for _ in jaxprs_in_params(params)) or name == "custom_linear_solve":
        if not name.startswith(_INDIVISIBLE):
            new = {key: _rewritten(value, observer, path) for key, value in params.items()}
            is_same = _are_same(new.values(), params.values())
            return equation if is_same else equation.replace(params=new)
    if equation.primitive in UNFOLDINGS or observer.wants(equation):
        return equation.replace(primitive=_watched_p, params={"watch": _Watch(path, observer)})
    return equation


@dataclasses.dataclass(frozen=True, eq=False)
class _Watch:
    path: Path
    observer: Observer

    def evaluate(self, *operands: Any) -> list:
        equation = self.path[-1]
        if unfold := UNFOLDINGS.get(equation.primitive):
            closed = jax.make_jaxpr(lambda *xs: unfold(*xs, **equation.params))(*operands)
            return watched(closed, self.observer, self.path)(*operands)
        if self.observer.see(self.path):
            return alone(equation)(*operands)
        types: list = [result.aval for result in equation.outvars]
        return lax.optimization_barrier([lax.full(kind.shape, 0, kind.dtype) for kind in types])


def _lowering(context: Any, *operands: Any, watch: _Watch) -> Any:
    return mlir.lower_fun(watch.evaluate)(context, *operands)


_watched_p = Primitive("watched")
_watched_p.multiple_results = True
_watched_p.def_effectful_abstract_eval(
    lambda *_, watch: ([var.aval for var in watch.path[-1].outvars], watch.path[-1].effects)
)
mlir.register_lowering(_watched_p, _lowering)
