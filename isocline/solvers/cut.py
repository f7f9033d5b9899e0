"""The end of a step at which components ran out, and were lifted back to zero."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import all_finite, row
from .system import System

# Of a rate, at half the amount. One that is proportional to it keeps 0.5, and its root 0.71.
_UNSLOWED = 0.75


class Cut(NamedTuple):
    system: System
    t: Array
    before: Array  # the start of the step
    y: Array  # its end, after the lift
    lift: Array

    @property
    def slope(self) -> Array:
        return self.system.field(self.t, self.y)

    @property
    def is_abrupt(self) -> Array:
        """Whether a component ran out at a rate that did not slow, which leaves a kink."""
        own = lax.stop_gradient(self)
        whole, half = (jnp.abs(own._drain(share)) for share in (1, 0.5))
        return jnp.any((own.lift > 0) & (half > _UNSLOWED * whole))

    def drained(self, change: Array) -> Array:
        """A change of the state, or rows of them, with nothing left in what ran out.

        That part is not dropped but goes where the component was draining to, so sums that the
        field conserves stay conserved.
        """
        own = lax.stop_gradient(self)
        is_cut, deepest, drain = own.lift > 0, jnp.argmax(own.lift), own._drain(1)
        rate = row(drain, deepest)
        shares = jnp.where(jnp.any(is_cut) & (rate != 0) & all_finite(drain), drain / rate, 0)
        return jnp.vectorize(
            lambda one: jnp.where(is_cut, 0, one - shares * row(one, deepest)), signature="(n)->(n)"
        )(change)

    def _drain(self, share: float) -> Array:
        """What the slope would gain if that share of what ran out were still there."""
        y = jnp.where(self.lift > 0, share * self.before, self.y)
        return self.system.field(self.t, y) - self.slope
