"""What only a multistep method has: a past, and an order that changes."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import Polynomial
from scipy.linalg import expm

import isocline as iso
from isocline.solvers.implicit.divided_differences import DividedDifferences
from isocline.solvers.interpolant import Interpolant

from ..support import close, linear, solve, solve_fixed


def past_of(polynomial, ts):
    past = DividedDifferences.along(jnp.zeros(1), 5)
    for before, t in zip(ts, ts[1:]):
        past = past.extended(
            t - before, jnp.array([polynomial(t) - polynomial(before)])
        ).shortened()
    return past


@pytest.mark.parametrize("seed", range(3))
def test_the_past_is_the_polynomial_through_its_points(seed):
    rng = np.random.default_rng(seed)
    quintic = Polynomial(rng.normal(size=6))
    ts, others = (np.sort(np.append(rng.uniform(-1, 1, 5), 1)) for _ in range(2))
    past = past_of(quintic, ts)
    close(quintic(1) + past.terms_after(0.3).sum(), quintic(1.3), 1e-9)
    close(past.at_psi(1 - others[-2::-1]), past_of(quintic, others), 1e-8)
    for degree in range(1, 6):
        fit = Polynomial.fit(ts[-degree - 1 :], quintic(ts[-degree - 1 :]), degree)
        y0, y1 = quintic(ts[-2:])[:, None]
        curve = Interpolant(y0, y1, y1 - y0, past.dense_coeffs(degree))
        close(curve.value(0.3), fit(0.7 * ts[-2] + 0.3), 1e-9)


def test_fixed_steps_raise_the_order_too():
    errors = [
        abs(solve_fixed(linear, 1.0, 0.0, 1.0, h, args=-1.0, solver=iso.BDF()).ys[0] - np.exp(-1))
        for h in (0.02, 0.002)
    ]
    assert errors[1] < errors[0] / 80 < 1e-5


@pytest.mark.thorough
def test_a_fast_oscillation_that_dies_away():
    """Enright, Hull & Lindberg (1975), problem B5, on which high orders are unstable."""
    matrix = np.diag([-10.0, -10, -4, -1, -0.5, -0.1])
    matrix[0, 1], matrix[1, 0] = 100, -100
    options = dict(args=matrix, solver=iso.BDF(), tol=1e-4)
    solution = solve(lambda t, y, a: a @ y, np.ones(6), 0.0, 20.0, **options)
    close(solution.ys[0], expm(20 * matrix).sum(axis=1), atol=1e-3)
    assert solution.stats["num_steps"] < 600


@pytest.mark.thorough
def test_a_gradient_through_replays_that_take_other_steps():
    """In float32 a replay rounds differently, and arrives with a past on other points."""

    def field(t, y, mu):
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def end(mu, solver, tol, checkpoints):
        options = dict(args=mu, solver=solver, adjoint=iso.RecursiveCheckpointAdjoint(checkpoints))
        return solve(field, jnp.array([2, 0], mu.dtype), 0.0, 14.0, tol=tol, **options).ys[0, 0]

    rates = np.linspace(1, 3, 16)
    gradient = jax.vmap(jax.grad(end), (0, None, None, None))
    expected = gradient(rates, iso.Tsit5(), 1e-10, None)
    close(gradient(np.float32(rates), iso.BDF(), 1e-6, 12), expected, 1e-2, 2e-3)


def test_an_order_that_does_not_exist():
    with pytest.raises(ValueError, match="`max_order` must be an integer from 1 to 5, not 6"):
        iso.BDF(6)


@pytest.mark.thorough
def test_uneven_given_steps_stay_stable():
    def error(pattern):
        ts = np.cumsum([0, *np.ones(40), *np.resize(pattern, 360)])
        options = dict(solver=iso.BDF(), stepsize_controller=iso.StepTo(10 * ts / ts[-1]))
        return abs(solve(lambda t, y, _: jnp.cos(t), 0.0, 0.0, 10.0, **options).ys[0] - np.sin(10))

    assert max(error([1, 1, 1, 1, 3]), error([1, 0.02, 0.02])) < 0.05
    assert error(np.random.default_rng(0).uniform(0.8, 1.2, 360)) < 1e-3


@pytest.mark.thorough
def test_the_order_rises_from_steps_that_dtmin_forces():
    options = dict(solver=iso.BDF(), stepsize_controller=iso.PIDController(1e-8, 1e-8, dtmin=1e-3))
    solution = solve(linear, 1 + 0j, 0.0, 10.0, args=1j, **options)
    close(solution.ys[0], np.exp(10j), 1e-5)


@pytest.mark.thorough
def test_xla_does_not_copy_the_factors_that_are_kept():
    def end(y0):
        return solve(lambda t, y, _: -(y**3), y0, solver=iso.BDF(), native=False).ys

    program = jax.jit(end).lower(np.ones(40)).compile().as_text()
    in_loops = program[: program.index("\nENTRY")]
    assert not re.findall(r"%(?:wrapped_)?copy\S* = f64\[40,40\]\S* \w+\(%get-tuple", in_loops)


def test_most_steps_take_one_evaluation():
    """A chain of conversions that is mildly stiff."""
    rates = np.linspace(1, 30, 12)
    matrix = np.diag(rates[:-1], -1) - np.diag(rates)
    options = dict(args=matrix, solver=iso.BDF(), tol=1e-8)
    solution = solve(lambda t, y, a: a @ y, np.ones(12), 0.0, 5.0, **options)
    close(solution.ys[0], expm(5 * matrix).sum(axis=1), atol=1e-7)
    assert solution.stats["num_field_evaluations"] < 1.4 * solution.stats["num_steps"]


def test_a_valve_that_closes_between_two_measurements_of_the_rate():
    """y follows a wave until it is let go. The old Jacobian would go on holding it there."""

    def field(t, y, args):
        rate, closing = args
        return rate * jax.nn.sigmoid((closing - t) * 1e7) * (jnp.sin(t) - y)

    for rate, closing in itertools.product([1e5, 1e9], np.linspace(2, 3, 8)):
        options = dict(args=np.array([rate, closing]), solver=iso.BDF(), tol=1e-6)
        close(solve(field, 0.0, 0.0, 6.0, **options).ys[0], np.sin(closing), atol=1e-4)
