"""The time and the state of an event, as functions of all that the step depends on.

The share θ of the step solves g(t + θh, p(θ)) = 0 on the interpolant p, and is differentiated
through that equation. Later steps keep their sizes and shift with the event's time, so the jump
in the sensitivities (Galán, Feehery & Barton (1999), Appl. Numer. Math. 31, 17-47) comes by itself.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import (
    batch_mask,
    cond_any,
    epsilon,
    implicit_in,
    pseudo_random_like,
    stop_gradient_unless,
    straight_through,
)
from ..common.time import Time
from ..common.tstops import stage_limits_before
from ..loop.problem import Problem
from ..loop.state import TrialStep
from ..output.recorders import Segment
from .approach import Approach, OneSidedField
from .conditions import Conditions, any_of, rates
from .edge import is_vanishing

# The field jumps at an event if it varies on both sides by less than this share of their gap.
_JUMP_CONTRAST = 0.02
# Where it is sampled, in the parts of the step before and after the event.
_EARLY_SHARES, _LATE_SHARES = (0, 0.25, 0.5), (0.25, 0.5, 0.75, 1)
_ROUNDING_ULPS = 64  # of the state, in the slope of its interpolant
# A vanishing step has next to no error, and this many times its increment stands in for that.
_VANISHING_ERROR = 256


class _Root(NamedTuple):
    conditions: Conditions
    segment: Segment
    root_index: Array
    field: OneSidedField | None  # None if it is not the slope
    error: Array  # of the step
    tolerance: Array | None  # None with fixed steps


def event_time_and_state(
    problem: Problem,
    conditions: Conditions,
    tstop: Array | None,
    trial: TrialStep,
    root_index: Array,
    theta: Array,
) -> tuple[Time, Array, Array]:
    """The point at `theta`, which moves with the zero of the real entry `root_index`, if any.

    The step is on its way to `tstop`. At a tangential crossing the point stays put. The third
    result, the *doubt*, then has a NaN derivative, for whatever depends on the time of the event.
    Its value is zero.
    """
    system, segment, doubt = problem.system, trial.step.segment, jnp.zeros_like(theta)
    y = segment.interpolant.value(theta.astype(segment.interpolant.y0.dtype))
    if conditions.has_real:
        field = OneSidedField(system.field, stage_limits_before(problem.tstops, tstop))
        field = None if system.has_mass or system.controls is not None else field
        if not system.field.has_branches:
            field = lax.stop_gradient(field)
        accuracy = lax.stop_gradient(_accuracy(problem, trial))
        root = _Root(conditions, segment, root_index, field, *accuracy)
        theta, y, doubt = implicit_in(_tangent, root, (theta, y, doubt))
    return segment.start.plus(theta * segment.h), system.domain.clip_value(y), doubt


def doubted(x: Array, doubt: Array | None) -> Array:
    """`x`, with a NaN derivative if `doubt` has one."""
    if doubt is None:
        return x
    weights = pseudo_random_like(x).reshape(x.shape)  # so that no cotangents cancel
    return straight_through(x + doubt.astype(x.dtype) * weights, x)


def _accuracy(problem: Problem, trial: TrialStep) -> tuple[Array, Array | None]:
    (_, h, (y0, y1, increment, _)), error = trial.step.segment, trial.result.error
    if error is None or not problem.controller.is_adaptive or problem.system.controls is not None:
        return jnp.zeros_like(y0), None
    is_short = is_vanishing(problem, trial.candidate, h)
    error = jnp.abs(error) + jnp.where(is_short, _VANISHING_ERROR * jnp.abs(increment), 0)
    return error, problem.controller.scale(y0, y1)


def _tangent(root: _Root, found: tuple[Array, ...], change: _Root) -> tuple[Array, Array, Array]:
    (theta, y, _), index, is_located = found, root.root_index, root.root_index >= 0
    slope, is_jump = _slope_before(stop_gradient_unless(is_located, root), theta)
    slope = jnp.where(is_located, slope, 0)

    given = root.conditions, index, root.field, root.segment, theta, y, slope
    approach = Approach(*lax.stop_gradient(given))
    lag, is_regular = approach.regular_lag()
    error, tolerance = lax.stop_gradient((root.error, root.tolerance))
    near, is_tangential = approach.examined(lag, error, tolerance, is_located & is_regular)
    moves = is_located & is_regular & ~is_tangential

    is_rough = None
    if root.field is not None and root.field.given.has_branches:
        is_rough = moves & (is_jump | approach.kinks(near))
    share = theta.astype(y.dtype)
    share = share if is_rough is None else jnp.where(is_rough, lax.stop_gradient(share), share)
    d_y = jax.jvp(lambda own: own.interpolant.value(share), (root.segment,), (change.segment,))[1]
    if is_rough is not None:
        slope, d_y = _one_sided(root, change, approach, near, is_rough, found, slope, d_y)

    def point(segment: Segment, y: Array) -> tuple[Array, Array]:
        t = segment.start.plus((theta - lag) * segment.h).value
        return t, y - lag.astype(y.dtype) * approach.slope

    def condition(*given: Any) -> Array:
        conditions, *own = stop_gradient_unless(moves, given)
        return conditions.real_entry(index, *point(*own))

    changes = change.conditions, change.segment, d_y
    moved = jax.jvp(condition, (root.conditions, root.segment, y), changes)[1]
    conditions, (t, state), direction = stop_gradient_unless(
        moves, (root.conditions, point(root.segment, y), (root.segment.h, slope))
    )
    rate = rates(lambda t, y: conditions.real_entry(index, t, y)[None], t, state, [direction])[0, 0]
    d_theta = jnp.where(moves, -moved / jnp.where(moves, rate, 1), 0)

    d_doubt = _nan_if(is_located & ~moves, root, change).astype(theta.dtype)
    d_theta += jnp.where(any_of(is_jump), d_doubt, 0)  # the field itself acts on the event then
    return d_theta, d_y + d_theta.astype(slope.dtype) * slope, d_doubt


def _nan_if(flag: Array, root: _Root, change: _Root) -> Array:
    """Zero, or if `flag` NaN for any change that could move the root."""

    def zero(inputs: tuple) -> Array:
        value = jnp.zeros_like(root.segment.h)
        return implicit_in(lambda _, own, __: jnp.zeros_like(own), inputs, value, flag)

    return jax.jvp(zero, (root[:2],), (change[:2],))[1]


def _one_sided(
    root: _Root,
    change: _Root,
    approach: Approach,
    near: Array,
    is_rough: Array,
    found: tuple[Array, ...],
    slope: Array,
    d_y: Array,
) -> tuple[Array, Array]:
    """The `slope`, and the change `d_y` at fixed θ, as they vary with θ in the rough entries.

    There the curvature of p blends both sides of a kink or a jump, however short the step. So
    second derivatives take that of the field, just before the root. First ones are unchanged.
    """
    (theta, y, _), is_needed = found, any_of(is_rough)

    def slope_from(*given: Any) -> Array:
        field, (start, h, _), state = stop_gradient_unless(batch_mask(is_needed), given)
        t = start.plus((theta - near) * h).value
        return h.astype(y.dtype) * field(t, state - near.astype(y.dtype) * approach.slope)

    def from_field() -> tuple[Array, Array]:
        changes = change.field, change.segment, d_y
        own, d_own = jax.jvp(slope_from, (root.field, root.segment, y), changes)
        elapsed = straight_through(theta, jnp.zeros_like(theta)).astype(y.dtype)
        return (
            jnp.where(is_rough, straight_through(own, slope), slope),
            d_y + elapsed * jnp.where(is_rough, d_own, 0),
        )

    return cond_any(is_needed, from_field, (slope, d_y), y)


def _slope_before(root: _Root, theta: Array) -> tuple[Array, Array]:
    """dp/dθ; but where the field jumps at the event and p blends both sides, that before it.

    It also gives a mask of those entries.
    """
    dtype, field = root.segment.interpolant.y0.dtype, lax.stop_gradient(root.field)
    slope = root.segment.interpolant.derivative(theta.astype(dtype))
    if field is None:
        return slope, jnp.zeros(slope.shape, bool)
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
    is_jump = variation < _JUMP_CONTRAST * jump
    chosen = jnp.where(is_jump, before, slope)
    # A constant entry of the field passes that test by the least error in p. But there p blends
    # nothing, and second derivatives need those of its slope.
    rounding = _ROUNDING_ULPS * epsilon(dtype) * jnp.max(jnp.abs(interpolant.y0))
    is_slight = jump <= _JUMP_CONTRAST * jnp.abs(before) + rounding
    return jnp.where(is_slight, straight_through(slope, chosen), chosen), is_jump & ~is_slight
