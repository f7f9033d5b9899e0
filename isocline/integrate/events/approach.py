"""How the solution comes to a root, which says what its derivatives there can rest on.

Nothing here is differentiated. A *lag* is a share of the step, back from the root along its slope.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, all_finite, cond_any, epsilon, row
from ...solvers.stepper import within
from ..output.recorders import Segment
from .conditions import Conditions, rates
from .state import margins_at

# Lags, as powers of the machine epsilon, at which to try a condition whose rate is 0 or infinite.
_LAG_POWERS = 0.75, 0.5
_NEAR_SHARE = 2.0**-10  # of the step's error; a lag that moves the state this much is next to none
_FAR_MULTIPLE = 16
_STALLED_SHARE = 1 / 8  # of the interpolant's rate, for that under the field
_STRAIGHT_SHARE = 0.05  # a square root bends by 0.14
# The field has a kink if its rate changes across the root this many times more than beside it, and
# by this share of itself.
_KINK_CONTRAST, _KINK_SHARE = 64, 1e-3


class OneSidedField(NamedTuple):
    """The field as a step sees it, on its own side of any jumps in time at its ends."""

    given: Traced
    limits: Array | None

    def __call__(self, t: Array, y: Array) -> Array:
        return self.given(within(self.limits, t), y)


class Approach(NamedTuple):
    conditions: Conditions
    root_index: Array
    field: OneSidedField | None  # None if it is not the slope
    segment: Segment
    theta: Array
    y: Array
    slope: Array  # dy/dθ

    def behind(self, lag: Array) -> tuple[Array, Array]:
        t = self.segment.start.plus((self.theta - lag) * self.segment.h).value
        return t, self.y - lag.astype(self.y.dtype) * self.slope

    def regular_lag(self) -> tuple[Array, Array]:
        """The least at which the condition has a rate to divide by, and whether there is one.

        At the root of y³ that rate is zero. But so is every other derivative of the condition, and
        their ratios have a limit.
        """
        lags = jnp.array([0, *(epsilon(self.y, power) for power in _LAG_POWERS)], self.theta.dtype)
        found = jax.vmap(lambda lag: self._rate(lag, self.slope))(lags)
        is_regular = jnp.isfinite(found) & (found != 0)
        return row(lags, jnp.argmax(is_regular).astype(jnp.int32)), jnp.any(is_regular)

    def examined(
        self, lag: Array, error: Array, tolerance: Array | None, wanted: Array
    ) -> tuple[Array, Array]:
        """A lag that just clears the root, and whether the crossing is tangential.

        It is if the field changes the condition's rate by as much as itself within the step's
        `error`. A stiff field does that anywhere, so the step must bear it out. It stays within a
        few times the `tolerance` on one side of the root; and its own rate changes too, or is one
        that the field lacks, or gets less far than the error. With fixed steps there is no test.
        """
        (start, h, interpolant), rate = self.segment, self._rate(lag, self.slope)
        size = jnp.maximum(jnp.abs(interpolant.y0), jnp.abs(interpolant.y1)) + jnp.abs(self.slope)
        rounding = epsilon(size) * size
        near_scale, far_scale = (rounding + share * error for share in (_NEAR_SHARE, 1))
        scales = [near_scale, far_scale, *([] if tolerance is None else [tolerance + error])]
        margins = jax.vmap(lambda scale: self._margin(lag, scale))(jnp.stack(scales))
        left = 2 * jnp.abs(self._value(*self.behind(lag)))
        near = lag + (margins[0] + left) / jnp.abs(rate) + epsilon(h)
        if tolerance is None:
            return near, jnp.array(False)

        def paces(lag: Array) -> Array:
            """The rate under the field and along the interpolant, in a unit that fits y³ as y."""
            slope = own = interpolant.derivative((self.theta - lag).astype(size.dtype))
            if self.field is not None:
                slope = h.astype(size.dtype) * self.field(*self.behind(lag))
            found = jax.vmap(lambda slope: self._rate(lag, slope))(jnp.stack([slope, own]))
            return found / self._margin(lag, _FAR_MULTIPLE * rounding + error)

        def varies() -> Array:
            far = _FAR_MULTIPLE * near + margins[1] / jnp.abs(rate)
            at_near, between, at_far = lax.map(paces, jnp.stack([near, (near + far) / 2, far]))
            by_field, by_interpolant = jnp.abs(at_far - at_near) >= jnp.abs(at_near)
            stalls = jnp.abs(at_near[0]) < _STALLED_SHARE * jnp.abs(at_near[1])
            # A smooth field, however stiff, is straight over so short a way and cannot stall.
            bend = jnp.abs(between - (at_near + at_far) / 2)[0]
            is_straight = bend < _STRAIGHT_SHARE * jnp.abs(at_far - at_near)[0]
            # The interpolant may even come to the root from outside the field's domain.
            is_astray = jnp.isnan(at_near[0])
            return is_astray | by_field & (by_interpolant | ~is_straight & (stalls | (far > 1)))

        ends = jnp.stack([start.value, start.plus(h).value]), jnp.stack(interpolant[:2])
        first, last = jnp.sign(rate) * jax.vmap(self._value)(*ends)
        is_shallow = jnp.minimum(-first, last) <= margins[2]
        return near, cond_any(wanted & is_shallow, varies, jnp.array(False), self.y)

    def kinks(self, near: Array) -> Array:
        """For each entry of the field, whether its rate of change jumps at the root."""
        field, direction = self.field, [(self.segment.h, self.slope)]
        assert field is not None
        found = lax.map(
            lambda lag: rates(field, *self.behind(lag), direction)[0],
            jnp.stack([3 * near, near, -near]),
        )
        earlier, before, after = found
        beside = _KINK_CONTRAST * jnp.abs(before - earlier)
        is_kink = jnp.abs(after - before) > beside + _KINK_SHARE * jnp.abs(before)
        return is_kink & all_finite(found.ravel())

    def _value(self, t: Array, y: Array) -> Array:
        return self.conditions.real_entry(self.root_index, t, y)

    def _rate(self, lag: Array, slope: Array) -> Array:
        change = [(self.segment.h, slope)]
        return rates(lambda t, y: self._value(t, y)[None], *self.behind(lag), change)[0, 0]

    def _margin(self, lag: Array, scale: Array) -> Array:
        margins = margins_at(self.conditions, *self.behind(lag), scale)
        return row(margins.blur, jnp.maximum(self.root_index, 0))
