"""Where each delayed time stands among the breaking points, and when it will reach the next.

A delay that passes one makes another, a level higher. They are found as the solve goes, so constant
and variable delays, and the jumps of events, are all one case: Bellen & Zennaro, Numerical Methods
for Delay Differential Equations, sections 2.1 and 4.2.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import Traced, cond_any, implicit_in, row, select, while_loop
from ...nonlinear.bracketing import Bracket, illinois
from ..common.time import Interval, Time
from .equation import Delays
from .past import OPEN, SMOOTH, Head, View

_SAMPLES = 4  # in a step, at which a variable delay is looked at before it is taken


class Position(NamedTuple):
    """What a step hands to the next."""

    pieces: Array  # as in `View`
    reached: (
        Array  # for each delay, whether the step ended at the start of its piece, and at the end
    )
    level: Array  # of the present time, as far as events have made it a breaking point

    @classmethod
    def first(cls, delays: Delays) -> "Position":
        pieces, level = delays.blank.pieces, delays.first_level + 0 * delays.blank.taken
        return cls(pieces + 0, jnp.zeros_like(pieces, bool), level)


class Ends(NamedTuple):
    """The times of the two ends of each delay's piece."""

    times: Time
    exist: Array

    @classmethod
    def of(cls, view: View, interval: Interval) -> "Ends":
        numbers = view.pieces
        times = jax.vmap(jax.vmap(view.start_of))(jnp.minimum(numbers, view.taken))
        is_kept = (numbers == 0) | ((numbers >= view.oldest) & (numbers != OPEN))
        return cls(select(numbers == 0, interval.start, times), is_kept)

    def excess(self, t: Time, lags: Array) -> Array:
        """How far each delayed time lies beyond each end. It is negative inside."""
        outwards = np.array([[-1, 1]], lags.dtype)
        return jnp.where(self.exist, outwards * (t.since(self.times) - lags[:, None]), -1)

    def slack(self, interval: Interval, t: Time, lags: Array) -> Array:
        """Delays that add up to the same time reach it within this."""
        return jnp.where(self.exist, interval.slack(2 * (jnp.abs(t.value) + lags[:, None])), 0)


def entered(
    delays: Delays, interval: Interval, view: View, levels: Array, position: Position, lags: Array
) -> tuple[Array, Array]:
    """The pieces for the step that starts now, and the level of that time."""
    interval, view, lags = lax.stop_gradient((interval, view, lags))

    def level_of(number: Array) -> Array:
        return row(levels, number % view.capacity)

    def is_beyond(pieces: Array) -> Array:
        ends = Ends.of(view._replace(pieces=pieces), interval)
        excess, slack = ends.excess(view.now, lags), ends.slack(interval, view.now, lags)
        # One that has just passed an end may be located a little short of it, unless it jumped.
        has_passed = position.reached & (not delays.lags.has_branches)
        goes_back = (excess[:, 0] > slack[:, 0]) & ~has_passed[:, 1]
        goes_on = (excess[:, 1] >= -slack[:, 1]) & ~has_passed[:, 0]
        return jnp.stack([goes_back, goes_on & (pieces[:, 1] < view.taken)], axis=1)

    def passed(piece: Array, is_due: Array) -> tuple[Array, Array]:
        goes_on, moves = is_due[1], is_due[0] | is_due[1]
        point, step = jnp.where(goes_on, piece[1], piece[0]), jnp.where(goes_on, 1, np.int32(-1))

        def is_inside(number: Array) -> Array:
            is_held = (number >= view.oldest) & (number < view.taken)
            return moves & is_held & (level_of(number) > delays.last_level)

        other = while_loop(is_inside, lambda number: number + step, point + step, (piece, is_due))
        other = jnp.where(goes_on & (other >= view.taken), OPEN, other)
        after = jnp.where(goes_on, jnp.stack([point, other]), jnp.stack([other, point]))
        return select(moves, (after, level_of(point) + 1), (piece, jnp.asarray(SMOOTH)))

    def turn(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pieces, own = jax.vmap(passed)(*carry[:2])
        return pieces, is_beyond(pieces), jnp.minimum(carry[2], jnp.min(own))

    start = position.pieces, position.reached | is_beyond(position.pieces), position.level
    pieces, _, level = while_loop(lambda carry: jnp.any(carry[1]), turn, start, (view, lags))

    first, last = pieces.T
    last = jnp.where((last == OPEN) & (level <= delays.last_level), view.taken, last)
    is_passed = (last == view.taken) & (lags <= interval.slack(2 * view.now.value))
    pieces = jnp.where(is_passed, view.taken, first), jnp.where(is_passed, OPEN, last)
    return jnp.stack(pieces, axis=1), level


class _Approach(NamedTuple):
    """The `excess` of the ends, as the last step would have the solution go on."""

    lags: Traced
    head: Head
    ends: Ends

    def excess(self, h: Array) -> Array:
        t = self.head.now.plus(h)
        return self.ends.excess(t, self.lags(t.value, self.head.value(t))).ravel()


def next_breaking_point(
    delays: Delays, view: View, ends: Ends, lags: Array, horizon: Array
) -> tuple[Array, Array]:
    """The step to the first within the `horizon`, and a mask of the end that is reached there."""
    places = jnp.arange(ends.exist.size, dtype=np.int32).reshape(-1, 2)
    if delays.are_constant:
        steps = jnp.where(ends.exist, -ends.excess(view.now, lags), jnp.inf)[:, 1]
        which = jnp.argmin(steps).astype(np.int32)
        is_near = (steps[which] <= horizon) & (steps[which] > 0)
        return jnp.where(is_near, steps[which], 0), is_near & (places == 2 * which + 1)

    approach = _Approach(delays.lags, view.head, ends)
    frozen, horizon = lax.stop_gradient((approach, horizon))

    def crosses(before: Array, after: Array) -> Array:
        return (before < 0) & (after >= 0)

    shares = jnp.linspace(0, 1, _SAMPLES + 1, dtype=horizon.dtype)
    samples = jax.vmap(frozen.excess)(shares * horizon)
    has_root = jnp.any(crosses(samples[:-1], samples[1:]), axis=1)

    def located() -> tuple[Array, Array]:
        i = jnp.argmax(has_root).astype(np.int32)
        bracket = Bracket(row(shares, i), row(shares, i + 1), row(samples, i), row(samples, i + 1))
        found = illinois(lambda share: frozen.excess(share * horizon), crosses, bracket)
        which = jnp.argmax(crosses(found.at_low, found.at_high)).astype(np.int32)
        return found.high * horizon, which

    nothing = jnp.zeros_like(horizon), jnp.int32(-1)
    h, which = cond_any(jnp.any(has_root) & (horizon > 0), located, nothing, samples)
    return implicit_in(_tangent, (approach, places.ravel() == which), h), places == which


def _tangent(given: tuple[_Approach, Array], h: Array, change: tuple) -> Array:
    approach, is_reached = given

    def excess(approach: _Approach, h: Array) -> Array:
        return jnp.sum(jnp.where(is_reached, approach.excess(h), 0))

    moved = jax.jvp(lambda own: excess(own, h), (approach,), change[:1])[1]
    rate = jax.jvp(lambda h: excess(approach, h), (h,), (jnp.ones_like(h),))[1]
    return -moved / jnp.where(jnp.any(is_reached), rate, 1)
