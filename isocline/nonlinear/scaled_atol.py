"""An absolute tolerance that follows the size of the state."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import cond_any, reduce_last


class ScaledAtol(NamedTuple):
    """A `share` of the largest component, now or at the `start`, held between two bounds.

    `integrate/setup/state_scale.py` chooses its numbers.
    """

    share: Array
    start: Array
    least: Array
    most: Array
    moves: Array  # whether the bounds differ
    sized: Array | None = None  # as in `Layout`

    def size(self, magnitude: Array) -> Array:
        return jnp.maximum(largest(magnitude, self.sized), self.start)

    def at(self, magnitude: Array) -> Array:
        """For components of this size."""
        return cond_any(self.moves, lambda: self.moved(magnitude), self.least, (self, magnitude))

    def moved(self, magnitude: Array) -> Array:
        """The same with no branch. A state that has yet to leave zero has no scale."""
        size = self.size(magnitude)
        atol = jnp.maximum(self.share * jnp.where(size > 0, size, 1), self.least)
        return jnp.minimum(atol, self.most)

    def at_shortest_step(self, y0: Array) -> Array:
        """For a step from these magnitudes that can get no shorter.

        A jump of the field gives a component that is next to nothing an error as large as itself,
        however short the step.
        """
        return jnp.where(y0 <= self.share * self.size(y0), jnp.inf, self.share)


def largest(magnitude: Array, sized: Any) -> Array:
    """Of the entries in the mask `sized`, if there is one."""
    own = jnp.ravel(magnitude)
    return reduce_last(lax.max, own if sized is None else jnp.where(sized, own, 0))
