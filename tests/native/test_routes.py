"""Which route a solve takes, what it says of that, and what must hold on either."""

import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import isocline as iso

from ..support import close, linear, sharded, sliced

COMPILED = "It ran on the compiled route."
TS = np.array([0.0, 0.5, 1.0])


def decayed(rate, **options):
    return iso.solve(linear, jnp.ones(2), TS, rate, rtol=1e-8, **options)


def exact(rate):
    return np.exp(np.multiply.outer(rate, TS))[..., None] * np.ones(2)


def test_the_default_is_compiled_and_leaves_xla_one_call():
    solution = decayed(jnp.array(-2.0))
    assert solution.explain() == f"The solve succeeded. {COMPILED}"
    close(solution.ys, exact(-2.0))
    text = jax.jit(lambda rate: decayed(rate, throw=False).ys).lower(-2.0).as_text()
    assert text.count("custom_call @isocline_") == 1
    assert "while" not in text and "callback" not in text


def test_turning_it_off(monkeypatch):
    solution = decayed(jnp.array(-2.0), solver=iso.Tsit5(), native=False)
    assert solution.explain().endswith("It ran on XLA, because `native` is False.")
    close(solution.ys, exact(-2.0))
    monkeypatch.setenv("ISOCLINE_NATIVE", "0")
    for native in "auto", True:
        text = jax.jit(lambda rate, native=native: decayed(rate, native=native).ys).lower(-2.0)
        assert "custom_call @isocline_" not in text.as_text()


@pytest.mark.parametrize("native", ["yes", 2, None, jnp.ones(2)])
def test_a_bad_choice_is_named(native):
    with pytest.raises((TypeError, ValueError), match="`native`"):
        decayed(-2.0, native=native)


def by_fourier(t, y, args):
    return -jnp.fft.ifft(jnp.fft.fft(y)).real


def by_callback(t, y, args):
    return jax.pure_callback(np.negative, y, y, vmap_method="sequential")


def with_a_print(t, y, args):
    jax.debug.callback(lambda y: None, y)
    return -y


@pytest.mark.parametrize(
    "field, operation",
    [(by_fourier, "fft"), (by_callback, "pure_callback"), (with_a_print, "debug_callback")],
)
def test_xla_takes_what_has_no_rule_and_the_line_is_named(field, operation):
    place = f"`{operation}` at {__file__}:{field.__code__.co_firstlineno + 1}"
    solution = iso.solve(field, jnp.ones(2), TS, solver=iso.Tsit5())
    close(solution.ys, exact(-1.0), 1e-5)
    assert f"It ran on XLA, because of {place}" in solution.explain()
    with pytest.raises(ValueError, match=f"`native=True`.*{re.escape(place)}"):
        iso.solve(field, jnp.ones(2), TS, solver=iso.Tsit5(), native=True)


@pytest.mark.thorough
def test_what_has_no_rule_in_a_condition_sends_a_batch_to_xla():
    event = iso.Event(lambda t, y, args: -by_fourier(t, y, args)[0] - 0.5)
    rates = jnp.array([-1.0, -2.0])
    solution = jax.vmap(lambda rate: decayed(rate, event=event, solver=iso.Tsit5()))(rates)
    close(solution.event_ts[:, 0], np.log(2) / -rates)
    assert "because of `fft`" in solution.explain()


def product(t, y, matrix):
    return matrix @ y


def random_matrix(size):
    return np.random.default_rng(0).normal(size=(size, size)) / size


@sliced(
    "solver, size, columns, is_compiled",
    [
        ("Tsit5", 128, 128, True),
        ("Tsit5", 128, 129, False),
        ("Rodas5P", 64, 1, True),
        ("Rodas5P", 65, 1, False),
    ],
    thorough=[("Tsit5", 128, 128, True), ("Tsit5", 128, 129, False)],
)
def test_xla_takes_large_products_unless_the_user_insists(solver, size, columns, is_compiled):
    matrix, y0 = random_matrix(size), np.ones((size, columns))
    expected = scipy.linalg.expm(matrix) @ y0

    def solved(native):
        options = dict(solver=getattr(iso, solver)(), rtol=1e-8, native=native)
        return iso.solve(product, y0, [0, 1], matrix, **options)

    solution = solved("auto")
    assert (COMPILED if is_compiled else "XLA is faster at products") in solution.explain()
    close([solution.ys[-1], solved(True).ys[-1]], [expected, expected])


@pytest.mark.parametrize("size, is_compiled", [(48, True), (49, False)])
def test_xla_takes_library_functions_of_large_arrays(size, is_compiled):
    y0 = np.full(size, 0.1)
    solution = iso.solve(lambda t, y, _: jnp.tan(y), y0, [0, 1], solver=iso.Tsit5())
    assert (COMPILED in solution.explain()) == is_compiled
    close(solution.ys[-1], np.arcsin(np.sin(0.1) * np.e), 1e-5)


def averaged(rate, count, solver):
    """y' = rate · exp(−y), by way of `count` exponentials and one scalar operation."""
    shares = np.full(count, 1 / count)
    field = lambda t, y, rate: rate * jnp.sum(shares * jnp.exp(-y * np.ones(count)))  # noqa: E731
    return iso.solve(field, 0.0, [0, 1], rate, solver=solver, rtol=1e-8)


@sliced(
    "solver, most, beyond",
    [(*own, beyond) for own in [("Tsit5", 2**16 + 1), ("BDF", 2**10 + 33)] for beyond in (0, 1)],
    quick=[("Tsit5", 2**16 + 1, 0)],
)
def test_xla_takes_exponentials_only_of_very_large_arrays(solver, most, beyond):
    def end(rate):
        solution = averaged(rate, most + beyond, getattr(iso, solver)())
        return solution.ys[-1], solution

    value, solution = end(1.0)
    assert (COMPILED in solution.explain()) != beyond
    close(value, np.log(2), 1e-5)
    if solver == "BDF" or beyond:
        close(jax.grad(end, has_aux=True)(1.0)[0], 0.5, 1e-5)


@sliced("size, is_compiled", [(90, True), (91, False)], thorough=[(91, False)])
def test_xla_takes_a_batch_of_large_products(size, is_compiled):
    matrix, starts = random_matrix(size), np.eye(size)[:2]

    def solved(y0):
        return iso.solve(product, y0, [0, 1], matrix, solver=iso.Tsit5(), rtol=1e-8)

    batch = jax.vmap(solved)(starts)
    assert (COMPILED if is_compiled else "XLA is faster at a batch") in batch.explain()
    close(batch.ys[:, -1], scipy.linalg.expm(matrix).T[:2], 1e-6, 1e-8)


@sliced("size", [(2**16,), (2**16 + 1,)], thorough=[(2**16,)])
def test_xla_takes_explicit_steps_only_on_a_very_large_state(size):
    def total(y0):
        solution = iso.solve(lambda t, y, _: jnp.roll(y, 1) - y, y0, [0, 1], solver=iso.Tsit5())
        return solution.ys[-1, 1], solution

    (value, solution), gradient = jax.value_and_grad(total, has_aux=True)(np.eye(1, size)[0])
    assert (COMPILED in solution.explain()) == (size == 2**16)
    close([value, *gradient[np.array([1, 0, -1])]], np.array([1, 1, 1, 0.5]) / np.e, 1e-4)


@sliced("size", [(5,), (6,), (70,)], quick=[(70,)], thorough=[(5,)])
def test_derivatives_of_arrays_are_compiled_whether_written_out_or_whole(size):
    """Its work on arrays is size + size², so 5 is the last that is written out."""
    matrix, y0 = random_matrix(size), np.linspace(-1, 2, size)

    def total(matrix):
        options = dict(solver=iso.Tsit5(), rtol=1e-9, throw=False)
        return iso.solve(product, y0, [0, 1], matrix, **options).ys[-1].sum()

    program = jax.jit(jax.grad(total)).lower(matrix)
    assert "while" not in program.as_text()
    exact = scipy.linalg.expm_frechet(matrix.T, np.outer(np.ones(size), y0))[1]
    close(program.compile()(matrix), exact, 0, 1e-7)


def test_a_negative_power_in_a_branch_that_is_not_taken():
    """With y' = k / y², y³ grows by 3k in unit time."""
    y0 = np.linspace(0, 2, 150)

    def total(k):
        def field(t, y, k):
            return k * jnp.where(y > 0.5, y**-2, 0)

        return iso.solve(field, y0, [0, 1], k, solver=iso.Tsit5(), rtol=1e-8).ys[-1].sum()

    close(jax.jit(jax.grad(total))(0.5), np.sum((y0[y0 > 0.5] ** 3 + 1.5) ** (-2 / 3)), 1e-6)


@sliced("size", [(40,), (256,), (257,)], quick=[(40,)], thorough=[(257,)])
def test_a_root_in_a_branch_that_is_not_taken(size):
    """Tanks fill until they overflow. With s = √(y − 1), the time since then has a closed form."""

    def total(rate, is_guarded=False):
        def field(t, y, rate):
            excess = jnp.where(y > 1, y - 1, 1) if is_guarded else y - 1
            return 1 - rate * jnp.where(y > 1, jnp.sqrt(excess), 0)

        return iso.solve(field, np.zeros(size), [0, 2], rate, solver=iso.Tsit5()).ys[-1].mean()

    def exact(k):
        def elapsed(s):
            return -2 * (s / k + np.log1p(-k * s) / k**2) - 1

        return 1 + scipy.optimize.brentq(elapsed, 0, 0.999 / k, xtol=1e-15) ** 2

    if is_large := size > 256:
        with pytest.raises(Exception, match="by a second `where`"):
            jax.grad(total)(2.0)
    close(jax.grad(total)(2.0, is_large), (exact(2.0001) - exact(1.9999)) / 2e-4, 1e-4)


@pytest.mark.exhaustive
def test_whole_derivatives_follow_a_custom_rule_and_a_computed_index():
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))

    def total(rates):
        def field(t, y, rates):
            return doubled(rates)[jnp.argmax(y)] * y

        options = dict(solver=iso.Tsit5(), rtol=1e-9, throw=False)
        return iso.solve(field, np.arange(70.0), [0, 1], rates, **options).ys[-1, -1]

    program = jax.jit(jax.grad(total)).lower(-np.ones(70))
    assert "while" not in program.as_text()
    close(program.compile()(-np.ones(70)), np.eye(70)[-1] * 2 * 69 / np.e, 1e-7)


@pytest.mark.exhaustive
def test_whole_derivatives_in_forward_mode_of_second_order_and_in_a_batch():
    matrix, y0 = random_matrix(20), np.linspace(-1, 2, 20)

    def total(scale):
        options = dict(solver=iso.Tsit5(), rtol=1e-9)
        return iso.solve(product, y0, [0, 1], scale * matrix, **options).ys[-1].sum()

    def exact(scale, order):
        return np.sum(
            np.linalg.matrix_power(matrix, order) @ scipy.linalg.expm(scale * matrix) @ y0
        )

    close(jax.jacfwd(total)(1.0), exact(1, 1), 1e-6)
    close(jax.hessian(total)(1.0), exact(1, 2), 1e-6)
    close(jax.vmap(jax.grad(total))(np.array([1.0, 2.0])), [exact(1, 1), exact(2, 1)], 1e-6)


@pytest.mark.thorough
def test_a_batch_is_one_call_unless_its_members_step_together():
    rates = -jnp.arange(1.0, 7.0).reshape(2, 3)
    batched = jax.jit(jax.vmap(jax.vmap(decayed)))
    solution = batched(rates)
    assert solution.explain() == f"All 6 solves succeeded. {COMPILED}"
    close(solution.ys, exact(rates), 1e-6)
    text = jax.jit(jax.vmap(lambda rate: decayed(rate, throw=False).ys)).lower(rates[0]).as_text()
    assert "while" not in text

    def fixed(rate, **options):
        return iso.diffeqsolve(iso.ODETerm(linear), iso.Tsit5(), 0, 1, 0.02, 1.0, rate, **options)

    for lockstep, route in ("auto", COMPILED), ("all", "its batch step together"):
        solution = jax.vmap(lambda rate, own=lockstep: fixed(rate, lockstep=own))(rates[0])
        assert route in solution.explain()
        close(solution.ys[:, 0], np.exp(rates[0]))


@pytest.mark.thorough
def test_shard_map_and_ensemble_are_compiled_but_a_split_program_is_not():
    rates = -jnp.arange(1.0, 5.0)
    for solution in sharded(jax.vmap(decayed))(rates), iso.ensemble(decayed, rates):
        assert COMPILED in solution.explain()
        close(solution.ys, exact(rates), 1e-6)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("device",))
    split = jax.device_put(rates, NamedSharding(mesh, P("device")))
    solution = jax.jit(jax.vmap(lambda rate: decayed(rate, solver=iso.Tsit5(), throw=False)))(split)
    assert "split over devices" in solution.explain()
    close(solution.ys, exact(rates), 1e-6)


def test_an_exported_solve_runs_on_xla():
    def solved(rate, native="auto"):
        solution = decayed(rate, throw=False, solver=iso.Tsit5(), native=native)
        return solution.ys

    exported = jax.export.export(jax.jit(solved))(-2.0)
    assert "custom_call @isocline_" not in exported.mlir_module()
    close(exported.call(-2.0), exact(-2.0))
    with pytest.raises(ValueError, match="being exported"):
        jax.export.export(jax.jit(lambda rate: solved(rate, True)))(-2.0)


def test_solutions_from_different_routes_are_of_one_type():
    both = [decayed(jnp.array(-2.0), native=native) for native in (True, False)]
    batch = jax.tree.map(lambda *xs: jnp.stack(xs) if eqx.is_array(xs[0]) else xs[0], *both)
    assert COMPILED in batch.explain() and "`native` is False" in batch.explain()


def test_solves_from_several_threads_at_once():
    """Each thread also compiles a program of its own, while the others run."""
    rates, shared = -np.linspace(0.5, 40, 64), jax.jit(lambda rate: decayed(rate).ys)

    def task(i):
        with jax.enable_x64(True):
            own = None if i % 16 else iso.solve(lambda t, y, _: -(i + 1) * y, 1.0, [0, 0.01]).ys[-1]
            return np.stack([shared(rates[i]) for _ in range(20)]), own

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(task, range(len(rates))))
    for i, (repeats, own) in enumerate(results):
        assert np.all(repeats == repeats[0])
        close(repeats[0], exact(rates[i]), 1e-6, 1e-10)
        assert own is None or abs(own - np.exp(-0.01 * (i + 1))) < 1e-5


_CHILD = """
import pickle, sys
import jax, isocline
assert "llvmlite.binding" not in sys.modules
print(pickle.loads(bytes.fromhex(sys.argv[1])).explain())
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
for rate in map(float, sys.argv[2:]):
    solved = lambda y0: isocline.solve(lambda t, y, _: -rate * y, y0, [0, 1], throw=False).ys[-1]
    hits.clear()
    print(float(jax.jit(solved)(1.0)), any(hits))
"""


@pytest.mark.thorough
def test_another_process_reads_the_persistent_cache_and_a_pickled_route(tmp_path):
    stored = pickle.dumps(iso.solve(by_fourier, jnp.ones(2), TS, solver=iso.Tsit5())).hex()
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }

    def child(*rates):
        command = [sys.executable, "-c", _CHILD, stored, *rates]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        explanation, *lines = done.stdout.splitlines()
        assert "because of `fft`" in explanation
        return zip(*((float(value), hit == "True") for value, hit in map(str.split, lines)))

    child("2")
    # The two programs differ only inside their machine code.
    values, hits = child("3", "2")
    close(values, np.exp([-3.0, -2.0]), 1e-3)
    assert hits == (False, True)


def test_a_large_state_of_scalar_leaves_is_not_left_to_xla():
    def negated(t, y, args):
        return [-x for x in y]

    solution = iso.solve(negated, [1.0] * 300, [0.0, 1.0], solver=iso.Heun(), rtol=1e-3)
    assert "compiled route" in solution.explain()
    np.testing.assert_allclose(solution.ys[-1][-1], np.exp(-1), 1e-2)
