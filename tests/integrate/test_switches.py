"""An input that switches with time is never stepped over in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import isocline as iso
from isocline.system.flatten import flatten_system
from isocline.system.switches import may_hide_a_pulse

from ..support import close, solve, solve_fixed

KNOTS = np.arange(50.0)
LINE = iso.LinearInterpolation(KNOTS, KNOTS % 3)


def in_a_loop(t, y):
    return lax.scan(lambda total, start: (total + (t > start) * y, None), 0 * y, KNOTS)[0]


PULSES = {
    "remainder": lambda t, y: jnp.where(t % 24 < 8, 1.0, 0.0),
    "window": lambda t, y: ((t > 3) & (t < 4)) * y,
    "distance": lambda t, y: jnp.where(jnp.abs(t - 5) < 0.1, y, 0),
    "square wave": lambda t, y: jnp.sign(jnp.sin(t)),
    "rectified wave": lambda t, y: jnp.maximum(jnp.sin(t) - 0.9, 0),
    "two steps": lambda t, y: jnp.heaviside(t - 1, 0) - jnp.heaviside(t - 2, 0),
    "a step that fades": lambda t, y: jnp.where(t > 5, jnp.exp(500 - 100 * t), 0),
    "floor": lambda t, y: jnp.cos(jnp.floor(t)),
    "index": lambda t, y: jnp.asarray(KNOTS)[t.astype(int)],
    "search": lambda t, y: jnp.asarray(KNOTS)[jnp.searchsorted(KNOTS, t)],
    "table": lambda t, y: jnp.interp(t, KNOTS, KNOTS % 3),
    "path": lambda t, y: LINE.evaluate(t),
    "branch": lambda t, y: lax.cond(y > 0, lambda: y * (jnp.cos(t) > 0), lambda: y),
    "call": jax.jit(lambda t, y: y * (jnp.cos(t) > 0)),
    "loop": in_a_loop,
    "while": lambda t, y: lax.while_loop(lambda x: x > 24, lambda x: x - 24, t),
}
HARMLESS = {
    "smooth": lambda t, y: jnp.sin(t) * jnp.exp(-t) + jnp.sinc(t) + jax.nn.sigmoid(t) + t**1.5,
    "softplus": lambda t, y: jax.nn.softplus(jnp.sin(t)) + jnp.abs(jnp.cos(t)),
    "one step": lambda t, y: jnp.where(t / 60 > 5, y, 1),
    "one step, used twice": lambda t, y: jnp.where(t < 5, y, 1) * jnp.where(t >= 5, 2, y),
    "ramp": lambda t, y: jnp.clip(t / 5, 0, 1),
    "of the state": lambda t, y: jnp.where(y > jnp.sin(t), jnp.floor(y), 1),
    "network": lambda t, y: jnp.sum(jax.nn.relu(KNOTS * jnp.sin(t))),
    "unused": lambda t, y: (t % 3 < 1, jnp.sin(t))[1],
}


@pytest.mark.parametrize("name", PULSES | HARMLESS)
def test_which_inputs_can_hide_a_pulse(name):
    term = iso.ODETerm(lambda t, y, _: (PULSES | HARMLESS)[name](t, y) - y)
    system, _ = flatten_system(term, jnp.zeros(()), jnp.ones(()), None)
    assert may_hide_a_pulse(system) == (name in PULSES)


def shifts(t, y, _):
    return jnp.where(t % 24 < 8, 1.0, 0.0) - 0.01 * y


def test_the_warning_names_the_fix_at_the_users_line_and_the_fix_gives_the_right_value():
    hours = np.arange(241.0)
    with pytest.warns(UserWarning, match="`jump_ts`") as caught:
        jax.eval_shape(lambda: iso.solve(shifts, 0.0, hours, solver=iso.Heun()))
    assert [warning.filename for warning in caught] == [__file__]
    solution = iso.solve(shifts, 0.0, hours, solver=iso.Tsit5(), jump_ts=hours[::8])
    each_day = 100 * (1 - np.exp(-0.08)) * np.exp(-0.16)
    close(solution.ys[-1], each_day * np.exp(-0.24 * np.arange(10)).sum(), 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("native", ["auto", False])
def test_a_differentiated_batch_of_diffeqsolve_warns_too(native):
    def end(y0):
        return solve(shifts, y0, 0.0, -30.0, solver=iso.Heun(), native=native).ys[0]

    with pytest.warns(UserWarning, match="`jump_ts`"):
        jax.eval_shape(jax.vmap(jax.grad(end)), np.ones(2))


@pytest.mark.thorough
def test_a_user_who_has_seen_to_it_is_not_warned():
    for options in dict(step_ts=[8.0]), dict(jump_ts=[]), dict(dtmax=1.0):
        jax.eval_shape(lambda own=options: iso.solve(shifts, 0.0, [0, 9], solver=iso.Heun(), **own))
    jax.eval_shape(lambda: solve_fixed(shifts, 0.0, 0.0, 9.0, 1.0, solver=iso.Euler()))
