"""The end of a step at which components ran out, and were lifted back to zero."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import all_finite, linear_solve, row, vary_like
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
    def has_run_out(self) -> Array:
        """The components that had something left, but for those lost in the others' rounding."""
        least = float(jnp.finfo(self.lift.dtype).eps) * jnp.max(self.lift)
        return (self.lift > least) & (self.before > 0)

    @property
    def is_abrupt(self) -> Array:
        """Whether a component ran out at a rate that did not slow, which leaves a kink."""
        own = lax.stop_gradient(self)
        whole, half = (jnp.abs(own._drain(share)) for share in (1, 0.5))
        return jnp.any((own.lift > 0) & (half > _UNSLOWED * whole))

    def drained(self, change: Array) -> Array:
        """A change of the state, or rows of them, with nothing left in what ran out.

        That part is not dropped but goes where the component was draining to, so sums that the
        field conserves stay conserved. Each component that ran out costs an evaluation.
        """
        own = lax.stop_gradient(self)

        def emptied(x: Array) -> Array:
            return jnp.where(own.lift > 0, 0, x)

        def forward(x: Array) -> Array:
            def passed_on(one: Array, shares: Array) -> Array:
                return shares * jnp.sum(jnp.where(one, x, 0), axis=-1, keepdims=True)

            return emptied(own._less(x, passed_on))

        def transposed(x: Array) -> Array:
            def gathered(one: Array, shares: Array) -> Array:
                return jnp.where(one, jnp.sum(shares * emptied(x), axis=-1, keepdims=True), 0)

            return own._less(emptied(x), gathered)

        # No system is solved: this is how a linear map that holds a loop gets its transpose.
        return linear_solve(lambda x: x, vary_like(change, own), forward, transposed)

    def _less(self, x: Array, term: Callable[[Array, Array], Array]) -> Array:
        """`x` less `term(mask, shares)` for each that ran out; the shares say where it drains."""
        places, slope = jnp.arange(len(self.y), dtype=jnp.int32), self.slope

        def turn(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            waiting, x = carry
            place = lax.argmax(waiting, 0, jnp.int32)
            one = places == place
            drain = self.system.field(self.t, jnp.where(one, self.before, self.y)) - slope
            rate = row(drain, place)
            shares = jnp.where((rate != 0) & all_finite(drain), drain / rate, 0)
            return waiting & ~one, x - term(one, shares)

        start = vary_like((self.has_run_out, x), (self, x))
        return lax.while_loop(lambda carry: jnp.any(carry[0]), turn, start)[1]

    def _drain(self, share: float) -> Array:
        """What the slope would gain if that share of all that ran out were still there."""
        y = jnp.where(self.lift > 0, share * self.before, self.y)
        return self.system.field(self.t, y) - self.slope
