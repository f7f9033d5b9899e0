"""Steps that land on given times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import (
    both_ways,
    close,
    decay,
    each_direction,
    linear,
    named,
    sliced,
    solve,
    solve_mirrored,
)


@each_direction
def test_steps_land_exactly_on_step_ts(sign):
    inner = iso.PIDController(1e-6, 1e-6, step_ts=sign * np.array([0.9, 0.3, 7.0, 0.3, -1.0]))
    controller = iso.ClipStepSizeController(inner, step_ts=sign * np.array([0.1 + 0.2, 0.5, 0, 1]))
    saveat = iso.SaveAt(steps=True)
    solution = solve(decay, 1.0, 0.0, sign, stepsize_controller=controller, saveat=saveat)
    ts = sign * np.asarray(solution.ts[np.isfinite(solution.ts)])
    assert {0.5, 0.9, 1.0} <= set(ts) and np.sum(np.abs(ts - 0.3) < 1e-15) == 1
    assert np.all(np.diff(ts) > 1e-6)
    close(solution.ys[: len(ts)], np.exp(-sign * ts))


@sliced(
    "method",
    "Tsit5 Heun Vern7 Rodas5P BDF Kvaerno5 Radau5 KenCarp4 Auto".split(),
    quick=["Tsit5"],
    thorough=["Kvaerno5", "BDF"],
)
def test_a_step_sees_the_field_from_one_side_of_a_jump(method):
    """The field has values of its own at the jumps, which include both ends."""
    jumps = np.array([0.0, 0.3, 0.3 + 1e-9, 1.0])

    def field(t, y, args):
        inside = jnp.where((t > jumps[1]) & (t < jumps[2]), 1e9, 1.0)
        return jnp.where(jnp.any(t == jumps) | (t < 0) | (t > 1), jnp.nan, inside)

    def run(sign):
        controller = iso.PIDController(1e-8, 1e-8, jump_ts=sign * jumps)
        return solve_mirrored(
            field, 0.0, 1, sign, solver=named(method), stepsize_controller=controller
        )

    solution = both_ways(run)
    close(solution.ys, 1 + (1e9 - 1) * (jumps[2] - jumps[1]), 1e-12)
    assert np.all(solution.stats["num_rejected_steps"] == 0)


@sliced("method", ["Tsit5", "BDF"], quick=["Tsit5"])
def test_a_stop_costs_about_one_step(method):
    step_ts = np.random.default_rng(0).uniform(0, 20, 10)

    def steps(step_ts):
        controller = iso.PIDController(
            1e-8, 1e-8, step_ts=jnp.concatenate([step_ts, step_ts + 1e-9 * (method != "BDF")])
        )
        options = dict(args=1j, solver=named(method), stepsize_controller=controller)
        return solve(linear, 1.0, 0.0, 20.0, **options).stats["num_steps"]

    assert steps(step_ts) <= steps(step_ts + np.inf) + (40 if method == "BDF" else 22)


def test_fixed_steps_and_grids_take_stops_too():
    def times(controller, dt0):
        clipped = iso.ClipStepSizeController(controller, jump_ts=[0.5])
        options = dict(dt0=dt0, solver=iso.Euler(), saveat=iso.SaveAt(steps=True), max_steps=4)
        return solve(decay, 1.0, stepsize_controller=clipped, **options).ts

    close(times(iso.ConstantStepSize(), 0.4), [0.4, 0.5, 0.9, 1.0])
    close(times(iso.StepTo([0.0, 0.2, 0.8, 1.0]), None), [0.2, 0.5, 0.8, 1.0])


@pytest.mark.thorough
def test_a_field_driven_by_data_is_integrated_exactly_between_its_knots():
    rng = np.random.default_rng(1)
    knots = np.sort(rng.uniform(0, 1, 30))

    def area(samples):
        path = iso.LinearInterpolation(knots, samples)
        options = dict(solver=iso.Heun(), step_ts=knots, rtol=1.0)
        return iso.solve(lambda t, y, _: path.evaluate(t), 0.0, knots[[0, -1]], **options).ys[1]

    samples = rng.normal(size=30)
    right = np.trapezoid(samples, knots), np.trapezoid(np.eye(30), knots)
    close(jax.value_and_grad(area)(samples), right, 1e-10)


@pytest.mark.parametrize("name", ["step_ts", "jump_ts"])
def test_bad_times_are_named(name):
    with pytest.raises(ValueError, match=f"`{name}` must be one-dimensional"):
        iso.PIDController(1e-3, 1e-3, **{name: 0.5})
