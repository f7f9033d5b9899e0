"""When `Auto` changes its method.

It compares ρ, the rate of the fastest mode, with the step and with the rate at which the solution
itself turns. Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.2.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import irregular, reduce_last, repeat, when
from ..system.jacobian import along_state
from ..system.system import System

# A step looks stiff if hρ passes the second of these shares of the explicit method's stability
# limit; or the first, with ρ this many times the solution's own rate, as at tight tolerances.
_LIMIT_SHARES, _SCALES_APART = (0.05, 0.7), 20
# It looks clearly otherwise if it misses that by this factor.
_MARGIN = 1.5
# A switch takes a lead of this many steps, plus the explicit steps that a stiff one costs. The
# lead to become stiff doubles with each return, so that the solve cannot dither.
_LEAST_LEAD, _MOST_LEAD = 3, 256
_ENTRIES_PER_EXPLICIT_STEP = 1000  # of the Jacobian
_SHORT_SPELL = 12  # stiff steps
# An explicit step this many times its stability limit is taken by the stiff method instead. The
# rate is measured again once steps have doubled, or after about twenty.
_FAR_BEYOND, _TRUSTED_GROWTH, _TRUST_DECAY = 1.5, 2, 0.965


class Fastest(NamedTuple):
    mode: Array  # as power iteration has it so far
    rate: Array

    def turned(self, along: Callable[[Array], Array], scale: Array) -> "Fastest":
        """After two more turns, so that an oscillating mode comes back to where it started."""
        size = jnp.max(jnp.abs(self.mode) / scale)
        mode = jnp.where(size > 0, self.mode / size, 0) + 1e-3 * irregular(scale) * scale
        mode, rate = jnp.where(jnp.isfinite(mode), mode, scale), jnp.ones_like(self.rate)
        for _ in range(2):
            image = along(mode)
            growth = ratio(image, mode, scale)
            mode, rate = image / jnp.where(growth > 0, growth, 1), rate * jnp.sqrt(growth)
        return Fastest(mode, rate)


class Choice(NamedTuple):
    """Its methods take the explicit method's stability `limit`, and are never differentiated."""

    is_stiff: Array
    lead: Array  # of the steps that speak for a switch, over those that speak against
    patience: Array  # the lead that makes the solve stiff
    spell: Array  # attempts since the last switch
    fastest: Fastest
    trusted: Array  # the longest explicit step that may go by its rate

    @classmethod
    def first(cls, system: System, y: Array) -> "Choice":
        zero, nothing = jnp.int32(0), jnp.zeros((), y.dtype)
        patience, fastest = jnp.int32(_first_patience(system)), Fastest(jnp.zeros_like(y), nothing)
        return cls(jnp.array(False), zero, patience, zero, fastest, nothing)

    def before_step(
        self, system: System, t: Array, length: Array, y: Array, scale: Array, limit: float
    ) -> "Choice":
        """The slopes show only modes that the state excites. Its derivatives excite the others."""

        def measured() -> tuple[Fastest, Array]:
            along = along_state(system, t, y)
            mode, rate = repeat(0, 2, lambda _, own: own.turned(along, scale), self.fastest, y)
            return Fastest(mode, jnp.where(jnp.isfinite(rate), rate, 0)), _TRUSTED_GROWTH * length

        is_due = ~self.is_stiff & (length > self.trusted)
        fastest, trusted = when(is_due, measured, (self.fastest, self.trusted), y)
        leaps = ~self.is_stiff & (length * fastest.rate > _FAR_BEYOND * limit)
        lead, spell = (jnp.where(leaps, 0, count) for count in (self.lead, self.spell))
        return Choice(self.is_stiff | leaps, lead, self.patience, spell, fastest, trusted)

    def after_step(
        self, system: System, length: Array, seen: Fastest, turn: Array, limit: float
    ) -> "Choice":
        """`turn` is the share by which the slope changed."""
        enough = jnp.clip(_SCALES_APART * turn, _LIMIT_SHARES[0] * limit, _LIMIT_SHARES[1] * limit)
        stiffness = length * seen.rate
        # A step that overflowed counts as stiff.
        speaks_for = jnp.where(self.is_stiff, stiffness * _MARGIN <= enough, ~(stiffness <= enough))
        lead = jnp.maximum(self.lead + jnp.where(speaks_for, 1, -1), 0).astype(jnp.int32)
        switches = lead >= jnp.where(self.is_stiff, _LEAST_LEAD, self.patience)

        longer = jnp.minimum(2 * self.patience, _MOST_LEAD)
        patience = jnp.where(self.spell < _SHORT_SPELL, longer, _first_patience(system))
        return Choice(
            self.is_stiff ^ switches,
            jnp.where(switches, 0, lead),
            jnp.where(switches & self.is_stiff, patience, self.patience),
            jnp.where(switches, 0, self.spell + 1),
            Fastest(seen.mode, jnp.where(self.is_stiff, seen.rate, self.fastest.rate)),
            jnp.where(self.is_stiff, 0, _TRUST_DECAY * self.trusted),
        )


def _first_patience(system: System) -> int:
    return min(_LEAST_LEAD + system.breadth**2 // _ENTRIES_PER_EXPLICIT_STEP, _MOST_LEAD)


def ratio(upper: Array, lower: Array, scale: Array) -> Array:
    """Of two sizes, in units of the tolerance. It is zero if `upper` is."""
    above, below = (reduce_last(lax.add, jnp.abs(vector) / scale) for vector in (upper, lower))
    return jnp.where(above == 0, 0, above / below)
