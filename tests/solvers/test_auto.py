"""`Auto`, and the one-call `solve`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from benchmarks.problems import PROBLEMS, REFERENCES, reference_error

from ..support import close, decay, sliced, solve, solve_fixed


def sometimes_stiff(t, y, args):
    """sin(a t) + b, attracting at the given rate between two times and at rate 1 otherwise."""
    rate, start, end, a = args
    pull = 1 + rate * jax.nn.sigmoid(50 * (t - start)) * jax.nn.sigmoid(50 * (end - t))
    return a * jnp.cos(a * t) - pull * (y - jnp.sin(a * t))


CASES = np.array([[0, 0, 0, 1], [1e6, 10, 12, 1], [1e6, -9, 99, 1], [1e3, -9, 99, 1.0]])


def passage(args, solver=iso.Auto()):
    return solve(sometimes_stiff, 0.0, 0.0, 30.0, args=args, solver=solver)


def test_each_member_switches_both_ways_by_itself():
    solution = jax.jit(jax.vmap(passage))(CASES)
    close(solution.ys, np.sin(30), atol=1e-6)
    stiff_share = solution.stats["num_jacobians"] / solution.stats["num_steps"]
    assert stiff_share[0] == 0 and 0.05 < stiff_share[1] < 0.7 and np.all(stiff_share[2:] > 0.9)
    assert np.all(solution.stats["num_steps"] < 1000)


@pytest.mark.thorough
def test_the_gradient_passes_through_the_switches():
    gradient = jax.jit(jax.vmap(jax.grad(lambda args: passage(args).ys[0])))(CASES)
    close(gradient[:, 3], 30 * np.cos(30), 1e-5)


@pytest.mark.thorough
def test_a_fast_mode_that_only_the_derivative_excites():
    def end(p, k):
        def field(t, y, _):
            return jnp.stack([-y[0], k * (p * y[0] - y[1])])

        return iso.solve(field, np.array([1.0, 0]), [0, 5]).ys[1, 1]

    rates = np.array([30, 1e3, 1e6])
    close(jax.vmap(jax.grad(end), (None, 0))(0.0, rates), rates / (rates - 1) * np.exp(-5), 1e-4)


@sliced("dtype", ["float64", "float32"], thorough=["float64"])
def test_solve_crosses_a_late_jump_from_rest(dtype):
    with jax.enable_x64(dtype == "float64"):
        solution = iso.solve(lambda t, y, _: 20.0 * (t > 3600) - y / 3600, 0.0, [0, 7200.0])
    close(solution.ys[1], 72_000 * (1 - 1 / np.e), 1e-3)


@sliced(
    "dtype, native",
    list(itertools.product(["float64", "float32"], ["auto", False])),
    quick=[("float32", "auto")],
)
def test_a_saturated_rate_runs_out_and_its_pole_is_not_leapt(dtype, native):
    def end(sign, saturation, hill, fast):
        def field(t, y, _):
            rate = jnp.where(
                hill, y[0] ** 2 / (saturation**2 + y[0] ** 2), y[0] / (saturation + y[0])
            )
            return sign * jnp.stack([-rate, rate, fast * (y[1] - y[2])])

        ts = sign * np.array([0, 2], dtype)
        return iso.solve(field, np.array([1, 0, 0], dtype), ts, native=native).ys[1, :2]

    saturations = [1e-8, 1e-6, 1e-4] if dtype == "float64" else [1e-6, 1e-4, 1e-3]
    laws = [*((saturation, 0) for saturation in saturations), (saturations[-1], 1)]
    cases = np.array([(s, *law, k) for s in (1, -1) for law in laws for k in (0, 1e6)], dtype)
    ends = jax.jit(jax.vmap(end))(*cases.T)
    close(ends, np.broadcast_to([0, 1], ends.shape), 0, 1e-5 if dtype == "float64" else 1e-3)


@sliced("dtype", ["float64", "float32"], thorough=["float32"])
def test_a_switch_that_saturates_at_one_stays_below_it(dtype):
    """Goldbeter and Koshland's, whose other pole lies just above 1."""

    @jax.jit
    def rate(x, saturation):
        return (1 - x) / (saturation + 1 - x) - 0.5 * x / (saturation + x)

    def end(sign, saturation, duration):
        def field(t, x, _):
            return sign * (1 + 0.3 * jnp.sin(3 * t)) * rate(x, saturation)

        return iso.solve(field, np.array(0.1, dtype), jnp.stack([0 * sign, sign * duration])).ys[1]

    saturations = [1e-6, 1e-5, 1e-4] if dtype == "float64" else [1e-4, 1e-3, 1e-2]
    cases = np.array(list(itertools.product([1, -1], saturations, [3, 30])), dtype)
    close(jax.jit(jax.vmap(end))(*cases.T), 1 - cases[:, 1], 5e-4 if dtype == "float32" else 1e-6)


@pytest.mark.exhaustive
def test_a_divisor_may_pass_zero_where_there_is_no_pole():
    def field(t, y, a):
        return jnp.stack([1.0, (y[0] ** 2 - a * a) / (y[0] - a)])

    edges = np.linspace(0.1, 1.9, 9)
    solution = jax.vmap(lambda a: iso.solve(field, np.zeros(2), [0, 2], a))(edges)
    close(solution.ys[:, 1, 1], 2 + 2 * edges)
    assert np.all(solution.stats["num_steps"] < 30)


@pytest.mark.exhaustive
def test_another_pair_of_methods():
    solution = passage(CASES[1], iso.Auto(iso.Vern7(), iso.Rodas3P()))
    close(solution.ys, np.sin(30), atol=1e-6)
    assert 0 < solution.stats["num_jacobians"] < solution.stats["num_steps"] < 2000


@pytest.mark.thorough
def test_where_it_keeps_to_one_method():
    fixed = solve_fixed(sometimes_stiff, 0.0, 0.0, 1.0, 0.1, args=CASES[2], solver=iso.Auto())
    close(fixed.ys, np.sin(1))
    large = solve(decay, np.ones(100_000), solver=iso.Auto())
    close(large.ys, np.exp(-1))


SMALL = [name for name, problem in PROBLEMS.items() if problem.y0.size <= 28]


@sliced(
    "name, dtype",
    list(itertools.product(SMALL, ["float64", "float32"])),
    quick=[("robertson_long", "float32")],
    thorough=[("robertson_dae", "float32")],
)
def test_the_defaults_of_solve_carry_a_newcomer(name, dtype):
    problem = PROBLEMS[name]
    with jax.enable_x64(dtype == "float64"):
        ts = [problem.t0, *REFERENCES[name]["ts"]]
        solution = iso.solve(problem.f, problem.y0, ts, problem.args, mass_matrix=problem.mass)
    assert solution.ys.dtype == dtype
    close(solution.ys[0], problem.y0)
    # These orbits amplify an error by up to a million.
    amplification = 1e4 if name in ("arenstorf", "pleiades", "lorenz") else 1
    bound = amplification * (1e-4 if dtype == "float64" else 1e-2)
    assert reference_error(problem, solution.ys[1:]) < min(bound, 2)
    if not problem.stiff:
        assert solution.stats["num_jacobians"] <= 0.2 * solution.stats["num_steps"]


def test_solve_passes_its_options_on():
    options = dict(solver=iso.Tsit5(), rtol={"a": 1e-9}, throw=False)
    solution = iso.solve(decay, {"a": 1}, [2, 1, 0], **options)
    close((solution.ts, solution.ys["a"]), (np.array([2, 1, 0]), np.exp([0, 1, 2])), 1e-8)
    limited = iso.solve(iso.ODETerm(decay), {"a": 1}, [2, 1, 0], max_steps=2, **options)
    assert limited.result == iso.RESULTS.max_steps_reached


def test_mistakes_are_named():
    for message, options in {
        "For `saveat`, use `diffeqsolve`": dict(saveat=iso.SaveAt(t1=True)),
        "either `rtol` and `atol`, or": dict(rtol=1e-3, stepsize_controller=iso.ConstantStepSize()),
        "`solver` is the class `Auto`": dict(solver=iso.Auto),
        "no `method`. Use `solver`": dict(method="BDF"),
    }.items():
        with pytest.raises(TypeError, match=message):
            iso.solve(decay, 1.0, [0, 1], **options)
    with pytest.raises(ValueError, match="`ts` is empty"):
        iso.solve(decay, 1.0, [])
    with pytest.raises(ValueError, match="`ts` must be one-dimensional"):
        iso.solve(decay, 1.0, 1.0)
    with pytest.raises(TypeError, match="`explicit` must be `Tsit5"):
        iso.Auto(iso.Bosh3())
    with pytest.raises(TypeError, match="`stiff` must be `Rodas5P"):
        iso.Auto(stiff=iso.BDF())
