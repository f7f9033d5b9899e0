"""What all functions of time have in common, be they data or solutions."""

import abc
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

Value = TypeVar("Value")


class AbstractPath(eqx.Module, Generic[Value]):
    """A function of time from `t0` to `t1`.

    A subclass defines `evaluate`, and has `t0` and `t1` as fields or as properties.
    """

    # A type checker would take these for class variables, and reject both kinds of subclass.
    if not TYPE_CHECKING:
        t0: eqx.AbstractVar[Any]
        t1: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Value:
        """The value at `t0`, or its change from `t0` to `t1`.

        At a jump, `left` picks the limit from earlier times.
        """

    def derivative(self, t: Any, left: bool = True) -> PyTree:
        """The derivative in time. At a corner, `left` picks the limit from earlier times."""
        t = jnp.asarray(t)
        t = t if eqx.is_inexact_array(t) else t.astype(float)
        return jax.jvp(lambda t: self.evaluate(t, left=left), (t,), (jnp.ones_like(t),))[1]


class AbstractGlobalInterpolation(AbstractPath):
    """A path made of pieces that meet at the times `ts`.

    A subclass defines `evaluate`, and either has `ts` or overrides the properties `t0` and `t1`.
    """

    @property
    def t0(self) -> Any:
        """The first time."""
        return self.ts[0]  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def t1(self) -> Any:
        """The last time."""
        return self.ts[-1]  # pyright: ignore[reportAttributeAccessIssue]
