"""What the results of all analyses share: a code, its explanation, and raising."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._plumbing import call_compiled, full_precision, implicit_in
from ..errors import RESULTS, SolverError, causes, is_okay
from ..errors.diagnosis import Diagnosis, Labels, result_of, thrown
from ..errors.raising import throws
from ..linalg.core.scalars import where

Tree = TypeVar("Tree")
Result = TypeVar("Result", bound="Outcome")


class Outcome(eqx.Module):
    result: RESULTS
    _diagnosis: Diagnosis = eqx.field(repr=False)

    def explain(self) -> str:
        """The outcome in words: the cause, what to do, and the batch member."""
        return self._diagnosis.explain()

    def check(self) -> Self:
        """Raises `SolverError` if the analysis, or any in a batch, failed. Returns the result."""
        explanation = self.explain()
        if not jnp.all(is_okay(self.result)):
            raise SolverError(explanation, self.result, self)
        return self


def verdict(
    cause: ArrayLike,
    time: ArrayLike = 0,
    value: ArrayLike = 0,
    index: ArrayLike = 0,
    labels: Labels = (),
    step: ArrayLike = 0,
) -> dict[str, Any]:
    """The fields of an `Outcome`."""
    cause, *facts = jax.lax.stop_gradient(list(map(jnp.asarray, (cause, time, step, index, value))))
    diagnosis = Diagnosis(result_of(cause), cause, *facts, labels, ("analysis", "analyses"))  # pyright: ignore[reportCallIssue]
    return {"result": diagnosis.result, "_diagnosis": diagnosis}


def first_cause(*checks: tuple[Array, ArrayLike]) -> Array:
    """The cause of the first `(has_failed, cause)` that holds."""
    cause = jnp.asarray(causes.NONE)
    for has_failed, own in reversed(checks):
        cause = jnp.where(has_failed, own, cause)
    return cause


def spoilt(tree: Tree, failed: Array, is_kept: ArrayLike = False) -> Tree:
    """NaN if it `failed`, unless it `is_kept`. Its derivatives are NaN either way."""

    def spoil(leaf: Array) -> Array:
        value = where(failed & ~jnp.asarray(is_kept), jnp.nan, leaf)
        return implicit_in(lambda _, __, change: change, leaf, value, failed)

    return jax.tree.map(spoil, tree)


def analysed(function: Callable[..., Result], throw: Any, *arguments: Any) -> Result:
    """`function(*arguments)`, compiled, and checked as `throw` asks."""
    throw = throws(throw)
    outcome = call_compiled(_analysis, function, arguments)
    names = [field.name for field in dataclasses.fields(outcome) if not field.name.startswith("_")]
    if not throw:
        return outcome
    return thrown(outcome, outcome._diagnosis, lambda own: tuple(getattr(own, n) for n in names))


def _analysis(function: Callable[..., Result], arguments: tuple) -> Result:
    with full_precision():
        return function(*arguments)
