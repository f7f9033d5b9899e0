"""The derivative of an event at which several real entries fire together.

The event moves with the first of them. A change of the model can part them, so each of the others
adds the effect of its own delay: that is exact to first order if their effects commute.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import if_needed, stop_gradient_unless, straight_through
from ...linalg.core.matrices import product
from ...system.system import System
from .conditions import Conditions, rates
from .state import EventInfo

_MOST_NUMBERS = 2**24  # entries times states


def with_simultaneous_events(
    system: System, conditions: Conditions, info: EventInfo, t: Array, before: Array, after: Array
) -> Array:
    """The state `after` the effects, with that part of its derivative."""
    fired, count = info.fired, info.fired.real.size
    if count < 2 or count * before.size > _MOST_NUMBERS or system.has_mass:
        return after
    field, frozen, time, y, end = lax.stop_gradient((system.field, conditions, t, before, after))
    # Entries that an effect set off have no times of their own.
    is_tied = (jnp.sum(fired.real) > 1) & (info.root_index >= 0)

    def for_a_unit_of(entry: Array) -> Array:
        """What the state gains if only this entry's value is 1 too low."""
        is_own = jnp.arange(count, dtype=jnp.int32) == entry
        others = frozen.affected(time, y, fired._replace(real=fired.real & ~is_own), None)
        own = frozen.nothing()._replace(real=is_own)
        (carried,) = rates(
            lambda t, y: frozen.affected(t, y, own, None), time, others, [(1, field(time, others))]
        )
        rate = rates(frozen.real, time, y, [(1, field(time, y))])[0, entry].astype(y.dtype)
        gain = (carried - field(time, end)) / rate
        return jnp.where(fired.real[entry] & jnp.isfinite(gain), gain, 0)

    gains = if_needed(
        is_tied, lambda: lax.map(for_a_unit_of, jnp.arange(count, dtype=jnp.int32)), y
    )
    moving, *point = stop_gradient_unless(is_tied, (conditions, t, before))
    values = jnp.where(fired.real, moving.real(*point), 0).astype(y.dtype)
    return straight_through(
        after - product(straight_through(values, jnp.zeros_like(values)), gains), after
    )
