"""Jacobians by the elimination of nodes, and the dense systems that they lead to."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import isocline as iso
from isocline._plumbing.tracing import Traced
from isocline.native import elimination
from isocline.native.memory import without_dead_code

from ..support import close, named, sliced
from .fields import DIFFERENTIABLE
from .support import PARTS, share
from .test_jacobians import assert_right_jacobians, own_jacobian, point, random_field


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(elimination, "_WIDEST_FORWARD", -1)


def gas(n, xp=jnp, speed=1.0):
    """A hot mixture. Its density depends on every species, and every rate on the density."""
    rng = np.random.default_rng(n)
    first, second, made = rng.integers(n - 1, size=(3, 5 * n))
    weights, barriers = rng.uniform(1, 2, n - 1), rng.uniform(0, 9, 5 * n)
    net = np.eye(n - 1)[made].T * 2 - np.eye(n - 1)[first].T - np.eye(n - 1)[second].T

    def field(t, y, *_):
        amounts = y[1:] / weights
        c = amounts / (y[0] * amounts.sum())
        change = net @ (speed * xp.exp(5 - barriers / y[0]) * c[first] * c[second])
        return xp.concatenate([(weights @ change)[None] / n, change])

    return field


@sliced("part, dtype", [(part, "float32" if part % 2 else "float64") for part in range(PARTS)])
def test_each_kind_of_field(always, part, dtype):
    assert_right_jacobians(share(DIFFERENTIABLE, part), *point(6, 0, dtype), ulps=4096)


@sliced("seed", [(seed,) for seed in range(10)])
def test_random_fields(always, seed):
    assert_right_jacobians({"field": random_field(seed)}, *point(6 + seed % 4, seed), ulps=2**20)


def test_a_nan_in_a_branch_that_is_not_taken_is_lost(always):
    def field(t, y):
        roots = jnp.sqrt(y * y.sum())
        inner = jnp.where(y > 0, roots, t * y)
        either = jnp.where(y > 1, roots, 0) + jnp.where(y < -1, jnp.log(-y), inner)
        return jnp.where(y[::-1] > 0, either * either.sum(), inner)

    t, y = np.array(0.7), np.array([-2, -0.5, 0, 0.5, 3, 4])
    expected = np.column_stack(jax.jit(jax.jacfwd(field, (1, 0)))(t, y))
    assert np.isfinite(expected).all()
    close(own_jacobian(field, t, y), expected, 1e-12)


@pytest.mark.parametrize("n, eliminates", [(4, False), (30, True)])
def test_a_density_costs_a_few_operations_for_each_entry(n, eliminates):
    t, y = np.array(0.0), np.linspace(1, 2, n)
    with mock.patch.object(
        elimination, "_by_elimination", wraps=elimination._by_elimination
    ) as spy:
        jacobian = Traced(gas(n), t, y).jacobian()
    assert spy.called == eliminates
    code = without_dead_code(jacobian.function(jacobian.rows, jacobian.columns))
    assert len(code) < 6 * n**2 + 250 * n  # forward mode takes 60 n² for the larger
    close(own_jacobian(gas(n), t, y)[:, :n], jax.jit(jax.jacfwd(gas(n), 1))(t, y), 1e-12)


@sliced(
    "n, method",
    [(n, method) for n in (24, 25, 35) for method in ("Rodas5P", "BDF", "Radau5")],
)
def test_a_full_matrix_gives_the_solution_and_its_gradient(n, method):
    y0 = np.linspace(1, 2, n)

    def end(speed):
        options = dict(solver=named(method), rtol=1e-9, native=True)
        return iso.solve(gas(n, speed=speed), y0, [0, 5], **options).ys[-1]

    field = gas(n, np)
    exact = scipy.integrate.solve_ivp(field, (0, 5), y0, "LSODA", rtol=1e-12, atol=1e-14).y[:, -1]
    close(end(1.0), exact, 1e-6)
    # A faster clock is a later end.
    close(jax.grad(lambda speed: end(speed)[0])(1.0), 5 * field(5, exact)[0], 1e-5)


@pytest.mark.thorough
def test_a_full_matrix_needs_no_difference_quotients():
    y0 = np.linspace(1, 2, 35)
    solution = iso.solve(gas(35), y0, [0, 5], solver=iso.Rodas5P(), rtol=1e-8)
    exact = scipy.integrate.solve_ivp(gas(35, np), (0, 5), y0, "LSODA", rtol=1e-11, atol=1e-13)
    close(solution.ys[-1], exact.y[:, -1], 1e-6)
    assert "compiled route" in solution.explain() and solution.stats["num_steps"] < 100
    assert solution.stats["num_repaired_jacobians"] == 0


@sliced("n", [(20,), (60,)], thorough=[(20,)])
def test_rates_written_as_powers_of_all_species_stay_compiled(n):
    """Each species decays to the next by five reactions, and most species are absent at first."""
    orders = np.repeat(np.eye(n), 5, axis=0)
    net = (np.roll(orders, 1, axis=1) - orders).T

    def end(rate):
        def field(t, c, _):
            return net @ (rate * jnp.prod(c**orders, axis=1))

        solution = iso.solve(field, np.eye(n)[0], [0, 1], solver=iso.BDF(), rtol=1e-8)
        return solution.ys[-1, 1], solution

    value, solution = end(0.4)
    assert "compiled route" in solution.explain() and not solution.stats["num_repaired_jacobians"]
    close(value, 2 * np.exp(-2))
    if n > 20:
        close(jax.grad(end, has_aux=True)(0.4)[0], -5 * np.exp(-2), 1e-5)
