"""How a failure reaches the caller: eagerly, under each transformation, and on a TPU."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline import RESULTS
from isocline.errors import error_if

from ..support import close, decay, each_family, has_callback, sharded, solve, square

GOOD, MIXED = jnp.array([0.25, 0.5]), jnp.array([0.5, 2.0])  # y' = y² from 2 blows up


def final(y0, throw=True, solver=iso.Tsit5()):
    return solve(square, y0, args=1.0, throw=throw, solver=solver).ys[0]


def test_outside_a_transformation_python_raises_with_the_numbers(monkeypatch):
    monkeypatch.setattr(jax, "pure_callback", None)
    with pytest.raises(iso.SolverError, match=r"At t = 0\.(5|49999)") as raised:
        final(2.0)
    assert isinstance(raised.value, eqx.EquinoxRuntimeError)
    assert raised.value.result == RESULTS.step_vanished
    assert pickle.loads(pickle.dumps(raised.value)).result == RESULTS.step_vanished


@pytest.mark.parametrize(
    "transform",
    [jax.vmap, lambda f: eqx.filter_jit(jax.vmap(f)), lambda f: sharded(jax.vmap(f))],
    ids=["vmap", "jit", "shard_map"],
)
def test_inside_a_transformation_the_message_of_the_code_is_raised(transform):
    transformed = transform(final)
    np.testing.assert_allclose(transformed(GOOD), [1 / 3, 1], rtol=1e-6)
    with pytest.raises(Exception, match="The step size vanished"):
        jax.block_until_ready(transformed(MIXED))


def test_under_filter_jit_the_error_is_that_of_equinox():
    with pytest.raises(eqx.EquinoxRuntimeError, match="`y0` is non-finite"):
        eqx.filter_jit(final)(jnp.array(np.nan))


def test_the_check_survives_when_only_a_counter_is_used():
    steps = eqx.filter_jit(lambda y0: solve(square, y0, args=1.0).stats["num_steps"])
    with pytest.raises(eqx.EquinoxRuntimeError, match="vanished"):
        steps(jnp.array(2.0))


def test_the_only_callback_comes_after_the_loop_and_behind_a_branch():
    def paths(jaxpr, path=()):
        for equation in jaxpr.eqns:
            yield (*path, equation.primitive.name)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from paths(inner, (*path, equation.primitive.name))

    callbacks = {p for p in paths(jax.make_jaxpr(final)(0.5).jaxpr) if "callback" in p[-1]}
    assert len(callbacks) == 1
    assert all("while" not in path and path[-2] == "cond" for path in callbacks)


@each_family
def test_without_throw_there_is_only_the_code(solver):
    def member(y0, t1, ts):
        saveat = iso.SaveAt(ts=ts)
        solution = solve(square, y0, 0.0, t1, args=1.0, solver=solver, saveat=saveat, throw=False)
        return solution.ys[0], solution.result

    arguments = (jnp.full(2, 0.5), jnp.ones(2), jnp.array([[1.0], [3.0]]))
    assert has_callback(final, 0.5)
    assert not has_callback(jax.vmap(member), *arguments)
    ys, result = sharded(jax.vmap(member))(*arguments)
    np.testing.assert_allclose(ys, [1, np.inf], rtol=1e-6)
    np.testing.assert_array_equal(result == RESULTS.invalid_times, [False, True])


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [jax.jit, sharded], ids=["jit", "shard_map"])
def test_on_a_tpu_the_failed_member_is_nan_and_keeps_its_code(as_on_tpu, transform):
    def member(y0):
        solution = solve(square, y0, args=1.0)
        return solution.ys[0], solution.result, solution.stats["num_steps"]

    assert not has_callback(jax.vmap(member), MIXED)
    ys, result, steps = transform(jax.vmap(member))(MIXED)
    np.testing.assert_allclose(ys, [1, np.nan], rtol=1e-6)
    np.testing.assert_array_equal(result == RESULTS.step_vanished, [False, True])
    assert 0 < steps[0] < steps[1] < 4096


def test_the_guard_leaves_complex_padding_alone():
    saveat = iso.SaveAt(steps=True)
    ys = jax.jit(lambda y0: solve(square, y0, args=1.0, saveat=saveat, max_steps=64).ys)(0.5j)
    assert ys[-1] == np.inf


@pytest.mark.parametrize("mode, expected", [("nan", np.nan), ("off", None)])
def test_eqx_on_error_is_honoured(monkeypatch, mode, expected):
    monkeypatch.setenv("EQX_ON_ERROR", mode)
    failed = final(2.0, throw=False) if expected is None else expected
    np.testing.assert_array_equal(final(2.0), failed)
    np.testing.assert_allclose(jax.vmap(final)(MIXED), [1, failed], rtol=1e-3)


def checked(x):
    return 3 * error_if(x, x > 1, "x is too large")


def test_error_if_raises_from_python_outside_a_transformation():
    assert checked(0.5) == 1.5
    with pytest.raises(iso.SolverError, match="x is too large") as raised:
        checked(2.0)
    assert raised.value.result == RESULTS.check_failed


@pytest.mark.parametrize("transform", [jax.jit, sharded], ids=["jit", "shard_map"])
@pytest.mark.parametrize("function", [checked, jax.grad(checked)], ids=["value", "gradient"])
def test_error_if_raises_inside_a_transformation(transform, function):
    transformed = transform(jax.vmap(function))
    np.testing.assert_array_equal(transformed(GOOD), [function(0.25), function(0.5)])
    with pytest.raises(Exception, match="x is too large"):
        jax.block_until_ready(transformed(MIXED))


def test_error_if_on_a_tpu_spoils_values_and_gradients_of_the_failed_member(as_on_tpu):
    values, gradients = sharded(jax.vmap(jax.value_and_grad(checked)))(MIXED)
    np.testing.assert_array_equal([values, gradients], [[1.5, np.nan], [3, np.nan]])


@pytest.mark.parametrize(
    "x, pred, message, named",
    [(1.0, 0.5, "m", "`pred`"), (1, True, "m", "`x`"), (1.0, True, 3, "`m")],
)
def test_error_if_checks_its_arguments(x, pred, message, named):
    with pytest.raises(TypeError, match=named):
        error_if(x, pred, message)


def test_explain_while_tracing_says_what_to_do():
    with pytest.raises(TypeError, match="Return the result"):
        jax.eval_shape(lambda y0: solve(square, y0, args=1.0, throw=False).check().ys, 0.5)


@pytest.mark.thorough
def test_disable_jit_still_solves():
    with jax.disable_jit():
        close(solve(decay, 1.0).ys, [np.exp(-1)])


def test_debug_nans_reports_a_nan():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        solve(decay, jnp.nan, throw=False)
