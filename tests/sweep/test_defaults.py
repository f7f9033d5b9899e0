"""`solve` and its first derivatives with no options, in any units, against closed forms.

Each model is written for a state u, a time s and a parameter p of order one. A seed picks the units
of all three, and the numbers. Seeds share a few programs, so thousands take only minutes.
"""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import isocline as iso

from ..support import sliced

FIRST, LAST = map(int, os.environ.get("ISOCLINE_SWEEP", "0:2000").split(":"))
ALLOWED = 1000 * 1e-6
SHARES = np.linspace(0, 1, 12)
# Copies of the model, each at its own speed and written out, for fields of 5 to 500 operations.
COPIES = (1, 6, 40)
MODES = {"reverse": jax.jacrev, "forward": jax.jacfwd}


class Model(NamedTuple):
    field: Callable  # of (s, u, p, c), where c is a constant
    exact: Callable  # of (s, u0, p, c)
    draw: Callable  # gives u0, p, c and the duration


def between(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def small(rng):
    return rng.choice([0, 1e-9, 1e-6, 1e-3, 1]) * rng.uniform(0.5, 1)


def substrate(s, u0, p, c):
    """It solves u + c log u = u0 + c log u0 − p s, which is convex in log u."""

    def newton(_, x):
        return x - (jnp.exp(x) - u0 + c * (x - jnp.log(u0)) + p * s) / (jnp.exp(x) + c)

    return jnp.exp(jax.lax.fori_loop(0, 60, newton, jnp.log(u0)))


def limited(s, u0, p, c):
    late = s - (u0 - c) / (p * c)
    return jnp.where(late < 0, u0 - p * c * s, c * jnp.exp(-p * jnp.maximum(late, 0)))


MODELS = {
    "forced": Model(
        lambda s, u, p, c: p * jnp.sin(s) - c * u,
        lambda s, u0, p, c: (
            u0 * jnp.exp(-c * s) + p * (c * jnp.sin(s) - jnp.cos(s) + jnp.exp(-c * s)) / (1 + c**2)
        ),
        lambda rng: (small(rng), small(rng), between(rng, 1e-2, 1e3), between(rng, 1, 100)),
    ),
    "near rest": Model(
        lambda s, u, p, c: c * (p - u),
        lambda s, u0, p, c: p + (u0 - p) * jnp.exp(-c * s),
        lambda rng: (1 + small(rng), 1.0, between(rng, 1e-1, 1e4), between(rng, 1, 30)),
    ),
    "seeded growth": Model(
        lambda s, u, p, c: p * u * (1 - u / c),
        lambda s, u0, p, c: c * u0 / (u0 + (c - u0) * jnp.exp(-p * s)),
        lambda rng: (small(rng), small(rng), between(rng, 0.5, 2), between(rng, 1, 5)),
    ),
    "saturated": Model(
        lambda s, u, p, c: -p * u / (c + u),
        substrate,
        lambda rng: (*rng.uniform(0.5, 1, 2), between(rng, 1e-6, 1), between(rng, 0.5, 10)),
    ),
    "kinked": Model(
        lambda s, u, p, c: -p * jnp.minimum(u, c),
        limited,
        lambda rng: (*rng.uniform(1, 2, 2), between(rng, 0.1, 0.9), between(rng, 1, 30)),
    ),
}
PROGRAMS = [(name, copies, mode) for name in MODELS for copies in COPIES for mode in MODES]


@functools.cache
def programs(name, copies, mode):
    """By Isocline and in closed form: the values, and their derivatives in u0 and in p."""
    model, speeds = MODELS[name], np.linspace(1, 1.5, copies)
    weights = np.linspace(1, 2, copies) / copies

    def solved(given, c, duration, units):
        of_state, of_time, of_parameter = units

        def field(t, y, a):
            s, p = t / of_time, a / of_parameter
            slopes = [k * model.field(k * s, y[i] / of_state, p, c) for i, k in enumerate(speeds)]
            return jnp.stack(slopes) * (of_state / of_time)

        y0, ts = jnp.full(copies, given[0]), SHARES * duration * of_time
        solution = iso.solve(field, y0, ts, given[1], throw=False)
        values = solution.ys @ weights / of_state
        return values, (values, iso.is_successful(solution.result))

    def by_solver(x, c, duration, units):
        own = units[::2]
        slopes, (values, succeeded) = MODES[mode](solved, has_aux=True)(x * own, c, duration, units)
        return jnp.column_stack([values, slopes * own]), succeeded

    def exact(x, c, duration):
        def values(x):
            at = jnp.vectorize(lambda s: model.exact(s, *x, c))
            return at(np.outer(SHARES, speeds) * duration) @ weights

        return jnp.column_stack([values(x), jax.jacfwd(values)(x)])

    return jax.jit(by_solver), jax.jit(exact)


def error_of(seed):
    """The largest, as a share of the largest value or derivative of its kind; inf for a failure."""
    rng, program = np.random.default_rng(seed), PROGRAMS[seed % len(PROGRAMS)]
    *x, c, duration = map(float, MODELS[program[0]].draw(rng))
    # Time runs either way.
    units = 10 ** rng.uniform([-18, -9, -18], [18, 9, 18]) * [1, rng.choice([1, -1]), 1]
    by_solver, exact = programs(*program)
    found, succeeded = by_solver(np.array(x), c, duration, units)
    # A peak may lie between the saved times.
    sizes = np.max([np.abs(exact(np.array(x), c, duration * k)) for k in (0.01, 0.1, 1)], (0, 1))
    errors = np.abs(found - exact(np.array(x), c, duration)).max(axis=0)
    return np.max(errors / np.maximum(sizes, 1e-300)) if succeeded else np.inf


@sliced(
    "name, copies, mode", PROGRAMS, thorough=[("forced", 1, "reverse"), ("kinked", 6, "forward")]
)
def test_values_and_first_derivatives_are_within_a_thousand_tolerances(name, copies, mode):
    place = PROGRAMS.index((name, copies, mode))
    errors = {seed: error_of(seed) for seed in range(FIRST, LAST) if seed % len(PROGRAMS) == place}
    assert not {seed: error for seed, error in errors.items() if not error < ALLOWED}
