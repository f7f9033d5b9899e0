"""Stiff drifts, and states that must not become negative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, sliced
from .equations import adaptive, last, over_keys, sde, tree

STOICHIOMETRY = np.array([[-1.0, 1, 0], [1, -1, -1]])


def chemical_langevin(path):
    """A ⇌ B at rates of 1e4, and B decays at the rate `args`."""

    def rates(y, decay):
        return jnp.stack([1e4 * y[0], 1e4 * y[1], decay * y[1]])

    return sde(
        lambda t, y, k: STOICHIOMETRY @ rates(y, k),
        lambda t, y, k: STOICHIOMETRY * jnp.sqrt(jnp.abs(rates(y, k)))[None],
        path,
    )


def test_a_chemical_langevin_equation_keeps_its_law_in_steps_far_beyond_the_explicit_limit():
    """Each of 10,000 molecules survives by itself, so their number is binomial."""

    def both(key):
        terms, y0 = chemical_langevin(tree(key, (3,), 1e-3)), jnp.array([5e3, 5e3])
        explicit = iso.diffeqsolve(terms, iso.Euler(), 0, 1, 2e-3, y0, 2.0, throw=False)
        return last(terms, iso.DriftImplicitEuler(0.5), y0, 2.0, 2e-3), explicit.result

    (a, b), explicit = (lambda ys, results: (ys.T, results))(*over_keys(both, 2000))
    alive = np.exp(-1)
    assert not jnp.any(iso.is_successful(explicit))
    close(np.mean(a + b), 1e4 * alive, 2e-3)
    close(np.var(a + b), 1e4 * alive * (1 - alive), 0.1)
    close(np.var(a - b), 1e4 * alive, 0.1)  # the fast mode


@sliced("theta", [(1.0,), (0.75,)], quick=[(1.0,)])
def test_the_theta_method_has_its_known_stationary_variance(theta):
    def end(key):
        terms = sde(lambda t, y, _: -100 * y, lambda t, y, _: 1.0, tree(key, tol=0.01))
        return last(terms, iso.DriftImplicitEuler(theta), 0.0, dt0=0.05)

    close(np.var(over_keys(end, 8000)), 1 / (200 + (2 * theta - 1) * 0.05 * 1e4), 0.05)


@sliced("is_adaptive", [(False,), (True,)], thorough=[(True,)])
def test_implicit_euler_is_implicit_in_the_drift_alone(is_adaptive):
    terms = sde(lambda t, y, _: -1e6 * (y - 1) ** 3 - y, lambda t, y, _: 0.1, tree(tol=1e-9))
    options, own = adaptive(1e-2) if is_adaptive else {}, iso.DriftImplicitEuler()
    expected = last(terms, iso.HalfSolver(own) if is_adaptive else own, 2.0, dt0=0.01, **options)
    assert last(terms, iso.ImplicitEuler(), 2.0, dt0=0.01, **options) == expected
    close(expected, 0.99, 0, 0.01)


@pytest.mark.thorough
def test_a_stochastic_heat_equation_is_solved_with_a_sparse_matrix_and_diagonal_noise():
    n, h = 200, 0.01
    laplacian = (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n)) * n**2

    def drift(t, y, _):
        return (jnp.pad(y[1:], (0, 1)) + jnp.pad(y[:-1], (1, 0)) - 2 * y) * n**2

    path, y = tree(shape=(n,), tol=h, levy_area=iso.BrownianIncrement), np.ones(n)
    terms = iso.MultiTerm(
        iso.ODETerm(drift, jac_sparsity=iso.Banded(1, 1)),
        iso.DiagonalControlTerm(lambda t, y, _: jnp.sin(y), path),
    )
    found = last(terms, iso.DriftImplicitMilstein(), y, dt0=h, t1=0.1)
    for t in h * np.arange(10):
        w = np.asarray(path.evaluate(t, t + h))
        known = y + np.sin(y) * (w + np.cos(y) * (w * w - h) / 2)
        y = np.linalg.solve(np.eye(n) - h * laplacian, known)
    close(found, y, 1e-8)


@sliced("method", ["ItoMilstein", "Euler", "DriftImplicitEuler"], quick=["Euler"])
def test_a_square_root_diffusion_that_often_reaches_zero_keeps_its_mean(method):
    """Heston's variance, whose mean stays at its level however strong the noise."""

    def end(key, level):
        path = tree(key, tol=1e-3, levy_area=iso.BrownianIncrement)
        terms = sde(lambda t, y, m: 1.5 * (m - y), lambda t, y, _: 0.8 * jnp.sqrt(y), path)
        return last(terms, getattr(iso, method)(), 0.04, level, 1e-3, nonnegative=True)

    ys, gradients = over_keys(lambda key: jax.value_and_grad(end, 1)(key, 0.04), 16_000)
    assert ys.min() == 0 and np.all(np.isfinite(gradients))
    close(ys.mean(), 0.04, 0.06)


def test_milstein_takes_a_root_that_is_guarded_at_zero():
    terms = sde(lambda t, y, _: 1.0, lambda t, y, _: jnp.sqrt(jnp.maximum(y, 0)), tree())
    close(last(terms, iso.ItoMilstein(), -2.0, dt0=0.1), -1)


@pytest.mark.parametrize("theta", [0.2, 1.5, "half", None])
def test_a_theta_that_is_not_stable_is_refused(theta):
    with pytest.raises(ValueError, match="`theta`"):
        iso.DriftImplicitEuler(theta)


@sliced(
    "method",
    ["DriftImplicitMilstein", "DriftImplicitEuler", "Euler"],
    quick=["DriftImplicitEuler"],
)
def test_a_reaction_may_start_with_both_reactants_absent_in_float32(method):
    """C splits into A + B, which join again. Nothing changes the difference of those two."""
    stoichiometry = np.float32([[-1, 1], [-1, 1], [1, -1]])

    def rates(y, k):
        return jnp.stack([k[0] * y[0] * y[1], k[1] * y[2]])

    def end(k, key):
        terms = sde(
            lambda t, y, k: stoichiometry @ rates(y, k),
            lambda t, y, k: stoichiometry * jnp.sqrt(rates(y, k))[None],
            tree(key, (2,), 0.01, levy_area=iso.BrownianIncrement),
        )
        y = last(terms, getattr(iso, method)(), np.float32([0, 0, 5]), k, 0.01, nonnegative=True)
        return y[2], y

    k = jnp.float32([0.1, 1])
    if "Milstein" in method:  # its gradient needs a root's second derivative, which overflows
        _, ys = over_keys(lambda key: end(k, key), 200)
    else:
        gradients, ys = over_keys(lambda key: jax.grad(end, has_aux=True)(k, key), 200)
        assert np.all(np.isfinite(gradients))
    assert ys.min() == 0
    close(ys[:, 0], ys[:, 1], 0, 1e-4)
    close(ys[:, 2].mean(), 2.177, 0.15)  # that of the master equation


@sliced("theta", [(1.0,), (0.5,)], thorough=[(1.0,)])
def test_newton_converges_where_noise_has_emptied_a_chain(theta):
    stoichiometry, y0 = np.eye(6, k=-1) - np.eye(6), np.array([30.0, 0, 0, 0, 0, 0])

    def end(key):
        terms = sde(
            lambda t, y, _: stoichiometry @ (2 * y),
            lambda t, y, _: stoichiometry * jnp.sqrt(2 * y)[None],
            tree(key, (6,), 0.01, levy_area=iso.BrownianIncrement),
        )
        return last(terms, iso.DriftImplicitEuler(theta), y0, dt0=0.01, nonnegative=True)

    close(over_keys(end, 1000).mean(0)[:3], 30 * np.exp(-2) * np.array([1, 2, 2]), 0.05)
