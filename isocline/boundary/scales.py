"""The size of each component, so that neither the tests nor the elimination depend on its unit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._plumbing import epsilon, repeat
from .problem import Problem

ROUNDINGS = 8  # the error of a computed value, in units of its last place
# By default, a value below this share of its component's peak is held to an absolute tolerance.
_ATOL_SHARE = 1e-2
_MOST_SWEEPS = 4


class Scales(NamedTuple):
    peak: Array
    natural: Array  # at least the peak, and positive
    # What the rounding of other components can add up to in this one, through a stiff field.
    noise: Array

    @property
    def rounding(self) -> Array:
        return ROUNDINGS * epsilon(self.peak) * self.natural

    def tolerance(self, problem: Problem, size: Array | None = None) -> Array:
        """Where the components have this `size`, or else their peaks."""
        atol = _ATOL_SHARE * problem.rtol * self.peak if problem.atol is None else problem.atol
        return atol + problem.rtol * (self.peak if size is None else size) + self.rounding


def scales_of(
    problem: Problem, peak: Array, coupling: Array, drive: Array, conditions: Array
) -> Scales:
    """`coupling` is the integral of |∂f/∂y|, and `drive` that of |∂f/∂y| |y| entry by entry.

    A component may be zero, or nothing but the rounding of others. So its natural size is at least
    that at which it would matter to those. `conditions` are the derivatives at the two ends.
    """
    peak, n = problem.layout.magnitude(peak), len(peak)
    damping, largest = 1 + jnp.diagonal(coupling), jnp.max(peak)
    coupling, drive = jnp.where(jnp.eye(n, dtype=bool), 0, jnp.stack([coupling, drive]))
    conditions = abs(conditions[:, :n]) + abs(conditions[:, n:])
    # A weak coupling would let a component hide under the rounding of a size that nothing has.
    most = jnp.where(peak > 0, largest * jnp.maximum(1, 1 / problem.span.length), jnp.inf)

    def implied(size: Array) -> Array:
        driven = jnp.sum(jnp.where(peak > 0, drive, coupling * size), axis=1)
        influence = jnp.max(coupling * jnp.where(size > 0, 1 / size, 0)[:, None], axis=0)
        matters = jnp.where(influence > 0, 1 / influence, driven)
        # Nor does one that a condition holds take up more rounding than that condition has.
        terms = (conditions @ size)[:, None]
        held = jnp.min(jnp.where(conditions > 0, terms / conditions, jnp.inf), axis=0)
        held = jnp.where(held + driven > 0, jnp.maximum(held, driven), jnp.inf)
        slow = jnp.minimum(jnp.minimum(matters, held), most)
        # Where modes are fast, the two sizes are out by their rate, in opposite directions.
        own = jnp.where(driven > matters, jnp.sqrt(driven) * jnp.sqrt(matters), slow)
        return jnp.where(jnp.isfinite(own), own, 0)

    def spread(turn: Array, size: Array) -> Array:
        return jnp.where((size > 0) & (turn > 0), size, jnp.maximum(size, implied(size)))

    seed = jnp.where((largest == 0) & (jnp.arange(n) == 0), 1, peak)
    size = repeat(0, min(n, _MOST_SWEEPS), spread, seed, coupling)
    noise = ROUNDINGS * epsilon(peak) * jnp.sum(drive, axis=1) / damping
    return Scales(peak, jnp.where(size > 0, size, jnp.minimum(jnp.max(seed), 1)), noise)
