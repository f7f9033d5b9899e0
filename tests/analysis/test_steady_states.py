"""Steady states, and branches of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

import isocline as iso
from isocline import analysis

from ..support import close, sharded, sliced
from .models import (
    BETA,
    SIGMA,
    cubic,
    found,
    lorenz,
    lorenz_eigenvalues,
    lorenz_equilibrium,
    quotient,
)


@sliced("dtype", ["float64", "float32"], quick=["float64"])
def test_the_equilibria_of_lorenz_stable_or_not(dtype):
    guesses = np.array([[8, 9, 25], [-8, -9, 25], [0.1, -0.1, 0.1], [4, 4, 10]], dtype)
    rhos, rtol = np.array([28, 28, 28, 10], dtype), 1e-12 if dtype == "float64" else 1e-4
    states = jax.vmap(lambda *both: analysis.steady_state(lorenz, *both))(guesses, rhos)
    outer = lorenz_equilibrium(28)
    close(
        states.y,
        np.array([outer, outer * [-1, -1, 1], [0, 0, 0], lorenz_equilibrium(10)]),
        rtol,
        rtol,
    )
    close(states.eigenvalues[::3], np.array([lorenz_eigenvalues(28), lorenz_eigenvalues(10)]), rtol)
    assert states.stable.tolist() == [False, False, False, True] and states.y.dtype == dtype


@sliced("order", ["first", "second"], thorough=["first"])
def test_the_derivative_of_an_eigenvalue_matches_differences(order):
    def growth(rho):
        return analysis.steady_state(lorenz, np.array([8.0, 9, 25]), rho).eigenvalues[0].real

    def exact(rho):
        return lorenz_eigenvalues(rho)[0].real

    if order == "first":
        close(jax.grad(growth)(28.0), quotient(exact, 28.0), 1e-7)
    else:
        close(
            jax.hessian(growth)(28.0),
            quotient(lambda x: quotient(exact, x, 1e-2), 28.0, 1e-2),
            1e-5,
        )


def test_poor_guesses_and_failures():
    """One scalar field for each member, of which the last four have no regular root."""
    cases = [
        (lambda y: -jnp.arctan(y - 1), 30.0, 1.0),
        (lambda y: jnp.arctan(y - 1), 30.0, 1.0),
        (lambda y: -(y**3 - 2 * y + 2), 0.0, brentq(lambda y: y**3 - 2 * y + 2, -3, 0, xtol=1e-15)),
        (lambda y: 1e-3 - 1e-12 * jnp.expm1(y / 0.025), 0.0, 0.025 * np.log1p(1e9)),
        (lambda y: 1e-3 - 1e-12 * jnp.expm1(y / 0.025), 5.0, 0.025 * np.log1p(1e9)),
        (lambda y: 1 - y**2, 0.0, 1.0),
        (lambda y: 1e-3 - jnp.sqrt(y), 100.0, 1e-6),
        (lambda y: 1 + y**2, 0.3, np.nan),
        (lambda y: 1 + 0 * y, 0.3, np.nan),
        (lambda y: jnp.exp(-y), 0.3, np.nan),
        (lambda y: (y - 1) ** 2, 3.0, 1.0),
    ]
    fields, guesses, right = zip(*cases)

    def search(which, guess):
        return analysis.steady_state(
            lambda t, y, _: jax.lax.switch(which, fields, y), guess, throw=False
        )

    states = jax.lax.map(lambda both: search(*both), (jnp.arange(len(cases)), jnp.array(guesses)))
    close(states.y[:-1], np.array(right[:-1]), 1e-12)
    close(states.y[-1], 1.0, 1e-7)
    assert np.all(iso.is_successful(states.result)[:7]) and not states.stable[7:].any()
    assert np.all((states.result == iso.RESULTS.no_steady_state)[7:10])
    assert (states.result == iso.RESULTS.singular)[-1]


def test_no_steady_state_raises_by_name():
    with pytest.raises(iso.SolverError, match=r"No steady state.*y\['level'\]"):
        analysis.steady_state(lambda t, y, _: {"level": 1.0}, {"level": 0.0})


def binding(t, y, rates):
    flux = rates[0] * y["a"] * y["b"] - rates[1] * y["ab"]
    return {"a": -flux, "b": -flux, "ab": flux}


@sliced("on", [(2.0,), (1e9,)], thorough=[(2.0,)])
def test_conserved_sums_keep_their_values(on):
    def state(p):
        return analysis.steady_state(binding, {"a": p[0], "b": 0.5, "ab": 0.0}, (p[1], 0.3))

    def exact(p):
        total = p[0] + 0.5 + 0.3 / p[1]
        return p[0] / (total + jnp.sqrt(total**2 - 2 * p[0]))

    p = jnp.array([1.0, on])
    y, eigenvalues = state(p).y, state(p).eigenvalues
    close((y["ab"], y["a"] + y["ab"]), (exact(p), 1), 1e-12)
    close(eigenvalues, np.array([0, 0, -on * (y["a"] + y["b"]) - 0.3]), 1e-9)
    close(p * jax.grad(lambda p: state(p).y["ab"])(p), p * jax.grad(exact)(p), atol=1e-12)
    assert state(p).stable


@pytest.mark.thorough
def test_seeded_networks_end_where_their_solves_do():
    """Reversible mass action among six species, whose masses are conserved."""
    left, right = np.zeros((2, 5, 6))
    for row, (a, b, c) in enumerate([(0, 0, 1), (0, 1, 2), (1, 1, 3), (1, 2, 4), (2, 2, 5)]):
        np.add.at(left[row], [a, b], 1)
        right[row, c] = 1

    def field(t, y, rates):
        forward = jnp.stack([y[0] ** 2, y[0] * y[1], y[1] ** 2, y[1] * y[2], y[2] ** 2])
        return (rates[0] * forward - rates[1] * y[1:]) @ (right - left)

    def both(rates):
        y0 = np.array([3.0, 0, 0, 0, 0, 0])
        end = iso.solve(field, y0, [0, 1e9], rates, solver=iso.Rodas5P(), rtol=1e-9, atol=1e-20).ys[
            1
        ]
        return analysis.steady_state(field, y0, rates, nonnegative=True).y, end

    close(*jax.vmap(both)(10 ** np.random.default_rng(0).uniform(-2, 3, (64, 2, 5))), 1e-5)


@pytest.mark.exhaustive
def test_the_steady_state_of_a_dae_under_shard_map():
    term = iso.ODETerm(lambda t, y, p: jnp.stack([p - y[1], y[1] - y[0] ** 3]), mass_matrix=[1, 0])

    def rate(p):
        return analysis.steady_state(term, np.ones(2), p).eigenvalues[0].real

    p = np.array([8.0, 27.0])
    close(
        sharded(jax.vmap(jax.value_and_grad(rate)))(p),
        (-3 * p ** (2 / 3), -2 * p ** (-1 / 3)),
        1e-10,
    )


@sliced("dtype", ["float64", "float32"], thorough=["float64"])
def test_the_folds_of_a_cubic_in_both_directions(dtype):
    signs, rtol = np.array([1, -1], dtype), 1e-10 if dtype == "float64" else 1e-4
    branches = jax.vmap(lambda sign: analysis.continuation(cubic, -sign, -sign, sign))(signs)
    for sign, branch in zip(signs, (jax.tree.map(lambda x, i=i: x[i], branches) for i in (0, 1))):
        close(found(branch.folds.ps), sign * np.array([2, -2]) / np.sqrt(27), rtol)
        close(found(branch.folds.ys), sign * np.array([-1, 1]) / np.sqrt(3), rtol)
        ps, ys = found(branch.ps), found(branch.ys)
        close(ps, ys**3 - ys, atol=rtol)
        assert ps[[0, -1]].tolist() == [-sign, sign] and len(ps) < 300
        assert np.array_equal(branch.stable[: len(ps)], 3 * ys**2 > 1)
        assert not len(found(branch.hopfs.ps)) and not len(found(branch.branch_points.ps))


@pytest.mark.thorough
def test_the_hopf_point_of_lorenz():
    branch = analysis.continuation(lorenz, np.array([3.0, 3, 4]), 5.0, 30.0)
    close(found(branch.hopfs.ps), [470 / 19], 1e-11)
    close(branch.hopfs.ys[0], lorenz_equilibrium(470 / 19), 1e-11)
    close(branch.hopfs.frequencies[0], np.sqrt(BETA * (SIGMA + 470 / 19)), 1e-11)
    origin = analysis.continuation(lorenz, np.zeros(3), 0.2, 3.0)
    close(found(origin.branch_points.ps), [1], 1e-11)
    assert not len(found(origin.folds.ps))


@pytest.mark.thorough
def test_the_derivatives_of_bifurcation_points():
    """A Brusselator with its Hopf point at b = 1 + a², beside a fold at b = 2 (a/3)^1.5 + 5."""

    def points(a):
        def field(t, y, b):
            u, v, w = y
            return jnp.stack([a - (b + 1) * u + u**2 * v, b * u - u**2 * v, b - 5 + a * w - w**3])

        branch = analysis.continuation(field, np.array([1.0, 1, -2]), 1.0, 7.0, max_points=400)
        return jnp.stack(
            [branch.hopfs.ps[0], branch.hopfs.frequencies[0], branch.folds.ps[0], branch.ys[0, 1]]
        )

    def exact(a):
        return jnp.stack([1 + a**2, a, 2 * (a / 3) ** 1.5 + 5, 1 / a])

    close(jax.jacrev(points)(1.2), jax.jacfwd(exact)(1.2), 1e-8)


@pytest.mark.thorough
def test_a_branch_with_a_conserved_sum():
    branch = analysis.continuation(
        binding, {"a": 1.0, "b": 1.0, "ab": 0.0}, 0.1, 5.0, lambda p: (p, 1.0)
    )
    ps, free = found(branch.ps), found(branch.ys["a"])
    close(ps * free**2, 1 - free, 1e-10)
    assert branch.stable.sum() == len(ps)


@pytest.mark.thorough
def test_branches_that_turn_back_run_away_or_end():
    fields = [
        lambda y, p: 0.5 - p - y**2,
        lambda y, p: 1 + (p - 0.5) * y,
        lambda y, p: jnp.sqrt(0.5 - p) - y,
    ]

    def follow(which):
        field = lambda t, y, p: jax.lax.switch(which, fields, y, p)  # noqa: E731
        return analysis.continuation(field, 1.0, 0.0, 1.0, max_points=300, throw=False)

    branches = jax.lax.map(follow, jnp.arange(3))
    codes = iso.RESULTS.successful, iso.RESULTS.max_steps_reached, iso.RESULTS.step_vanished
    assert all((branches.result == code)[i] for i, code in enumerate(codes))
    close((found(branches.ps[0])[-1], found(branches.ys[0])[-1]), (0, -(0.5**0.5)))
    close(found(branches.ps[2])[-1], 0.5, 1e-3)


@pytest.mark.thorough
def test_a_trace_component_converges_in_float32():
    def state(guess):
        field = lambda t, y, _: jnp.stack([1 - y[0], 1e-9 * (y[0] - (y[1] * 1e9) ** 2)])  # noqa: E731
        return analysis.steady_state(field, jnp.stack([1, guess])).y[1]

    close(jax.vmap(state)(np.float32([1.5e-9, 3e-9, 1e-10])), 1e-9, 1e-5)


@pytest.mark.thorough
def test_branch_points_on_a_curve_and_from_the_side():
    """A transcritical point, a pitchfork, and a double one that must not pass for a Hopf point."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    fields = [
        lambda y, p: jnp.stack([p * y[0] * (1 - y[0]) - y[0], -y[1], -y[2]]),
        lambda y, p: jnp.stack([(p - 1) * y[0] - y[0] ** 3, -y[1], -y[2]]),
        lambda y, p: turn @ (jnp.stack([p - 1, p - 1, -7]) * (turn.T @ y)),
    ]

    def follow(which):
        field = lambda t, y, p: jax.lax.switch(which, fields, y, p)  # noqa: E731
        return analysis.continuation(field, np.array([0.6, 0, 0]), 2.3, 0.5, max_points=400)

    branches = jax.lax.map(follow, jnp.arange(3))
    close(found(branches.branch_points.ps), np.ones(3), 1e-7)
    assert not len(found(branches.hopfs.ps)) and not len(found(branches.folds.ps))


@pytest.mark.thorough
def test_a_branch_ends_where_its_conserved_sum_starts_to_leak():
    def tanks(t, y, pump):
        flow = pump * y[0] - y[1]
        return jnp.stack([-flow, flow - jnp.maximum(y[1] - 1.5, 0)])

    branch = analysis.continuation(tanks, np.ones(2), 1.0, 10.0, throw=False)
    assert branch.result == iso.RESULTS.step_vanished
    close(found(branch.ps)[-1], 3, 1e-5)
