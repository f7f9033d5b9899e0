"""The time and the state of an event, as functions of all that the step depends on.

The share θ of the step solves g(t + θh, p(θ)) = 0 on the interpolant p, and is differentiated
through that equation. Later steps keep their sizes and shift with the event's time, so the jump
in the sensitivities (Galán, Feehery & Barton (1999), Appl. Numer. Math. 31, 17-47) comes by itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, implicit_in, stop_gradient_unless, straight_through
from ...system.system import System
from ..common.time import Time
from ..output.recorders import Segment
from .conditions import Conditions, rates

# The field jumps at an event if it varies on both sides by less than this share of their gap.
_JUMP_CONTRAST = 0.02
# Where it is sampled, in the parts of the step before and after the event.
_EARLY_SHARES, _LATE_SHARES = (0, 0.25, 0.5), (0.25, 0.5, 0.75, 1)
_ROUNDING_ULPS = 64  # of the state, in the slope of its interpolant


class _Root(NamedTuple):
    conditions: Conditions
    segment: Segment
    root_index: Array
    field: Traced | None  # not differentiated; None if it is not the slope


def event_time_and_state(
    system: System, conditions: Conditions, segment: Segment, root_index: Array, theta: Array
) -> tuple[Time, Array]:
    """The point at `theta`, which moves with the zero of the real entry `root_index`, if any."""
    y = segment.interpolant.value(theta.astype(segment.interpolant.y0.dtype))
    if conditions.has_real:
        field = None if system.has_mass else lax.stop_gradient(system.field)
        theta, y = implicit_in(_tangent, _Root(conditions, segment, root_index, field), (theta, y))
    return segment.start.plus(theta * segment.h), system.domain.clip_value(y)


def _tangent(root: _Root, found: tuple[Array, Array], change: _Root) -> tuple[Array, Array]:
    theta, is_located = found[0], root.root_index >= 0
    share = theta.astype(found[1].dtype)

    def point(segment: Segment) -> tuple[Array, Array]:
        return segment.start.plus(theta * segment.h).value, segment.interpolant.value(share)

    def condition(root: _Root) -> Array:
        return root.conditions.real_entry(root.root_index, *point(root.segment))

    own = stop_gradient_unless(is_located, root)
    slope = jnp.where(is_located, _slope_before(own, theta), 0)
    rate = rates(
        lambda t, y: own.conditions.real_entry(own.root_index, t, y)[None],
        *point(own.segment),
        [(own.segment.h, slope)],
    )[0, 0]
    moved = jax.jvp(condition, (root,), (change,))[1]
    d_theta = jnp.where(is_located, -moved / jnp.where(is_located, rate, 1), 0)
    d_y = jax.jvp(point, (root.segment,), (change.segment,))[1][1]
    return d_theta, d_y + d_theta.astype(slope.dtype) * slope


def _slope_before(root: _Root, theta: Array) -> Array:
    """dp/dθ; but where the field jumps at the event and p blends both sides, that before it."""
    dtype, field = root.segment.interpolant.y0.dtype, root.field
    slope = root.segment.interpolant.derivative(theta.astype(dtype))
    if field is None:
        return slope
    (start, h, interpolant), theta = lax.stop_gradient((root.segment, theta))
    early, late = (jnp.asarray(shares, theta.dtype) for shares in (_EARLY_SHARES, _LATE_SHARES))
    values = h.astype(dtype) * lax.map(
        lambda x: field(start.plus(x * h).value, interpolant.value(x.astype(dtype))),
        jnp.concatenate([theta * early, theta + (1 - theta) * late]),
    )
    before = values[len(early) - 1]
    earlier, later = jnp.split(jnp.abs(values - before), [len(early)])
    # Across a jump the interpolant can waver, so that each later point may lie on either side.
    gap = jnp.max(later, axis=0)
    variation = jnp.max(earlier, axis=0) + jnp.max(jnp.minimum(later, gap - later), axis=0)
    jump = jnp.maximum(gap, jnp.abs(lax.stop_gradient(slope) - before))
    chosen = jnp.where(variation < _JUMP_CONTRAST * jump, before, slope)
    # A constant entry of the field passes that test by the least error in p. But there p blends
    # nothing, and second derivatives need those of its slope.
    rounding = _ROUNDING_ULPS * jnp.finfo(dtype).eps * jnp.max(jnp.abs(interpolant.y0))
    is_slight = jump <= _JUMP_CONTRAST * jnp.abs(before) + rounding
    return jnp.where(is_slight, straight_through(slope, chosen), chosen)
