"""Each cause of failure has its code, and a message with the numbers and the cure."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from benchmarks.problems import PROBLEMS
from isocline import RESULTS

from ..support import decay, each_direction, each_family, linear, sliced, solve, solve_fixed, square


def failure(*arguments, run=solve, **options):
    with pytest.raises(iso.SolverError) as raised:
        run(*arguments, **options)
    return raised.value


def reported_time(message):
    return float(re.search(r"t = (-?[\d.e+-]*\d)", message)[1])


@each_family
@pytest.mark.parametrize(
    "y0, t0, t1, facts",
    [
        (np.nan, 0.0, 1.0, "y0 is NaN"),
        (np.inf, 0.0, -1.0, "y0 is inf"),
        (1.0, 0.0, np.nan, "t1 is NaN"),
        (1.0, np.nan, 1.0, "t0 is NaN"),
        (1.0, -np.inf, 1.0, "t0 is -inf"),
    ],
)
def test_nonfinite_input_stops_at_once(solver, y0, t0, t1, facts):
    error = failure(decay, y0, t0, t1, solver=solver)
    assert error.result == RESULTS.nonfinite_input
    assert facts in str(error)
    assert error.solution.stats["num_steps"] == 0


def test_names_the_path_of_a_nonfinite_input():
    y0 = {"a": jnp.ones(2), "b": jnp.ones((2, 2), complex).at[1, 0].set(complex(1, np.inf))}
    assert "y0['b'][1, 0] is inf" in str(failure(decay, y0))

    args = {"limit": np.inf, "name": "x", "rates": jnp.array([1.0, np.nan])}
    error = failure(lambda t, y, args: args["rates"] * y, jnp.ones(2), args=args)
    assert error.result == RESULTS.nonfinite_input
    assert "args['rates'][1] is NaN" in str(error)


def test_an_infinite_end_needs_a_step_limit():
    assert "t1 is inf" in str(failure(decay, 1.0, 0.0, np.inf, max_steps=None))
    for field in (decay, lambda t, y, args: 0.0):
        solution = solve(field, 1.0, 0.0, np.inf, max_steps=500, throw=False)
        assert solution.result == RESULTS.max_steps_reached
        assert np.isfinite(solution.ts[0]) and np.isfinite(solution.ys[0])


@pytest.mark.parametrize("method", ["Tsit5", "Dopri8", "Vern9", "Rodas4P", "Rodas5P"])
@each_direction
def test_blow_up_is_a_vanishing_step(method, sign):
    saveat = iso.SaveAt(ts=[0.5 * sign, 1.5 * sign])
    options = dict(args=jnp.array(sign), solver=getattr(iso, method)(), saveat=saveat)
    error = failure(square, jnp.array([0.1, 1.0]), 0.0, 2 * sign, **options)
    assert error.result == RESULTS.step_vanished
    assert reported_time(str(error)) == pytest.approx(sign, abs=1e-6)
    assert "y[1]" in str(error) and "max_steps" not in str(error)
    assert error.solution.stats["num_steps"] < 2500
    np.testing.assert_allclose(error.solution.ys[:, 1], [2, np.inf], rtol=1e-6)


@each_family
def test_blow_up_in_float32(solver):
    error = failure(square, jnp.float32(1), 0.0, 2.0, args=1.0, solver=solver, tol=1e-4)
    assert error.result == RESULTS.step_vanished
    assert reported_time(str(error)) == pytest.approx(1, abs=1e-3)


def test_a_blow_up_that_outlasts_the_step_limit_is_still_named():
    error = failure(square, 1.0, 0.0, 2.0, args=1.0, max_steps=300)
    assert error.result == RESULTS.max_steps_reached
    assert "blow up" in str(error)


def spoilt_after_half(t, y, args):
    late = jnp.where(jnp.abs(t) > 0.5, jnp.nan, 0)
    return {"a": y["b"][1], "b": jnp.stack([y["a"], late])}


@each_family
@each_direction
@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.filterwarnings("ignore:The vector field switches with time")
def test_nonfinite_field_gives_the_time_and_the_component(solver, sign, fixed):
    y0 = {"a": 1.0, "b": jnp.ones(2)}
    options = dict(solver=solver, saveat=iso.SaveAt(ts=[0.25 * sign, 0.75 * sign]))
    if fixed:
        error = failure(spoilt_after_half, y0, 0.0, sign, sign / 8, run=solve_fixed, **options)
    else:
        error = failure(spoilt_after_half, y0, 0.0, sign, **options)
    assert error.result == RESULTS.nonfinite
    assert "NaN for y['b'][1]" in str(error)
    assert reported_time(str(error)) == pytest.approx(0.5 * sign)
    assert error.solution.stats["num_steps"] < 400
    np.testing.assert_allclose(error.solution.ys["a"], [1 + 0.25 * sign, np.inf])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_domain_boundary_far_from_zero_does_not_stall_the_solve(dtype):
    def field(t, y, args):
        return 1 + 0 * jnp.sqrt(1000 - y)

    error = failure(field, dtype(999), 0.0, 2.0, tol=1e-5)
    assert error.result == RESULTS.nonfinite
    assert reported_time(str(error)) == pytest.approx(1, abs=1e-3)


def test_overflow_with_fixed_steps_is_no_success():
    error = failure(linear, 1.0, 0.0, 1000.0, 1.0, run=solve_fixed, args=-1e3)
    assert error.result == RESULTS.nonfinite


@each_family
def test_a_step_that_leaves_the_domain_is_retried(solver):
    solution = solve(lambda t, y, args: -(y**1.5), 1.0, 0.0, 10.0, dt0=5.0, solver=solver)
    assert solution.stats["num_rejected_steps"] > 0
    np.testing.assert_allclose(solution.ys, [1 / 36], rtol=1e-6)


@each_direction
@pytest.mark.parametrize(
    "dt0, ts, named, value",
    [
        (-0.1, [0.1, 0.2, 0.3], "dt0 is", -0.1),
        (0.0, [0.1, 0.2, 0.3], "dt0 is", 0.0),
        (0.1, [0.1, 0.7, 0.3], "ts[2] is", 0.3),
        (0.1, [0.1, 0.2, 1.001], "ts[2] is", 1.001),
        (0.1, [-1e-9, 0.2, 0.3], "ts[0] is", -1e-9),
    ],
)
def test_bad_times_are_named_with_their_value(sign, dt0, ts, named, value):
    saveat = iso.SaveAt(ts=sign * np.array(ts))
    error = failure(decay, 1.0, 0.0, sign, dt0=sign * dt0, saveat=saveat)
    assert error.result == RESULTS.invalid_times
    assert f"{named} {sign * value}" in str(error)
    assert np.all(np.isinf(error.solution.ys))


def test_a_nan_save_time_is_refused():
    error = failure(decay, 1.0, dt0=0.1, saveat=iso.SaveAt(ts=[0.1, np.nan, 0.3]))
    assert "ts[1] is NaN" in str(error)


@pytest.mark.parametrize("rtol, atol", [(-1e-3, 1e-2), (1e-3, np.nan), (0.0, 0.0)])
def test_bad_tolerances(rtol, atol):
    error = failure(decay, 1.0, stepsize_controller=iso.PIDController(rtol, atol))
    assert error.result == RESULTS.invalid_tolerance


@pytest.mark.parametrize("method", ["Tsit5", "Heun", "Vern7"])
@each_direction
def test_step_limit_says_that_a_problem_looks_stiff(method, sign):
    robertson = PROBLEMS["robertson"]
    options = dict(args=sign * robertson.args, solver=getattr(iso, method)())
    error = failure(robertson.f, robertson.y0, 0.0, sign * 1e5, **options)
    assert error.result == RESULTS.max_steps_reached
    assert "looks stiff" in str(error) and "Rodas5P" in str(error)


@pytest.mark.parametrize("tol", [1e-3, 1e-9])
@pytest.mark.parametrize("method", ["Tsit5", "Vern7"])
def test_step_limit_does_not_call_an_oscillation_stiff(method, tol):
    lorenz = PROBLEMS["lorenz"]
    options = dict(args=lorenz.args, solver=getattr(iso, method)(), tol=tol)
    error = failure(lorenz.f, lorenz.y0, 0.0, 1e5, **options)
    assert error.result == RESULTS.max_steps_reached
    assert "raise `max_steps`" in str(error) and "stiff" not in str(error)


def test_step_limit_with_fixed_steps_keeps_the_last_state():
    error = failure(decay, 1.0, 0.0, 1.0, 0.1, run=solve_fixed, max_steps=4)
    assert "fixed steps" in str(error)
    np.testing.assert_allclose([error.solution.ts[0], error.solution.ys[0]], [0.4, np.exp(-0.4)])
    assert solve_fixed(decay, 1.0, 0.0, 0.4, 0.1, max_steps=4).result == RESULTS.successful


@pytest.mark.parametrize("size", [1, 40])
def test_singular_matrix(size):
    solver = iso.Rodas5P()
    options = dict(args=1 / (0.1 * solver.tableau.gamma), solver=solver)
    error = failure(linear, jnp.ones(size), 0.0, 1.0, 0.1, run=solve_fixed, **options)
    assert error.result == RESULTS.singular
    assert "t = 0 and had size 0.1" in str(error)


def test_an_adaptive_solve_steps_around_a_singular_matrix():
    solver = iso.Rodas5P()
    solution = solve(linear, 1.0, dt0=1.0, args=1 / solver.tableau.gamma, solver=solver)
    np.testing.assert_allclose(solution.ys, [np.exp(1 / solver.tableau.gamma)], rtol=1e-6)


def test_states_in_very_different_units_are_not_singular():
    matrix = np.array([[-1.0, 1e-20], [1e20, -2.0]])
    solution = solve_fixed(
        lambda t, y, a: a @ y,
        np.array([1, 1e20]),
        0.0,
        1.0,
        0.02,
        args=matrix,
        solver=iso.Rodas5P(),
    )
    values, vectors = np.linalg.eigh([[-1.0, 1], [1, -2]])
    expected = vectors @ (np.exp(values) * (vectors.T @ [1, 1]))
    np.testing.assert_allclose(solution.ys[0], expected * [1, 1e20], rtol=1e-8)


@each_family
def test_each_member_of_a_batch_has_its_own_outcome(solver):
    def member(y0, t1):
        return solve(square, y0, 0.0, t1, args=1.0, solver=solver, throw=False)

    batch = jax.vmap(member)(jnp.array([0.25, 1, np.nan, 0.25]), jnp.array([2.0, 2, 2, -2]))
    np.testing.assert_array_equal(iso.is_okay(batch.result), [True, False, False, True])
    np.testing.assert_allclose(batch.ys[::3, 0], [0.5, 1 / 6], rtol=1e-6)
    assert batch.stats["num_steps"][0] == member(0.25, 2.0).stats["num_steps"]
    lines = batch.explain().splitlines()
    assert lines[0] == "2 of 4 solves failed."
    assert lines[1].startswith("Batch member 1: The step size vanished")
    assert lines[2].startswith("Batch member 2: `y0` is non-finite")
    with pytest.raises(iso.SolverError, match="Batch member 1"):
        batch.check()


def rubbing(t, y, sign):
    """From 2 it turns at −1.4 and 0.8, and sticks at −0.2, at t = 3π."""
    return sign * jnp.stack([y[1], -y[0] - 0.3 * jnp.sign(y[1])])


@sliced(
    "method, rtol",
    [(m, r) for m in ("Auto", "Tsit5", "Rodas5P", "BDF", "Radau5") for r in (1e-3, 1e-6, 1e-9)],
    quick=[("Auto", 1e-6)],
)
def test_a_body_that_sticks_is_blamed_on_the_jump_in_its_field(method, rtol):
    for sign in (1.0, -1.0):
        options = dict(solver=getattr(iso, method)(), rtol=rtol, max_steps=5000)
        ts = np.array([0, 20 * sign])
        error = failure(rubbing, jnp.array([2.0, 0]), ts, np.array(sign), run=iso.solve, **options)
        assert "vector field jumps" in str(error) and "y[1] jumped" in str(error)
        assert reported_time(str(error)) == pytest.approx(3 * np.pi * sign, rel=100 * rtol + 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "field", [lambda t, y, _: jnp.abs(y) ** 3, lambda t, y, _: -jnp.sign(y) / jnp.abs(y)]
)
def test_a_blow_up_or_a_pole_is_not_taken_for_a_jump(field):
    assert "vector field jumps" not in str(failure(field, 1.0, 0.0, 2.0, tol=1e-10))


def constrained(t, y, which):
    x, z = y
    constraints = [
        lambda: z**3 - jnp.cos(4 * t),
        lambda: z**2 - jnp.cos(4 * t),
        lambda: z - jnp.sqrt(0.25 - t**2),
        lambda: z**3 - 1e3 * jnp.sign(jnp.cos(4 * t)),
    ]
    return jnp.stack([-0.1 * x, jax.lax.switch(which, constraints)])


@sliced("method", ["Auto", "BDF", "Radau5"], quick=["Auto"])
def test_a_constraint_that_turns_singular_is_named_with_its_time(method):
    """But not one that leaves its domain or jumps."""
    options = dict(run=iso.solve, mass_matrix=[1, 0], solver=getattr(iso, method)(), jump_ts=[])
    for sign in (1, -1):
        cusp, fold, domain, jump = (
            str(failure(constrained, np.ones(2), [0.0, sign], np.array(which), **options))
            for which in range(4)
        )
        for message in (cusp, fold):
            assert "turned singular" in message and "y[1]" in message
            assert reported_time(message) == pytest.approx(sign * np.pi / 8)
        assert "NaN for y[1]" in domain and "y[1] jumped" in jump
