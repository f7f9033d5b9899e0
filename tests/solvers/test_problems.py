"""Published problems, against their reference solutions."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import isocline as iso
from benchmarks.problems import PROBLEMS, reference_error

from ..support import linear, named, run, sliced, solve

# Each with a tolerance that reaches 1e-6, and a bound on the steps that takes.
SMALL_ODES = {
    "lotka_volterra": (1e-8, 330),
    "lorenz": (1e-9, 1000),
    "arenstorf": (1e-12, 2600),
    "pleiades": (1e-10, 1000),
    "robertson": (1e-7, 220),
    "robertson_long": (1e-7, 450),
    "vanderpol": (1e-7, 1350),
    "hires": (1e-7, 440),
    "orego": (1e-7, 1800),
    "pollution": (1e-7, 40),
}


@pytest.mark.parametrize("name", SMALL_ODES)
def test_reaches_one_in_a_million_with_bounded_work(name):
    rtol, most_steps = SMALL_ODES[name]
    solution = run(name, iso.Rodas5P() if PROBLEMS[name].stiff else iso.Tsit5(), rtol)
    assert reference_error(PROBLEMS[name], solution.ys) < 1e-6
    assert solution.stats["num_steps"] <= most_steps
    assert solution.stats["num_rejected_steps"] <= 0.1 * solution.stats["num_steps"]


@pytest.mark.parametrize(
    "name, method",
    [
        ("robertson", "Rodas3P"),
        ("robertson", "Rodas4P"),
        *(("lotka_volterra", name) for name in ["Bosh3", "Dopri5", "Dopri8", "Vern7", "Vern9"]),
    ],
)
@pytest.mark.thorough
def test_error_follows_the_tolerance(name, method):
    for rtol in (1e-5, 1e-8):
        solution = run(name, getattr(iso, method)(), rtol)
        assert reference_error(PROBLEMS[name], solution.ys) < 500 * rtol


STIFF_ODES = [name for name in SMALL_ODES if PROBLEMS[name].stiff]
DAES = ["robertson_dae", "transistor"]


@sliced(
    "method, name",
    [
        *itertools.product(["Radau5", "BDF", "Auto"], STIFF_ODES),
        *itertools.product(["Rodas5P", "Radau5", "BDF", "Auto"], DAES),
    ],
    quick=[
        ("BDF", "robertson"),
        ("BDF", "hires"),
        ("Auto", "vanderpol"),
        ("Rodas5P", "transistor"),
    ],
    thorough=[("BDF", "pollution"), ("BDF", "transistor"), ("Radau5", "robertson_dae")],
)
def test_each_stiff_family_reaches_one_in_a_million(method, name):
    solution = run(name, named(method), 1e-10 if method == "BDF" else 1e-8)
    assert reference_error(PROBLEMS[name], solution.ys) < 1e-6
    assert solution.stats["num_rejected_steps"] <= 0.1 * solution.stats["num_steps"]


@sliced(
    "method, name",
    [
        *itertools.product(["Rodas5P", "Radau5", "BDF", "Auto"], STIFF_ODES + DAES),
        *itertools.product(["Kvaerno5", "KenCarp4"], STIFF_ODES),
    ],
    thorough=[
        *itertools.product(["Rodas5P", "Radau5", "BDF"], ["robertson_long"]),
        *itertools.product(["Rodas5P"], ["vanderpol", "hires"]),
        ("Kvaerno5", "robertson_long"),
        ("Rodas5P", "transistor"),
    ],
)
def test_stiff_problems_in_float32(method, name):
    solution = run(name, named(method), 1e-4, np.float32)
    assert solution.ys.dtype == np.float32
    assert reference_error(PROBLEMS[name], solution.ys) < 1e-2


@sliced("method", ["Tsit5", "Rodas5P", "Radau5", "BDF", "Auto"], quick=["Rodas5P", "BDF"])
def test_a_tolerance_beyond_the_precision_is_reported(method):
    with pytest.raises(iso.SolverError, match=r"more digits.* y\[0\] was 1.0") as caught:
        run("robertson_long", named(method), 1e-9, np.float32)
    assert caught.value.result == iso.RESULTS.tolerance_too_tight
    assert caught.value.solution.stats["num_steps"] == 1


def test_a_state_that_outgrows_its_absolute_tolerance():
    options = dict(
        args=np.array(1.0), stepsize_controller=iso.PIDController(0.0, 1e-6), throw=False
    )
    solution = solve(linear, 1.0, 0.0, 40.0, saveat=iso.SaveAt(t1=True), max_steps=10**5, **options)
    assert solution.result == iso.RESULTS.tolerance_too_tight
    assert 1e10 < solution.ys[0] < 1e12


def test_inverting_keeps_mass_conserved_over_eleven_decades():
    solution = run("robertson_long", iso.Rodas5P(), 1e-7)
    np.testing.assert_allclose(solution.ys.sum(axis=1), 1, rtol=1e-11)


@pytest.mark.thorough
def test_a_system_too_large_to_invert():
    n = 60
    laplacian = n**2 * (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n))
    y0 = np.random.default_rng(0).uniform(size=n)
    solution = solve(lambda t, y, a: a @ y, y0, 0.0, 0.1, args=laplacian, solver=iso.Rodas5P())
    np.testing.assert_allclose(solution.ys[0], expm(0.1 * laplacian) @ y0, atol=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("solver", [iso.Rodas3P(), iso.Rodas4P(), iso.Rodas5P()], ids=str)
def test_values_between_long_stiff_steps_meet_the_tolerance(solver):
    def field(t, y, args):
        return -1e6 * (y - jnp.sin(t)) + jnp.cos(t)

    ts = np.linspace(0, 10, 201)
    solution = solve(field, 0.0, 0.0, 10.0, solver=solver, tol=1e-6, saveat=iso.SaveAt(ts=ts))
    np.testing.assert_allclose(solution.ys, np.sin(ts), atol=1e-5)


@pytest.mark.parametrize("solver", [iso.Rodas3P(), iso.Rodas4P(), iso.Rodas5P()], ids=str)
def test_a_rate_that_saturates_within_a_step(solver):
    """Michaelis-Menten uptake is very stiff until its input exceeds 1, and then not at all."""

    def field(t, y, args):
        half_saturation, inflow, ramp = args
        return inflow + ramp * t - y / (half_saturation + jnp.abs(y))

    for args, dt0, expected in [
        ([1e-6, 0, 0.2], 1e-3, 2.5),
        ([1e-9, 0, 0.2], 1.0, 2.5),
        ([1e-9, 2, 0], 0.1, 10),
    ]:
        solution = solve(
            field, 0.0, 0.0, 10.0, dt0=dt0, args=np.array(args), solver=solver, tol=1e-6
        )
        np.testing.assert_allclose(solution.ys, [expected], rtol=1e-3)
        assert solution.stats["num_steps"] < 1000


def test_a_fast_exchange_that_is_switched_off_in_float32():
    def field(t, y, rate):
        exchange = jnp.where(t < 1, rate, 0) * (y[0] - y[1])
        return jnp.stack([-exchange, exchange - y[1]])

    for rate in np.float32([[1e4], [1e5], [1e6], [1e7], [1e9]]):
        options = dict(args=rate.reshape(()), solver=iso.Rodas5P(), tol=1e-4)
        solution = solve(field, np.ones(2, np.float32), 0.0, 10.0, **options)
        np.testing.assert_allclose(solution.ys[0, 0], np.exp(-0.5), rtol=2e-3)
