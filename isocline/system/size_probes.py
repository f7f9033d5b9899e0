"""What the field says, before a solve, of the sizes that matter in a small state."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._plumbing import cond_any, pseudo_random_like, repeat, select, while_loop
from ..native import Unsupported
from .jacobian import along_state
from .system import System

_GROWTH = 16  # from one nudge to the next
_ULPS = 32
_ON_TANGENT = 1 / 64  # a change that misses the one predicted by less than this share
_TIMES, _SPAN_SHARE = 8, 1e-2  # at which an input is sampled, and for how long it is let act
_GOLDEN = 0.6180339887498949  # its multiples spread the times evenly, and fit no period
_MOST_OPERATIONS = 200  # a longer field would take noticeably longer to compile


def forced_size(system: System, t0: Array, span: Array, y: Array) -> Array:
    """A size that an input will give a state `y` of zero, in the signed `span`; otherwise 0.

    Without it, steps would hold each decade of the growth out of zero to the relative tolerance.
    """
    nothing = jnp.zeros((), y.dtype)
    if system.is_autonomous or not can_be_probed(system):
        return nothing

    def size_of(value: Array) -> Array:
        return jnp.max(jnp.abs(system.mass.differential_rows(value)))

    def sample(i: Array, strongest: tuple[Array, Array]) -> tuple[Array, Array]:
        t = t0 + ((i + 1).astype(t0.dtype) * _GOLDEN % 1) * span
        value = system.mass.differential_rows(system.field(t, y))
        is_stronger = (size_of(value) > size_of(strongest[1])) & jnp.isfinite(size_of(value))
        return select(is_stronger, (t, value), strongest)

    def estimated() -> Array:
        t, force = repeat(0, _TIMES, sample, (t0, y), (system, t0, span, y))

        def shorten(last: tuple[Array, Array]) -> tuple[Array, Array]:
            """Until the state that the force gives does not hold it back, as a stiff one would."""
            move = last[0] / _GROWTH
            is_free = size_of(system.field(t, move) - force) <= size_of(force)
            return move, ~is_free & (size_of(move) > 0) & jnp.isfinite(size_of(move))

        start = _GROWTH * _SPAN_SHARE * span.astype(y.dtype) * force, size_of(force) > 0
        size = size_of(while_loop(lambda last: last[1], shorten, start, (system, t, y))[0])
        return jnp.where(jnp.isfinite(size), size, 0)

    return cond_any(jnp.all(y == 0) & jnp.isfinite(span), estimated, nothing, (system, t0, span, y))


class _Search(NamedTuple):
    nudge: Array  # the next to try
    slope: Array  # with no nudge, from the same copy of the field, since another may round apart
    noise: Array  # the most by which each row has missed its tangent
    is_open: Array  # the rows that have missed it at every nudge


def resolution(system: System, t: Array, span: Array, y: Array, least: Array, most: Array) -> Array:
    """For each component, from `least` to `most`: the error that rounding may cause in the `span`.

    A small state may be a deviation that the field adds to something large, as in `k * (x0 + y)`.
    Rounding then makes the field a staircase, and a tolerance finer than its stairs stalls a solve.
    Stairs miss the tangent after a small nudge and, unlike a curve or a kink, meet it after a
    larger one.
    """
    if not can_be_probed(system):
        return least
    rounding = _ULPS * float(jnp.finfo(y.dtype).eps)
    own = jnp.where(least < most, rounding * jnp.abs(y), 0)
    first = jnp.where(least < most, jnp.maximum(least, own), 0)
    unit = jnp.max(first)

    def searched() -> Array:
        direction = jnp.where(y < 0, -first, first) / unit * jnp.abs(pseudo_random_like(y))
        tangent = along_state(system, t, y)(direction)
        response = jnp.abs(tangent)

        def turn(last: _Search) -> _Search:
            is_first, value = last.nudge == 0, system.field(t, y + last.nudge * direction)
            slope = jnp.where(is_first, value, last.slope)
            miss = jnp.abs(value - slope - last.nudge * tangent)
            is_open = last.is_open & (is_first | ~(miss <= _ON_TANGENT * last.nudge * response))
            # Any less would vanish in the rounding of the result itself.
            visible = jnp.max(jnp.where(is_open, rounding * jnp.abs(value) / response, 0))
            nudge = jnp.where(is_first, jnp.maximum(unit, visible), _GROWTH * last.nudge)
            is_noise = is_open & (miss > rounding * jnp.abs(slope))
            noise = jnp.where(is_noise, jnp.maximum(last.noise, miss), last.noise)
            return _Search(nudge, slope, noise, is_open)

        def is_going(last: _Search) -> Array:
            return jnp.any(last.is_open) & (last.nudge < 1) & (unit > 0)

        responds = jnp.isfinite(response) & (response > 0)
        start = _Search(jnp.zeros_like(unit), y, jnp.zeros_like(y), responds)
        end = while_loop(is_going, turn, start, (system, t, y))
        stair = end.noise / response
        is_stair = responds & ~end.is_open & (stair > jnp.max(own))
        error = jnp.max(
            jnp.where(is_stair, jnp.minimum(stair, end.noise * span.astype(y.dtype)), 0)
        )
        return jnp.maximum(jnp.minimum(_GROWTH * error, most), least)

    return cond_any(unit > 0, searched, least, (system, t, y))


def can_be_probed(system: System) -> bool:
    try:
        system.field.require_pure()
    except Unsupported:
        return False
    return system.field.operations <= _MOST_OPERATIONS
