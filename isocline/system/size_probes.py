"""What the field says, before a solve, of the sizes that matter in a small state.

Each probe is one loop around one call, since every call is a copy of the field for XLA to compile.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._plumbing import (
    Traced,
    cond_any,
    epsilon,
    pseudo_random_like,
    select,
    spread_share,
    while_loop,
)
from ..nonlinear.scaled_atol import largest
from .autodiff import linear_map
from .system import System

_GROWTH = 16  # from one nudge to the next
_ULPS = 32
_ON_TANGENT = 1 / 64  # a change that misses the one predicted by less than this share
_TIMES, _SPAN_SHARE = 8, 1e-2  # at which an input is sampled, and for how long it is let act


class _Forcing(NamedTuple):
    turn: Array
    t: Array  # of the strongest force so far
    force: Array
    move: Array  # the state to try next, which is zero until all times are sampled
    is_going: Array


def forced_size(system: System, t0: Array, span: Array, y: Array) -> Array:
    """A size that an input will give a state `y` of zero, in the signed `span`; otherwise 0.

    Without it, steps would hold each decade of the growth out of zero to the relative tolerance.
    The move that the strongest force gives is shortened until the state that it leads to does not
    hold the force back, as a stiff one would.
    """
    nothing = jnp.zeros((), y.dtype)
    if system.is_autonomous or (field := system.field.silenced(t0, y)) is None:
        return nothing

    def size_of(value: Array) -> Array:
        return largest(jnp.abs(value), system.layout.sized)

    def turn(last: _Forcing) -> _Forcing:
        is_sample, following = last.turn < _TIMES, last.turn + 1
        t = jnp.where(is_sample, t0 + spread_share(following, t0.dtype) * span, last.t)
        value = system.mass.differential_rows(field.probe(t, last.move))
        size, strongest = size_of(value), size_of(last.force)
        is_stronger = is_sample & (size > strongest) & jnp.isfinite(size)
        force = jnp.where(is_stronger, value, last.force)
        is_free = ~is_sample & (size_of(value - force) <= strongest)
        move = jnp.where(is_free, last.move, last.move / _GROWTH)
        move = jnp.where(following == _TIMES, _SPAN_SHARE * span.astype(y.dtype) * force, move)
        is_held_back = ~is_free & (size_of(move) > 0) & jnp.isfinite(size_of(move))
        is_going = (following < _TIMES) | is_held_back
        return _Forcing(following, jnp.where(is_stronger, t, last.t), force, move, is_going)

    def estimated() -> Array:
        start = _Forcing(jnp.int32(0), t0, y, y, is_wanted)
        size = size_of(while_loop(lambda last: last.is_going, turn, start, model).move)
        return jnp.where(jnp.isfinite(size), size, 0)

    is_wanted, model = jnp.all(y == 0) & jnp.isfinite(span), (system, t0, span, y)
    return cond_any(is_wanted, estimated, nothing, model)


class _Search(NamedTuple):
    nudge: Array  # the next to try
    slope: Array  # with no nudge, from the same copy of the field, since another may round apart
    tangent: Array  # likewise
    noise: Array  # the most by which each row has missed its tangent
    is_open: Array  # the rows that have missed it at every nudge


def resolution(system: System, t: Array, span: Array, y: Array, least: Array, most: Array) -> Array:
    """For each component, from `least` to `most`: the error that rounding may cause in the `span`.

    A small state may be a deviation that the field adds to something large, as in `k * (x0 + y)`.
    Rounding then makes the field a staircase, and a tolerance finer than its stairs stalls a solve.
    Stairs miss the tangent after a small nudge and, unlike a curve or a kink, meet it after a
    larger one.
    """
    if (field := system.field.silenced(t, y)) is None:
        return least
    rounding = _ULPS * epsilon(y)
    own = jnp.where(least < most, rounding * jnp.abs(y), 0)
    first = jnp.where(least < most, jnp.maximum(least, own), 0)
    unit = jnp.max(first)

    def responds(tangent: Array) -> Array:
        return jnp.isfinite(tangent) & (tangent != 0)

    def searched() -> Array:
        direction = jnp.where(y < 0, -first, first) / unit * jnp.abs(pseudo_random_like(y))

        def turn(last: _Search) -> _Search:
            value, tangent = _with_tangent(field, t, y + last.nudge * direction, direction)
            is_first = last.nudge == 0
            slope, tangent = select(is_first, (value, tangent), (last.slope, last.tangent))
            miss, response = jnp.abs(value - slope - last.nudge * tangent), jnp.abs(tangent)
            is_on_tangent = miss <= _ON_TANGENT * last.nudge * response
            is_open = jnp.where(is_first, responds(tangent), last.is_open & ~is_on_tangent)
            # Any less would vanish in the rounding of the result itself.
            visible = jnp.max(jnp.where(is_open, rounding * jnp.abs(value) / response, 0))
            nudge = jnp.where(is_first, jnp.maximum(unit, visible), _GROWTH * last.nudge)
            is_noise = is_open & (miss > rounding * jnp.abs(slope))
            noise = jnp.where(is_noise, jnp.maximum(last.noise, miss), last.noise)
            return _Search(nudge, slope, tangent, noise, is_open)

        def is_going(last: _Search) -> Array:
            return jnp.any(last.is_open) & (last.nudge < 1) & (unit > 0)

        start = _Search(jnp.zeros_like(unit), y, y, jnp.zeros_like(y), jnp.ones(y.shape, bool))
        end = while_loop(is_going, turn, start, (system, t, y))
        stair = end.noise / jnp.abs(end.tangent)
        is_stair = responds(end.tangent) & ~end.is_open & (stair > jnp.max(own))
        error = jnp.max(
            jnp.where(is_stair, jnp.minimum(stair, end.noise * span.astype(y.dtype)), 0)
        )
        return jnp.maximum(jnp.minimum(_GROWTH * error, most), least)

    return cond_any(unit > 0, searched, least, (system, t, y))


def _with_tangent(field: Traced, t: Array, y: Array, direction: Array) -> list[Array]:
    if field.has_forward_mode():
        return field.with_tangent(t, y, direction)
    return [field(t, y), linear_map(lambda y: field(t, y), y)(direction)]
