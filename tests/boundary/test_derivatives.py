"""Derivatives and batches, on both routes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, has_callback, sharded, sliced
from .models import FREQUENCY, assert_near, points, second_order


def spring(x, **options):
    """y'' = k² y, from 0 to a height. It closes over `k`."""
    k, height, start, end = x
    return iso.solve_bvp(
        lambda t, y, _: [y[1], k**2 * y[0]],
        lambda ya, yb, height: [ya[0], yb[0] - height],
        jnp.stack([start, 0.5, end]),
        np.zeros((3, 2)),
        height,
        **options,
    )


def readings(x, **options):
    solution = spring(x, **options)
    return jnp.stack([solution.ys[1, 0], solution.ys[2, 1], solution.evaluate(0.7)[0]])


def exact_readings(x):
    k, height, start, end = x
    own = [
        jnp.sinh(k * (0.5 - start)),
        k * jnp.cosh(k * (end - start)),
        jnp.sinh(k * (0.7 - start)),
    ]
    return height * jnp.stack(own) / jnp.sinh(k * (end - start))


MODES = {
    "forward": jax.jacfwd,
    "reverse": jax.jacrev,
    "forward over reverse": jax.hessian,
    "reverse over reverse": lambda f: jax.jacrev(jax.jacrev(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "third": lambda f: jax.jacfwd(jax.hessian(f)),
}


@sliced("mode", MODES, ["reverse"], ["forward over reverse"])
def test_in_args_closures_and_ends(mode):
    derivative = jax.jit(MODES[mode](readings))
    # When the mesh moves past a fixed time, each order takes a slope of the polynomials.
    tolerance = {"forward": 1e-6, "reverse": 1e-6, "third": 1e-3}.get(mode, 1e-5)
    for ends in (0.1, 1.2), (1.2, 0.1):
        x = jnp.array([3.0, 2.0, *ends])
        assert_near(derivative(x), MODES[mode](exact_readings)(x), tolerance)


@sliced("dtype", ["float64", "float32"], thorough=["float64"])
def test_the_mesh_follows_the_derivatives_of_a_trivial_solution(dtype):
    ts, tolerance = points(dtype=dtype), 1e-6 if dtype == "float64" else 1e-4

    @jax.jit
    def derivatives(spring, level):
        def values(left, wave):
            options = dict(spring=spring, force=-spring * level, right=level, dtype=dtype)
            return second_order(left=left, wave=wave, **options).evaluate(ts)[:, 0]

        return jax.jacfwd(values, (0, 1))(level, 0 * level)

    for level in jnp.array([0, 1e-9, 1], dtype):
        assert_near(derivatives(1e6, level)[0], np.exp(-1e3 * ts), tolerance)
        exact = (ts * np.sin(FREQUENCY) - np.sin(FREQUENCY * ts)) / FREQUENCY**2
        assert_near(derivatives(0.0, level)[1], exact, 3 * tolerance)


@pytest.mark.exhaustive
def test_the_mesh_follows_a_second_derivative_where_the_first_is_zero():
    found = jax.hessian(lambda x: second_order(wave=x[0] * x[1]).ys[1, 0])(jnp.zeros(2))
    exact = (np.sin(FREQUENCY) / 4 - np.sin(FREQUENCY / 4)) / FREQUENCY**2
    close(found, exact * (1 - np.eye(2)), 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("p", [1.0, 1e-6])
def test_a_derivative_that_is_zero_but_for_the_error_of_the_solution(p):
    def value(p):
        return iso.solve_bvp(
            lambda t, y, p: [y[1], (y[0] - jnp.sin(t)) / p - jnp.sin(t)],
            lambda ya, yb, _: [ya[0], yb[0] - np.sin(2)],
            [0, 1, 2],
            np.zeros((3, 2)),
            p,
        ).ys[1, 0]

    assert abs(p * jax.grad(value)(p)) < 1e-6


@pytest.mark.exhaustive
def test_a_mesh_too_small_for_the_derivative_is_a_failure():
    def value(wave):
        solution = second_order(wave=wave, max_nodes=12)
        return solution.ys[1, 0], solution

    assert iso.is_successful(value(0.0)[1].result)
    slope, solution = jax.grad(value, has_aux=True)(0.0)
    assert np.isnan(slope) and "its derivatives" in solution.explain()


@sliced("native", [("auto",), (False,)], thorough=[("auto",), (False,)])
def test_a_failed_member_spoils_only_itself(native):
    def middle(heat, left):
        solution = second_order(heat=-heat, left=left, native=native, max_nodes=100)
        return solution.ys[2, 0], solution.result

    def loss(heats, left, counts):
        values, results = jax.vmap(middle, (0, None))(heats, left)
        return jnp.sum(jnp.where(counts, values, 0)), (values, results)

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    thetas = np.array([1.0, 4.0, 4.5])
    exact = lambda x: (x**2 / 2 / jnp.cosh(x / 4) ** 2, 2 * jnp.log(jnp.cosh(x / 4)))  # noqa: E731
    (heats, middles), (d_heats, d_middles) = jax.jvp(exact, (thetas,), (np.ones(3),))
    heats = jnp.append(heats, 4.0)

    (slopes, shared), (values, results) = gradient(heats, 0.0, np.arange(4) < 3)
    close(values, [*middles, np.nan])
    close(slopes, [*(d_middles / d_heats), 0], 1e-5)
    assert np.isfinite(shared)
    assert (results == iso.RESULTS.no_boundary_solution).tolist() == [False] * 3 + [True]
    slopes, shared = gradient(heats, 0.0, np.ones(4, bool))[0]
    assert np.isnan(slopes).tolist() == [False] * 3 + [True] and np.isnan(shared)


@pytest.mark.exhaustive
def test_on_a_mesh_of_devices():
    xs = jnp.array([[k, 2.0, 0.1, 1.2] for k in (1.0, 2.0, 3.0, 4.0)])
    gradients = lambda f: jax.vmap(jax.grad(lambda x: f(x).sum()))  # noqa: E731
    found = sharded(gradients(lambda x: readings(x, throw=False)))(xs)
    assert_near(found, gradients(exact_readings)(xs), 1e-5)


@pytest.mark.exhaustive
def test_the_code_of_a_tpu_gives_the_same(as_on_tpu):
    x = jnp.array([3.0, 2.0, 0.1, 1.2])
    found = jax.jacrev(lambda x: readings(x, native=False))(x)
    assert_near(found, jax.jacrev(exact_readings)(x), 1e-5)


@pytest.mark.exhaustive
def test_only_throwing_needs_a_callback():
    x = jnp.array([3.0, 2.0, 0.1, 1.2])
    assert not has_callback(jax.jacrev(lambda x: readings(x, throw=False)), x)
    assert has_callback(readings, x)


def test_the_radius_of_a_pellet_is_differentiated_beside_its_singular_centre():
    def centre(radius):
        return iso.solve_bvp(
            lambda t, y, _: [y[1], 4 * y[0] - 2 * y[1] / t],
            lambda ya, yb, _: [ya[1], yb[0] - 1],
            *(jnp.linspace(0, radius, 11), jnp.zeros((11, 2))),
        ).ys[0, 0]

    close(jax.grad(centre)(1.0), jax.grad(lambda r: 2 * r / jnp.sinh(2 * r))(1.0), 1e-5)


def test_a_derivative_in_the_place_of_a_jump_warns():
    def flux(place):
        return iso.solve_bvp(
            lambda t, y, _: [y[1] / jnp.where(t < place, 1.0, 10.0), 0 * y[0]],
            lambda ya, yb, _: [ya[0], yb[0] - 1],
            *(np.linspace(0, 1, 11), np.zeros((11, 2))),
        ).ys[0, 1]

    with pytest.warns(UserWarning, match="jumps there"):
        jax.jit(jax.grad(flux)).lower(0.37)
