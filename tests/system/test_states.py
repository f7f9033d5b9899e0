"""States and times of every kind and precision."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy.linalg import expm

import isocline as iso

from ..support import (
    decay,
    each_direction,
    each_family,
    each_family_if_exhaustive,
    linear,
    named,
    sharded,
    sliced,
    solve,
    solve_fixed,
)

EVERY_FAMILY = ["Bosh3", "Rodas5P", "Kvaerno3", "KenCarp3", "Radau5", "BDF", "Auto"]


def test_the_first_example():
    solution = iso.diffeqsolve(
        iso.ODETerm(lambda t, y, args: -y),
        iso.Dopri5(),
        t0=0,
        t1=3,
        dt0=0.1,
        y0=1,
        saveat=iso.SaveAt(ts=[0.0, 1.0, 2.0, 3.0]),
        stepsize_controller=iso.PIDController(rtol=1e-5, atol=1e-5),
    )
    np.testing.assert_allclose(solution.ys, np.exp(-np.arange(4)), atol=1e-4)
    assert solution.explain().startswith("The solve succeeded. It ran on ")


@each_family
def test_degenerate_problems(solver):
    saveat = iso.SaveAt(t0=True, ts=[2, 2], t1=True, dense=True)
    still = solve(decay, jnp.arange(2), 2, 2, solver=solver, saveat=saveat)
    np.testing.assert_array_equal(still.ts, [2, 2, 2, 2])
    np.testing.assert_array_equal(still.ys, [[0, 1]] * 4)
    np.testing.assert_array_equal([still.evaluate(2), still.derivative(2)], [[0, 1], [0, -1]])
    assert still.stats["num_steps"] == 0

    moved = solve(decay, jnp.arange(2), 3, 1, solver=solver, saveat=saveat)
    np.testing.assert_allclose(moved.ys[:, 1], np.exp([0, 1, 1, 2]), rtol=1e-6)

    assert solve(decay, {"a": jnp.zeros((0, 2))}, solver=solver).ys["a"].shape == (1, 0, 2)
    resting = solve(lambda t, y, args: 0, jnp.array([0.0, 3.0]), 0, 1e9, solver=solver)
    np.testing.assert_array_equal(resting.ys, [[0, 3]])
    assert resting.stats["num_steps"] < 10


def test_a_state_with_no_leaves():
    assert solve(decay, ()).ys == ()


@each_family
def test_a_real_state_with_a_complex_field_becomes_complex(solver):
    np.testing.assert_allclose(solve(linear, 1.0, args=-2j, solver=solver).ys, [np.exp(-2j)], 1e-6)


def kerr(t, y, args):
    return 1j * jnp.abs(y) ** 2 * y


@each_family
@each_direction
def test_a_field_that_is_not_holomorphic(solver, sign):
    solution = solve(kerr, 1 + 0j, 0.0, 3 * sign, solver=solver)
    np.testing.assert_allclose(solution.ys, [np.exp(3j * sign)], rtol=1e-6)
    assert solution.stats["num_steps"] < 100


@pytest.mark.thorough
@each_family
def test_each_leaf_keeps_its_dtype(solver):
    dtypes = dict(a=np.float32, b=np.float64, c=np.complex64, d=np.complex128)
    y0 = {key: jnp.ones((2, 1), dtype) for key, dtype in dtypes.items()}

    def field(t, y, args):
        assert {key: leaf.dtype for key, leaf in y.items()} == dtypes
        return decay(t, y, args)

    solution = solve(field, y0, solver=solver, saveat=iso.SaveAt(ts=jnp.ones(1), dense=True))
    for key, dtype in dtypes.items():
        assert solution.ys[key].dtype == solution.evaluate(0.5)[key].dtype == dtype
        np.testing.assert_allclose(solution.ys[key], np.exp(-1), rtol=1e-6)


@pytest.mark.parametrize("state_dtype", [jnp.float32, jnp.bfloat16])
def test_steps_are_computed_in_float32_at_least(state_dtype):
    def field(t, y, args):
        return jnp.ones((), jnp.bfloat16)

    # In bfloat16, 256 + 0.001 is 256.
    solution = solve_fixed(field, jnp.array(256, state_dtype), 0.0, 4.0, 0.001)
    assert solution.ys.dtype == state_dtype
    assert solution.ys[0] == 260


@pytest.mark.thorough
@each_family
def test_a_field_that_returns_bfloat16(solver):
    def field(t, y, args):
        return (-y).astype(jnp.bfloat16)

    solution = solve(field, jnp.float32(1), solver=solver, tol=1e-3)
    assert solution.ys.dtype == np.float32
    np.testing.assert_allclose(solution.ys, [np.exp(-1)], rtol=1e-2)


def rotation(t, y, args):
    assert (t * y).dtype == np.float32
    return 200 * jnp.stack([y[1], -y[0]])


@pytest.mark.thorough
@each_family
@pytest.mark.parametrize("x64", [True, False])
def test_float32_far_from_time_zero(solver, x64):
    with jax.enable_x64(x64):
        for t0, t1 in [(599.0, 600.0), (600.0, 599.0)]:
            solution = solve(rotation, np.float32([1, 0]), t0, t1, solver=solver, tol=1e-4)
            assert solution.ys.dtype == np.float32
            # 32 turns at this tolerance err by 0.011 in float64 from t = 0, too.
            assert solution.ys[0, 0] == pytest.approx(np.cos(200), abs=0.015)


def test_a_float32_state_keeps_float64_times():
    saveat = iso.SaveAt(ts=[1.7e9 + 5], t1=True)
    solution = solve(
        lambda t, y, _: jnp.cos(t), np.float32(0), 1.7e9, 1.7e9 + 10, tol=1e-5, saveat=saveat
    )
    assert solution.ys.dtype == np.float32
    np.testing.assert_array_equal(solution.ts - 1.7e9, [5, 10])
    np.testing.assert_allclose(solution.ys, np.sin(solution.ts) - np.sin(1.7e9), atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("solver", [iso.Heun(), iso.Rodas3P()], ids=str)
def test_the_field_is_never_asked_beyond_the_end(solver):
    def succeeds(t1):
        options = dict(solver=solver, throw=False)
        return solve_fixed(lambda t, y, _: jnp.sqrt(t1 - t), 0.0, 0.0, t1, 0.1, **options).result

    assert np.all(iso.is_successful(jax.vmap(succeeds)(jnp.linspace(0.5, 5, 200))))


def test_a_traced_double_keeps_its_digits_as_the_time_of_a_float32_solve():
    @jax.jit
    def at(t):
        options = dict(args=np.float32(-1), tol=1e-5, saveat=iso.SaveAt(dense=True), throw=False)
        return solve(linear, *np.float32([1, 1e6, 1e6 + 2]), **options).evaluate(t)

    assert at(1e6 + 1.03) == pytest.approx(np.exp(-1.03), abs=2e-5)
    # Without one, XLA for a GPU drops the conversion to float32 and back.
    lowered = at.trace(1e6 + 1.03).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"optimization_barrier.*tensor<f32>", lowered)


@each_direction
def test_float32_steps_below_the_spacing_of_the_time(sign):
    rate, one = np.float32(-sign), np.float32(1)
    with jax.enable_x64(False):
        for solver in (iso.Tsit5(), iso.Rodas5P()):
            saveat = iso.SaveAt(ts=[1e6 + 0.01 * sign], t1=True, dense=True)
            options = dict(args=rate, tol=1e-5, solver=solver, saveat=saveat)
            solution = solve(linear, one, 1e6, 1e6 + 4 * sign, **options)
            np.testing.assert_allclose(solution.ys, np.exp([-0.01, -4]), atol=2e-5)
            assert solution.evaluate(1e6 + 0.51 * sign) == pytest.approx(np.exp(-0.51), abs=2e-5)
        euler = solve_fixed(
            linear, one, 1e5, 1e5 + sign, 0.01 * sign, args=rate, solver=iso.Euler()
        )
    assert euler.stats["num_steps"] == 100
    assert euler.ys[0] == pytest.approx(0.99**100, rel=1e-6)


@each_direction
def test_a_tiny_time_scale(sign):
    options = dict(args=jnp.array(-sign * 1e12), solver=iso.Euler())
    solution = solve_fixed(linear, 1.0, 0.0, sign * 1e-12, sign * 1e-15, **options)
    assert solution.stats["num_steps"] == 1000
    assert solution.ys[0] == pytest.approx(0.999**1000, rel=1e-12)


@each_family
def test_under_strict_promotion(solver):
    def field(t, y, args):
        return -y * t

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        saveat = iso.SaveAt(t0=True, ts=[0.5], steps=3, t1=True, dense=True)
        solution = jax.jit(
            lambda y0: solve(field, y0, solver=solver, tol=1e-5, saveat=saveat, max_steps=50)
        )(jnp.ones(2, jnp.float32))
        np.testing.assert_allclose(solution.evaluate(0.7), np.exp(-0.245), rtol=1e-4)


@each_family_if_exhaustive
def test_random_linear_systems_each_with_its_own_times(solver):
    random = np.random.default_rng(1)
    matrices, y0s = random.normal(size=(24, 4, 4)), random.normal(size=(24, 4))
    t0s, spans = random.uniform(-5, 5, 24), random.uniform(-2, 2, 24)
    offsets = spans[:, None] * np.sort(random.uniform(size=(24, 5)))

    def member(matrix, y0, t0, span, offset):
        saveat = iso.SaveAt(ts=t0 + offset)
        return solve(lambda t, y, _: matrix @ y, y0, t0, t0 + span, solver=solver, saveat=saveat)

    batch = jax.vmap(member)(matrices, y0s, t0s, spans, offsets)
    expected = expm(matrices[:, None] * offsets[:, :, None, None]) @ y0s[:, None, :, None]
    np.testing.assert_allclose(batch.ys, expected[..., 0], rtol=1e-6, atol=1e-6)
    assert len(set(batch.stats["num_steps"].tolist())) > 5


@each_family_if_exhaustive
def test_shard_map_where_only_a_closure_varies(solver):
    def on_device(rate, y0):
        saveat = iso.SaveAt(ts=[0.5], t1=True, dense=True)
        solution = solve(lambda t, y, _: rate * y * t, y0, solver=solver, saveat=saveat)
        return jnp.concatenate([solution.ys[:, 0], solution.evaluate(0.5)])[None]

    rates = jnp.array([-1.0, -8.0])
    ys = sharded(on_device, in_specs=(P("device"), P()))(rates, jnp.ones(1))
    np.testing.assert_allclose(ys, np.exp(np.outer(rates, [0.125, 0.5, 0.125])), rtol=1e-6)


def test_a_module_as_the_field():
    class Decay(eqx.Module):
        rate: jax.Array
        name: str

        def __call__(self, t, y, args):
            return -self.rate * y

    np.testing.assert_allclose(solve(Decay(jnp.array(2.0), "d"), 1.0).ys, [np.exp(-2)], rtol=1e-6)


def test_new_numbers_do_not_trace_the_field_again():
    traces = []

    def field(t, y, args):
        traces.append(None)
        return -y

    for x in (1.0, 2.0):
        options = dict(tol=1e-6 * x, dt0=x / 9, saveat=iso.SaveAt(ts=[x]), solver=iso.Rodas5P())
        solve(field, x, x / 2, 2 * x, **options)
    assert len(traces) == 1


def test_integer_times_keep_their_digits_through_jit_without_x64():
    seconds, rate = np.array([0, 30, 60, 100]), np.float32(-1 / 60)

    def solved(ts, rate):
        return iso.solve(linear, 1.0, ts, rate, solver=iso.Tsit5()).ys

    def stepped(t0, t1):
        return iso.Euler().step(iso.ODETerm(linear), t0, t1, 1.0, rate, None, False)[0]

    with jax.enable_x64(False):
        ts = 1709251200 + np.stack([seconds, -seconds, seconds + 77])
        ys = jax.jit(jax.vmap(solved))(ts, rate * np.float32([1, -1, 1]))
        assert jax.jit(stepped)(*ts[0, :2]) == pytest.approx(0.5)
    np.testing.assert_allclose(ys, np.tile(np.exp(-seconds / 60), (3, 1)), rtol=1e-3)


@sliced("method", EVERY_FAMILY, quick=["Bosh3"], thorough=["BDF"])
@pytest.mark.parametrize("start", [np.complex64, pytest.param(float, marks=pytest.mark.exhaustive)])
def test_a_complex_state_under_strict_promotion(method, start):
    def field(t, y, args):
        return 1j * y.astype(np.result_type(y.dtype, np.complex64))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        solution = solve(field, np.ones(2, start), solver=named(method), tol=1e-5)
    np.testing.assert_allclose(solution.ys[0], np.exp(1j), rtol=1e-3)


@sliced("method", ["Kvaerno4", "Sil3", *EVERY_FAMILY], thorough=["Kvaerno4"])
def test_a_state_at_rest_with_jit_disabled_under_strict_promotion(method):
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"):
        solution = solve(lambda t, y, args: 0 * y, 1.0, dt0=0.5, solver=named(method))
    assert solution.ys[0] == 1


@pytest.mark.parametrize("other", [1.0, pytest.param(1j, marks=pytest.mark.exhaustive)])
def test_many_leaves_are_saved_with_their_own_shapes_types_and_padding(other):
    y0 = [np.ones((2, 3), np.float32), np.ones(0), np.array(other), *map(np.float64, range(20))]
    saveat = iso.SaveAt(t0=True, ts=[0.5, 2.0], t1=True)
    event = iso.Event(lambda t, y, args: t - 1)
    ys = solve(decay, y0, 0.0, 2.0, solver=iso.Bosh3(), tol=1e-7, saveat=saveat, event=event).ys
    for start, saved in zip(y0, ys, strict=True):
        assert saved.dtype == start.dtype and np.all(saved[3] == np.inf)
        np.testing.assert_allclose(saved[:3], np.multiply.outer(np.exp([0, -0.5, -1]), start), 1e-4)
