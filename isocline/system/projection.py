"""The end of a step at which components ran out, and were lifted back to zero."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import all_finite, linear_solve, set_row, vary_like
from .system import System

# Of a rate, at half the amount. One that is proportional to it keeps 0.5, and its root 0.71.
_UNSLOWED = 0.75
# Of the drains that are eliminated together. Each further one passes over them all.
_MOST_ENTRIES = 64**2
# A component at rest sinks by less than this many times the step and the resting rate.
_RESTING_MARGIN = 1024
# Below this share, what leaves a ring of components is lost in the rounding of what goes round.
_LEAST_LEAK_ULPS = 64


def resting_rate(y: Array) -> float:
    """How fast a component sinks while it is held at zero."""
    return float(jnp.finfo(y.dtype).tiny) ** 0.5


class _Outflows(NamedTuple):
    """A row for each of some components that ran out. None drains into another of them."""

    sources: Array  # masks of one entry, or of none in a spare row
    shares: Array  # what the state loses with one unit of the source

    def lost(self, change: Array) -> Array:
        amounts = jnp.sum(jnp.where(self.sources, change[..., None, :], 0), axis=-1)
        return jnp.sum(amounts[..., None] * self.shares, axis=-2)

    def transposed(self, weights: Array) -> Array:
        worth = jnp.sum(self.shares * weights[..., None, :], axis=-1)
        return jnp.sum(jnp.where(self.sources, worth[..., None], 0), axis=-2)

    def joined(self, slot: Array, source: Array, outflow: Array) -> "_Outflows":
        """With one more in row `slot`, by a step of Gauss-Jordan elimination."""
        own, outflow = jnp.sum(jnp.where(source, outflow, 0)), outflow - self.lost(outflow)
        rate = jnp.sum(jnp.where(source, outflow, 0))
        leaks = jnp.abs(rate) > _LEAST_LEAK_ULPS * jnp.finfo(rate.dtype).eps * jnp.abs(own)
        shares = jnp.where(leaks & all_finite(outflow), outflow / rate, 0)
        onward = jnp.sum(jnp.where(source, self.shares, 0), axis=1, keepdims=True) * shares
        return _Outflows(
            set_row(self.sources, slot, source), set_row(self.shares - onward, slot, shares)
        )


class Projection(NamedTuple):
    system: System
    t: Array
    h: Array
    before: Array  # the start of the step
    y: Array  # its end, after the lift
    correction: Array
    # A drain that would take longer than this signed time to make the lift is not what made it.
    longest: Array | None = None

    @property
    def slope(self) -> Array:
        return self.system.field(self.t, self.y)

    @property
    def is_depleted(self) -> Array:
        """The lifted components, but for those at rest and those lost in the others' rounding."""
        sunk = _RESTING_MARGIN * resting_rate(self.y) * jnp.abs(self.h)
        least = float(jnp.finfo(self.correction.dtype).eps) * jnp.max(self.correction)
        return (self.correction > least) & ((self.before > 0) | (self.correction > sunk))

    @property
    def most_linked(self) -> int:
        """How many may run out together and drain into one another."""
        return min(len(self.y), max(_MOST_ENTRIES // len(self.y), 1))

    @property
    def is_abrupt(self) -> Array:
        """Whether a component ran out at a rate that did not slow, which leaves a kink."""
        own = lax.stop_gradient(self)
        whole, half = (jnp.abs(own._outflow(share)) for share in (1, 0.5))
        return jnp.any((own.correction > 0) & (half > _UNSLOWED * whole))

    def project_tangent(self, change: Array) -> Array:
        """A change of the state, or rows of them, with nothing left in what ran out.

        That part is not dropped but goes where the component was draining to, so sums that the
        field conserves stay conserved. Each component that ran out costs an evaluation.
        """
        own = lax.stop_gradient(self)

        def emptied(x: Array) -> Array:
            return jnp.where(own.correction > 0, 0, x)

        def forward(x: Array) -> Array:
            return emptied(own._less(x, lambda outflows: outflows.lost(x)))

        def transposed(x: Array) -> Array:
            return own._less(emptied(x), lambda outflows: outflows.transposed(emptied(x)))

        # No system is solved: this is how a linear map that holds a loop gets its transpose.
        return linear_solve(lambda x: x, vary_like(change, own), forward, transposed)

    def _less(self, x: Array, term: Callable[[_Outflows], Array]) -> Array:
        """`x` less a `term` for each group of the components that ran out."""
        places, slope = jnp.arange(len(self.y), dtype=jnp.int32), self.slope
        most, amounts = self.most_linked, jnp.maximum(self.before, self.correction)
        zeros = jnp.zeros((most, len(self.y)), self.y.dtype)

        def join(carry: tuple[Array, Array, _Outflows]) -> tuple[Array, Array, _Outflows]:
            waiting, count, outflows = carry
            source = places == lax.argmax(waiting, 0, jnp.int32)
            outflow = self.system.field(self.t, jnp.where(source, amounts, self.y)) - slope
            if self.longest is not None:
                outflow = jnp.where(
                    jnp.any(source & (self.correction > -self.longest * outflow)), 0, outflow
                )
            return waiting & ~source, count + 1, outflows.joined(count, source, outflow)

        def turn(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            waiting, x = carry
            start = vary_like((waiting, jnp.int32(0), _Outflows(zeros > 0, zeros)), (self, x))
            waiting, _, outflows = lax.while_loop(
                lambda carry: jnp.any(carry[0]) & (carry[1] < most), join, start
            )
            return waiting, x - term(outflows)

        start = vary_like((self.is_depleted, x), (self, x))
        return lax.while_loop(lambda carry: jnp.any(carry[0]), turn, start)[1]

    def _outflow(self, share: float) -> Array:
        """What the slope would gain if that share of all that ran out were still there."""
        y = jnp.where(self.correction > 0, share * self.before, self.y)
        return self.system.field(self.t, y) - self.slope
