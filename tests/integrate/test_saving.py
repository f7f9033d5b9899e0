"""What is saved, and in which slot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import decay, each_direction, each_family, solve, solve_fixed

INF = np.inf


def clock(t, y, args):
    return 1.0


@each_direction
@pytest.mark.parametrize(
    "saves, max_steps, expected",
    [
        (dict(t0=True, t1=True), 6, [0, 1]),
        (dict(t0=True, ts=[0, 0.5, 0.5, 1], t1=True), 6, [0, 0, 0.5, 0.5, 1, 1]),
        (dict(steps=True), 6, [0.3, 0.6, 0.9, 1, INF, INF]),
        (dict(t0=True, steps=True, t1=True), 5, [0, 0.3, 0.6, 0.9, 1, INF]),
        (dict(steps=3, t1=True), 6, [0.9, 1]),
        (dict(steps=2, t1=True), 5, [0.6, 1, INF]),
        (dict(ts=[0.1, 0.7], steps=True), 5, [0.1, 0.3, 0.6, 0.7, 0.9, 1, INF]),
        (dict(ts=[0.1, 0.7, 0.8], t1=True), 2, [0.1, 0.6, INF, INF]),
        (dict(ts=[0, 0.7], t1=True), 0, [0, 0, INF]),
    ],
)
def test_slots(sign, saves, max_steps, expected):
    saves = saves | ({"ts": sign * np.array(saves["ts"], float)} if "ts" in saves else {})
    options = dict(saveat=iso.SaveAt(**saves), max_steps=max_steps, throw=False)
    solution = solve_fixed(clock, 0.0, 0.0, sign, 0.3 * sign, solver=iso.Euler(), **options)
    expected = np.where(np.isinf(expected), INF, sign * np.array(expected))
    np.testing.assert_allclose(solution.ts, expected)
    np.testing.assert_allclose(solution.ys, expected)


@each_family
@each_direction
def test_a_save_time_rounded_past_the_end(solver, sign):
    saveat = iso.SaveAt(ts=[sign * (0.1 + 0.2)])
    solution = solve(decay, 1.0, 0.0, sign * 0.3, solver=solver, saveat=saveat)
    np.testing.assert_allclose(solution.ys, [np.exp(-0.3 * sign)], rtol=1e-7)
    assert solution.ts[0] == sign * (0.1 + 0.2)


def test_float32_save_times_on_a_float64_interval():
    solution = solve(decay, 1.0, 0.7, 1.1, saveat=iso.SaveAt(ts=np.float32([0.7, 1.1])))
    np.testing.assert_allclose(solution.ys, np.exp([0, -0.4]), rtol=1e-6)


def test_subs_and_fn():
    def summary(t, y, args):
        return {"scaled": args * t * y.sum(), "count": jnp.sum(y > 0.5, dtype=jnp.int32)}

    subs = {
        "summary": iso.SubSaveAt(ts=[1.5, 1.0], fn=summary),
        "rest": [iso.SubSaveAt(t1=True), iso.SubSaveAt(steps=True, fn=summary)],
    }
    saveat = iso.SaveAt(subs=subs)
    solution = solve(decay, jnp.array([0.25, 1]), 2.0, 1.0, args=3.0, saveat=saveat, max_steps=32)
    expected = 3.75 * np.array([1.5 * np.exp(0.5), np.e])
    np.testing.assert_allclose(solution.ys["summary"]["scaled"], expected, rtol=1e-7)
    np.testing.assert_array_equal(solution.ys["summary"]["count"], [1, 2])
    np.testing.assert_array_equal(solution.ts["rest"][0], [1])
    assert solution.ys["rest"][1]["count"][-1] == np.iinfo(np.int32).min


def wave(t, y, args):
    return jnp.stack([y[1], -y[0]])


@each_family
@each_direction
def test_dense_output(solver, sign):
    saveat = iso.SaveAt(dense=True)
    solution = solve(wave, jnp.array([0.0, 1]), 0.0, 9 * sign, solver=solver, saveat=saveat)
    assert solution.ts is None and solution.ys is None
    ts = sign * np.linspace(0, 9, 50)
    np.testing.assert_allclose(solution.evaluate(ts)[:, 0], np.sin(ts), atol=1e-6)
    np.testing.assert_allclose(jax.vmap(solution.derivative)(ts)[:, 0], np.cos(ts), atol=1e-5)
    assert solution.evaluate(sign, 2 * sign)[1] == pytest.approx(np.cos(2) - np.cos(1), abs=1e-6)
    assert np.all(np.isnan(solution.evaluate(sign * np.array([-0.01, 9.01, np.nan]))))


@pytest.mark.thorough
def test_left_picks_the_step_at_a_boundary():
    options = dict(solver=iso.Euler(), saveat=iso.SaveAt(dense=True), max_steps=2, throw=False)
    solution = solve_fixed(decay, 1.0, 0.0, 2.0, 0.5, **options)
    assert (solution.derivative(0.5), solution.derivative(0.5, left=False)) == (-1, -0.5)
    # The solve stopped at 1, and what it covered is kept.
    np.testing.assert_array_equal(solution.evaluate([1.0, 1.1]), [0.25, np.nan])


@each_family
def test_saving_does_not_change_the_steps(solver):
    plain = solve(decay, 1.0, solver=solver)
    saved = solve(decay, 1.0, solver=solver, saveat=iso.SaveAt(ts=np.linspace(0, 1, 300)))
    assert plain.stats["num_steps"] == saved.stats["num_steps"]
    assert saved.ys[0] == 1 and saved.ys[-1] == pytest.approx(float(plain.ys[0]), rel=1e-14)


def test_the_interpolant_of_vern9_keeps_its_digits_in_float32():
    options = dict(solver=iso.Vern9(), saveat=iso.SaveAt(ts=np.linspace(0, 1, 41)))
    solution = solve_fixed(decay, np.float32(1), 0.0, 1.0, 0.5, **options)
    np.testing.assert_allclose(solution.ys, np.exp(-np.linspace(0, 1, 41)), atol=3e-6)


@pytest.mark.thorough
def test_steps_and_dense_output_in_a_batch():
    def member(t1):
        saveat = iso.SaveAt(steps=True, dense=True)
        return solve_fixed(clock, 0.0, 0.0, t1, 0.5, saveat=saveat, max_steps=4)

    batch = jax.vmap(member)(jnp.array([0.75, 2.0]))
    np.testing.assert_allclose(batch.ys, [[0.5, 0.75, INF, INF], [0.5, 1, 1.5, 2]])
    np.testing.assert_allclose(jax.vmap(lambda s: s.evaluate(1.0))(batch), [np.nan, 1])
    with pytest.raises(ValueError, match="jax.vmap"):
        batch.evaluate(1.0)


def test_fn_saves_memory():
    def peaks(y0):
        saveat = iso.SaveAt(
            ts=np.linspace(0, 1, 2000), fn=lambda t, y, _: jnp.abs(jnp.fft.fft(y)).max()
        )
        return solve(decay, y0, saveat=saveat, throw=False).ys

    compiled = jax.jit(peaks).lower(jnp.ones(2**16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50 * 8 * 2**16
