"""Step size control, and the counters of work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline import RESULTS
from isocline.integrate.controllers.fast_math import fast_exp, fast_log

from ..support import decay, each_direction, each_family, linear, solve, solve_fixed

STEPS = iso.SaveAt(t0=True, steps=True)


def step_lengths(solution):
    return np.abs(np.diff(solution.ts[np.isfinite(solution.ts)]))


@each_family
def test_the_first_step_follows_the_time_scale(solver):
    firsts = []
    for rate in (1e-9, 1.0, 1e12):
        options = dict(args=jnp.array(-rate), solver=solver, saveat=STEPS)
        solution = solve(linear, 1.0, 0.0, 5 / rate, **options)
        assert solution.stats["num_rejected_steps"] == 0
        firsts.append(rate * step_lengths(solution)[0])
    np.testing.assert_allclose(firsts, firsts[1], rtol=1e-6)
    assert firsts[1] > 0.1 * rate * step_lengths(solution)[2]


@pytest.mark.parametrize("rtol, atol", [(1e-6, 0.0), (0.0, 1e-6), (1e-5, 1e-35)])
def test_a_start_at_zero_with_extreme_tolerances_in_float32(rtol, atol):
    def field(t, y, args):
        return jnp.stack([jnp.cos(t), 0 * t])

    controller = iso.PIDController(rtol, atol)
    solution = solve(field, np.float32([0, 0]), stepsize_controller=controller)
    np.testing.assert_allclose(solution.ys, [[np.sin(1), 0]], atol=1e-5)


def two_scales(t, y, args):
    return jax.tree.map(lambda leaf: leaf * jnp.array([-0.1, -5.0]), y)


@each_family
@pytest.mark.parametrize(
    "y0, atol",
    [
        (np.array([1, 1e-10]), np.array([1e-6, 1e-20])),
        (np.array([1, 1e-10]), [1e-6, 1e-20]),
        ({"a": np.array([1, 1e-10])}, {"a": np.array([1e-6, 1e-20])}),
        ({"a": np.array([1, 1e-10]), "b": (np.ones(2),)}, {"a": 1e-20, "b": 1.0}),
    ],
    ids=["array", "list", "pytree", "prefix"],
)
def test_tolerances_for_each_component(solver, y0, atol):
    controller = iso.PIDController(1e-6, atol)
    solution = solve(two_scales, y0, solver=solver, stepsize_controller=controller)
    assert jax.tree.leaves(solution.ys)[0][0, 1] == pytest.approx(1e-10 * np.exp(-5), 1e-4, abs=0)


def test_a_norm_of_ones_own_sees_the_pytree():
    def field(t, y, args):
        return {"slow": -y["slow"], "ignored": jnp.cos(50 * t)}

    def steps(**norm):
        controller = iso.PIDController(1e-8, 1e-8, **norm)
        y0 = {"slow": 1.0, "ignored": 0.0}
        return solve(field, y0, stepsize_controller=controller).stats["num_steps"]

    assert steps(norm=lambda error: jnp.abs(error["slow"])) < steps() / 4


@each_direction
def test_dtmin_and_dtmax(sign):
    def bounded(tol, **bounds):
        options = dict(stepsize_controller=iso.PIDController(tol, tol, **bounds), saveat=STEPS)
        return solve(decay, 1.0, 0.0, sign, dt0=sign, throw=False, **options)

    np.testing.assert_allclose(step_lengths(bounded(1e-2, dtmin=0.0, dtmax=0.125)), [0.125] * 8)
    np.testing.assert_allclose(step_lengths(bounded(1e-14, dtmin=0.25, dtmax=1.0)), [0.25] * 4)
    assert bounded(1e-14, dtmin=0.25, force_dtmin=False).result == RESULTS.dt_min_reached
    assert "`dtmax`" in bounded(1e-2, dtmin=0.0, dtmax=-1.0).explain()


def test_gains_calm_the_steps_at_the_stability_limit():
    def field(t, y, args):
        return jnp.array([[-500.0, 1000], [-1000, -500]]) @ (y - jnp.cos(t))

    def run(**gains):
        controller = iso.PIDController(1e-4, 1e-4, **gains)
        return solve(field, jnp.zeros(2), stepsize_controller=controller)

    plain, calm = run(), run(pcoeff=0.4, icoeff=0.3, dcoeff=0.01)
    assert calm.stats["num_rejected_steps"] < plain.stats["num_rejected_steps"] / 2
    np.testing.assert_allclose(calm.ys, plain.ys, atol=1e-3)


def test_factormax_limits_growth():
    controller = iso.PIDController(1e-3, 1e-3, factormax=2.0)
    lengths = step_lengths(
        solve(decay, 1.0, dt0=1e-6, stepsize_controller=controller, saveat=STEPS)
    )
    np.testing.assert_allclose(lengths[1:10] / lengths[:9], 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dividing_the_span_evenly_never_leaves_a_sliver(dtype):
    random = np.random.default_rng(2)
    t0, span = random.uniform(-3, 3, (2, 200)).astype(dtype)
    counts = random.integers(1, 300, 200)

    def steps(t0, span, count):
        dt0 = span / count.astype(dtype)
        return solve_fixed(decay, dtype(1), t0, t0 + span, dt0, solver=iso.Euler()).stats[
            "num_steps"
        ]

    np.testing.assert_array_equal(jax.vmap(steps)(t0, span, counts), counts)


@each_direction
def test_step_to(sign):
    def run(ts):
        options = dict(stepsize_controller=iso.StepTo(sign * np.array(ts)), saveat=STEPS)
        return solve(decay, 1.0, 0.0, sign, solver=iso.Euler(), max_steps=3, throw=False, **options)

    solution = run([0, 0.1, 0.7, 1])
    np.testing.assert_array_equal(solution.ts, sign * np.array([0, 0.1, 0.7, 1]))
    np.testing.assert_allclose(solution.ys[-1], np.prod(1 - sign * np.array([0.1, 0.6, 0.3])))
    for index, ts in [(0, [0.05, 0.1, 0.7, 1]), (2, [0, 0.7, 0.7, 1]), (3, [0, 0.1, 0.7, 0.9])]:
        assert run(ts).result == RESULTS.invalid_times
        assert f"ts[{index}] is {sign * ts[index]}" in run(ts).explain()


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["Heun", "Vern7", "Rodas3P", "Rodas5P"])
def test_counters_match_the_calls_made(method):
    calls = {"field": 0, "jac": 0}

    def counted(name, function):
        def count(y):
            calls[name] += 1
            return function(y)

        return lambda t, y, args: jax.experimental.io_callback(
            count, jax.eval_shape(function, y), y
        )

    term = iso.ODETerm(counted("field", lambda y: -y * y), jac=counted("jac", lambda y: -2 * y))
    options = dict(solver=getattr(iso, method)(), tol=1e-4, saveat=iso.SaveAt(ts=[0.5]))
    stats = solve(term, 1.0, 0.0, 9.0, **options).stats
    jax.effects_barrier()
    assert stats["num_field_evaluations"] == calls["field"]
    assert stats["num_jacobians"] == stats["num_factorisations"] == calls["jac"]
    assert calls["jac"] == (stats["num_steps"] if method.startswith("Rodas") else 0)


def test_rough_functions_are_as_accurate_as_stated():
    x = np.geomspace(1e-37, 1e37, 5000)
    np.testing.assert_allclose(fast_log(jnp.asarray(x)), np.log(x), atol=0.0301)
    assert np.all(fast_log(jnp.array([np.nan, -np.nan, np.inf, 1e300])) > 88)
    for least, most, error in [(0.5, 2, 0.003), (0.2, 10, 0.04)]:
        factors = np.geomspace(least, most, 100)
        np.testing.assert_allclose(fast_exp(jnp.log(factors)), factors, rtol=error)


def test_the_first_step_does_not_skip_an_early_input():
    def field(t, y, args):
        return -1e-4 * y + t * jnp.exp(-t)

    for tol in (1e-4, 1e-8):
        exact = np.exp(-1) * (1 + 1 / (1 - 1e-4) ** 2)
        np.testing.assert_allclose(solve(field, 1.0, 0.0, 1e4, tol=tol).ys, [exact], rtol=50 * tol)


def test_a_stretched_last_step_is_not_retried_for_ever():
    def spin(t, y, args):
        return 3 * jnp.stack([y[1], -y[0]])

    for t1, dtmin in [(1.1, 0.1), (0.9, 0.3), (7.0, 0.7)]:
        controller = iso.PIDController(1e-12, 1e-12, dtmin=dtmin)
        solution = solve(spin, np.array([1.0, 0]), 0.0, t1, stepsize_controller=controller)
        assert solution.stats["num_steps"] == round(t1 / dtmin)

    def result(t1):
        options = dict(stepsize_controller=iso.PIDController(1e-4, 1e-4, safety=1.0), throw=False)
        return solve(spin, np.float32([1, 0]), np.float32(1e5), t1, **options).result

    assert np.all(
        iso.is_successful(jax.vmap(result)(np.linspace(1e5 + 0.1, 1e5 + 10, 1000, dtype="f")))
    )
