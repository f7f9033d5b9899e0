"""Solutions, against closed forms and SciPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import isocline as iso
from benchmarks.boundary import CASES, by_isocline, by_scipy, error_of

from ..support import close, sliced
from .models import JUMP, assert_near, points, second_order

DOUBLE = [(name, "float64") for name in CASES]
SINGLE = [(name, "float32") for name in CASES]


@sliced("name, dtype", DOUBLE + SINGLE, DOUBLE[1:2], [*DOUBLE, ("layer", "float32")])
def test_the_standard_problems_and_their_gradients(name, dtype):
    case, tolerance = CASES[name](), 1e-6 if dtype == "float64" else 1e-4
    unknowns = None if case.unknowns is None else case.unknowns.astype(dtype)
    solve = by_isocline(case._replace(guess=case.guess.astype(dtype), unknowns=unknowns))
    t = {"layer": 1e-4, "Troesch": 0.9}.get(name, 0.4)

    def value(parameter):
        solution = solve(parameter)
        return solution.evaluate(t)[0], solution

    slope, solution = jax.grad(value, has_aux=True)(jnp.asarray(case.parameter, dtype))
    assert solution.ys.dtype == dtype and solution.stats["num_nodes"] < 200
    assert error_of(case, lambda ts: solution.evaluate(ts)[:, 0]) < tolerance
    if name == "layer":
        expected = -np.exp(-1) / case.parameter
    else:
        step = 1e-4 * case.parameter
        above, below = (
            by_scipy(case._replace(parameter=case.parameter + own), 1e-7).sol(t)[0]
            for own in (step, -step)
        )
        expected = (above - below) / (2 * step)
    close(slope, expected, 3 * tolerance)
    if name == "Mathieu":
        close(solution.unknowns, scipy.special.mathieu_a(4, case.parameter), tolerance)


def layer(width):
    return lambda t: -np.expm1(-t / width)


LINEAR = {
    "layer on the left": (dict(drag=-1e4, right=1), layer(1e-4)),
    "layer on the right": (dict(drag=1e4, left=1), lambda t: layer(1e-4)(1 - t)),
    "growth and decay": (dict(spring=1e8, left=1), lambda t: np.exp(-1e4 * t)),
    "stiff plateau": (dict(spring=1e8, force=-1e8, right=1), layer(1e-4)),
    "waves": (dict(spring=-900, right=1), lambda t: np.sin(30 * t) / np.sin(30)),
    "near resonance": (
        dict(spring=-(3.125**2), right=1),
        lambda t: np.sin(3.125 * t) / np.sin(3.125),
    ),
    "constant": (dict(left=1.3, right=1.3), lambda t: 1.3 + 0 * t),
    "stiff constant": (dict(spring=1e8, force=-1e8, left=1, right=1), lambda t: 1 + 0 * t),
    "free ends": (dict(spring=3, force=-1, is_free=1), lambda t: 1 / 3 + 0 * t),
    "zero": (dict(spring=1, guess=1), lambda t: 0 * t),
    "far below the guess": (
        dict(spring=9, right=1e-20, guess=1),
        lambda t: 1e-20 * np.sinh(3 * t) / np.sinh(3),
    ),
    "weak coupling": (dict(spring=1e-20, force=2), lambda t: t * (t - 1)),
    "jump": (dict(step=2), lambda t: np.maximum(t - JUMP, 0) ** 2 - t * (1 - JUMP) ** 2),
}
each_precision = pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-6), ("float32", 1e-4)])


@each_precision
@pytest.mark.parametrize("name", LINEAR)
def test_linear_problems_meet_the_default_tolerance(name, dtype, tolerance):
    (options, exact), ts = LINEAR[name], points(dtype=dtype)
    solution = second_order(dtype=dtype, **options).check()
    assert_near(solution.evaluate(ts)[:, 0], exact(ts), tolerance)


@each_precision
@pytest.mark.parametrize("length", [1e-9, -2.0, 1e9])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_units_and_the_direction_of_time_do_not_matter(length, size, dtype, tolerance):
    solution = second_order((0, length), dtype=dtype, spring=9 / length**2, right=size).check()
    ts, scale = points(0, length, dtype), size / np.sinh(3)
    assert_near(solution.evaluate(ts)[:, 0], scale * np.sinh(3 * ts / length), tolerance)
    assert_near(solution.ys[:, 0], scale * np.sinh(np.linspace(0, 3, 5)), tolerance)
    slopes = 3 * scale / length * np.cosh(3 * ts / length)
    assert_near(solution.derivative(ts)[:, 0], slopes, 10 * tolerance)
    nodes = solution.stats["num_nodes"]
    assert nodes < 25 and solution.mesh[nodes - 1] == solution.ts[-1]
    assert np.isinf(solution.mesh[nodes:]).all()


@each_precision
@pytest.mark.parametrize("length", [1e-6, 1e-3, 1e3])
def test_a_weak_coupling_does_not_look_singular(length, dtype, tolerance):
    options = dict(spring=1e-12 / length**2, left=1, right=2, dtype=dtype)
    assert_near(
        second_order((0, length), **options).check().ys[:, 0], np.linspace(1, 2, 5), tolerance
    )


def test_the_error_follows_the_tolerance():
    ts = points()
    for rtol in 1e-3, 1e-7, 1e-11:
        solution = second_order(spring=400, left=1, rtol=rtol).check()
        exact = np.sinh(20 * (1 - ts)) / np.sinh(20)
        assert rtol / 1e4 < np.max(abs(solution.evaluate(ts)[:, 0] - exact)) < rtol


def test_dense_output_has_the_shape_of_its_times_and_is_nan_outside():
    solution = pickle.loads(pickle.dumps(second_order(right=1)))
    assert solution.evaluate(np.zeros((3, 4))).shape == (3, 4, 2)
    assert np.isnan(solution.evaluate([-0.1, 1.1, np.nan])).all()
    close(solution.derivative(1), [1, 0], atol=1e-12)


@pytest.mark.thorough
def test_joined_ends_with_modes_that_grow_and_decay():
    """Wright's example, on which elimination with row pivoting loses every digit."""
    a, length = np.array([[-1 / 6, 1], [1, -1 / 6]]), 200.0
    ts = np.linspace(0, length, 401)
    solution = iso.solve_bvp(
        lambda t, y, _: a @ y + 1,
        lambda ya, yb, _: ya + yb - np.array([1, 2]),
        ts,
        np.zeros((401, 2)),
    )
    rest, (rates, modes) = -np.linalg.solve(a, np.ones(2)), np.linalg.eigh(a)
    shapes = np.exp(rates * (ts[:, None] - np.where(rates > 0, length, 0)))
    weights = modes.T @ ([1, 2] - 2 * rest) / (shapes[0] + shapes[-1])
    assert_near(solution.ys, rest + (shapes * weights) @ modes.T, 1e-6)


@pytest.mark.thorough
def test_a_field_that_is_singular_at_an_end():
    solution = iso.solve_bvp(
        lambda t, y, _: [y[1], -2 * y[1] / t - y[0] ** 5],
        lambda ya, yb, _: [ya[1], yb[0] - np.sqrt(0.75)],
        [0, 1],
        np.array([[1, 0], [1, 0]]),
        atol=np.array([1e-8, 1e-7]),
    )
    assert_near(solution.evaluate(points())[:, 0], (1 + points() ** 2 / 3) ** -0.5, 1e-6)


@pytest.mark.thorough
def test_a_complex_pytree_with_unknowns_under_strict_promotion():
    """The field makes the real guess at `z` complex."""

    def field(t, y, rate, unknowns):
        turn = jax.lax.complex(-rate, unknowns["speed"])
        return {"z": turn * y["z"].astype(complex), "area": abs(y["z"]) ** 2}

    def ends(ya, yb, rate, unknowns):
        return ya["z"] - 1, ya["area"], yb["z"].imag - 0.25

    def solve(rate):
        guess = {"z": np.ones(3), "area": np.zeros(3)}
        solution = iso.solve_bvp(field, ends, [0, 0.5, 1], guess, rate, unknowns={"speed": 0.1})
        return solution.unknowns["speed"], solution

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        slope, solution = jax.grad(solve, has_aux=True)(0.5)
        halfway = solution.evaluate(0.5)
    speed = np.arcsin(0.25 * np.exp(0.5))
    close(solution.unknowns["speed"], speed)
    close(slope, np.tan(speed))
    close(halfway["z"], np.exp((1j * speed - 0.5) / 2))
    close(solution.ys["area"][-1], 1 - np.exp(-1))


@pytest.mark.exhaustive
def test_a_larger_system():
    a, ts = np.random.default_rng(0).normal(size=(16, 16)), np.linspace(0, 1, 3)
    solution = iso.solve_bvp(
        lambda t, y, a: a @ y, lambda ya, yb, _: ya + yb - 1, ts, np.zeros((3, 16)), a
    )
    start = np.linalg.solve(np.eye(16) + scipy.linalg.expm(a), np.ones(16))
    assert_near(solution.ys[1], scipy.linalg.expm(a / 2) @ start, 1e-6)
