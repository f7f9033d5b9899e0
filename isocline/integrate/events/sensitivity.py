"""The time and the state of an event, as functions of all that the step depends on.

The share θ of the step solves g(t + θh, p(θ)) = 0 on the interpolant p, and is differentiated
through that equation. Later steps keep their lengths and shift with the event's time, so the jump
in the sensitivities (Galán, Feehery & Barton (1999), Appl. Numer. Math. 31, 17-47) comes by itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, frozen_unless, implicit_in, valued_as
from ...system.nonnegative import at_least_zero
from ...system.system import System
from ..common.time import Time
from ..output.recorders import Piece
from .conditions import Conditions, rates

# The field jumps at an event if it varies on both sides by less than this share of their gap.
_JUMP_CONTRAST = 0.02
# Where it is sampled, in the parts of the step before and after the event.
_EARLY_SHARES, _LATE_SHARES = (0, 0.25, 0.5), (0.25, 0.5, 0.75, 1)
_ROUNDING_ULPS = 64  # of the state, in the slope of its interpolant


class _Root(NamedTuple):
    conditions: Conditions
    piece: Piece
    leader: Array
    field: Traced | None  # not differentiated; None if it is not the slope


def cut(
    system: System, conditions: Conditions, piece: Piece, leader: Array, theta: Array
) -> tuple[Time, Array]:
    """The point at `theta`, which moves with the zero of the real entry `leader`, if any."""
    y = piece.curve.value(theta.astype(piece.curve.y0.dtype))
    if conditions.has_real:
        field = lax.stop_gradient(system.field) if system.mass is None else None
        theta, y = implicit_in(_tangent, _Root(conditions, piece, leader, field), (theta, y))
    if system.nonnegative is not None:
        y = valued_as(y, at_least_zero(y, system.nonnegative))
    return piece.start.plus(theta * piece.h), y


def _tangent(root: _Root, found: tuple[Array, Array], change: _Root) -> tuple[Array, Array]:
    theta, is_located = found[0], root.leader >= 0
    share = theta.astype(found[1].dtype)

    def point(piece: Piece) -> tuple[Array, Array]:
        return piece.start.plus(theta * piece.h).value, piece.curve.value(share)

    def condition(root: _Root) -> Array:
        return root.conditions.real_entry(root.leader, *point(root.piece))

    own = frozen_unless(is_located, root)
    slope = jnp.where(is_located, _slope_before(own, theta), 0)
    rate = rates(
        lambda t, y: own.conditions.real_entry(own.leader, t, y)[None],
        *point(own.piece),
        [(own.piece.h, slope)],
    )[0, 0]
    moved = jax.jvp(condition, (root,), (change,))[1]
    d_theta = jnp.where(is_located, -moved / jnp.where(is_located, rate, 1), 0)
    d_y = jax.jvp(point, (root.piece,), (change.piece,))[1][1]
    return d_theta, d_y + d_theta.astype(slope.dtype) * slope


def _slope_before(root: _Root, theta: Array) -> Array:
    """dp/dθ; but where the field jumps at the event and p blends both sides, that before it."""
    dtype, field = root.piece.curve.y0.dtype, root.field
    slope = root.piece.curve.derivative(theta.astype(dtype))
    if field is None:
        return slope
    (start, h, curve), theta = lax.stop_gradient((root.piece, theta))
    early, late = (jnp.asarray(shares, theta.dtype) for shares in (_EARLY_SHARES, _LATE_SHARES))
    values = h.astype(dtype) * lax.map(
        lambda x: field(start.plus(x * h).value, curve.value(x.astype(dtype))),
        jnp.concatenate([theta * early, theta + (1 - theta) * late]),
    )
    before = values[len(early) - 1]
    earlier, later = jnp.split(jnp.abs(values - before), [len(early)])
    # Across a jump the curve can waver, so that each later point may lie on either side.
    gap = jnp.max(later, axis=0)
    variation = jnp.max(earlier, axis=0) + jnp.max(jnp.minimum(later, gap - later), axis=0)
    jump = jnp.maximum(gap, jnp.abs(lax.stop_gradient(slope) - before))
    chosen = jnp.where(variation < _JUMP_CONTRAST * jump, before, slope)
    # A constant entry of the field passes that test by the least error in p. But there p blends
    # nothing, and second derivatives need those of its slope.
    rounding = _ROUNDING_ULPS * jnp.finfo(dtype).eps * jnp.max(jnp.abs(curve.y0))
    is_slight = jump <= _JUMP_CONTRAST * jnp.abs(before) + rounding
    return jnp.where(is_slight, valued_as(slope, chosen), chosen)
