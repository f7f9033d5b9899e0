"""Spectra, stiffness and stability functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import isocline as iso
from isocline import analysis

from ..support import (
    EXPLICIT,
    IMEX,
    IMPLICIT,
    ROSENBROCK,
    close,
    decay,
    linear,
    named,
    sharded,
    sliced,
    solve,
    solve_fixed,
)
from .models import in_order, lorenz, product, quotient, robertson, van_der_pol

RATES = np.array([0.04, 3e7, 1e4])


def test_seeded_matrices_against_numpy():
    matrices = np.random.default_rng(0).normal(size=(8, 5, 5))
    state = {"a": jnp.zeros(2), "b": jnp.zeros(3)}

    def field(t, y, matrix):
        slope = matrix @ jnp.concatenate([y["a"], y["b"]])
        return {"a": slope[:2], "b": slope[2:]}

    spectra = jax.vmap(lambda matrix: analysis.spectrum(field, 0.0, state, matrix))(matrices)
    close(spectra.eigenvalues, np.array([in_order(np.linalg.eigvals(a)) for a in matrices]), 1e-10)
    assert spectra.explain() == "All 8 analyses succeeded."


def test_the_finite_eigenvalues_of_a_pencil_against_scipy():
    rng = np.random.default_rng(1)
    mass, matrix = rng.normal(size=(5, 3)) @ rng.normal(size=(3, 5)), rng.normal(size=(5, 5))
    values = scipy.linalg.eigvals(matrix, mass)
    right = in_order(values[np.abs(values) < 1e8])

    def eigenvalues(mass):
        return analysis.spectrum(
            iso.ODETerm(product, mass_matrix=mass), 0, np.zeros(5), matrix
        ).eigenvalues

    close(eigenvalues(mass), right, 1e-9)
    close(jax.jit(eigenvalues)(mass), np.r_[right, -np.inf, -np.inf], 1e-9)


def test_a_pencil_of_higher_index_and_a_bad_state_are_named_failures():
    term = iso.ODETerm(lambda t, y, args: y[::-1], mass_matrix=[1, 0])
    batch = jax.vmap(lambda y: analysis.spectrum(term, 0, y, throw=False))(
        np.array([[1, 1], [np.nan, 1]])
    )
    assert np.all(np.isnan(batch.eigenvalues))
    assert "index is above 1" in batch.explain() and "non-finite" in batch.explain()
    with pytest.raises(iso.SolverError) as raised:
        batch.check()
    assert (raised.value.result == iso.RESULTS.singular).tolist() == [True, False]


@sliced("dtype", ["float64", "float32"])
def test_from_a_stiff_solve_to_the_derivative_of_the_rightmost_eigenvalue(dtype):
    """u' = −1e4 (u − v²), v' = −k v³. At the end v = (1 + 2k)^(−1/2), and λ = −3k v²."""

    def field(t, y, k):
        return jnp.stack([-1e4 * (y[0] - y[1] ** 2), -k * y[1] ** 3])

    def rightmost(k):
        tol = 1e-9 if dtype == "float64" else 1e-5
        end = solve(field, jnp.ones(2, dtype), args=k, solver=iso.Rodas5P(), tol=tol).ys[0]
        return analysis.spectrum(field, 1.0, end, k, method="portable").eigenvalues[0].real

    found = jax.jit(jax.value_and_grad(rightmost))(jnp.asarray(2.0, dtype))
    close(found, (-6 / 5, -3 / 25), 1e-7 if dtype == "float64" else 1e-3)


def ring(t, y, p):
    """Growth, drift and diffusion. Its eigenvalues are those of a circulant matrix."""
    return p * y + 0.7 * (jnp.roll(y, 1) - y) + 2 * (jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1))


@sliced("which", ["rightmost", "dominant"], quick=["rightmost"])
def test_a_few_eigenvalues_of_a_large_system(which):
    turns = np.exp(2j * np.pi * np.arange(200) / 200)
    right = in_order(0.1 + 0.7 * (turns - 1) + 2 * (turns - 2 + 1 / turns))
    right = (
        right[:5]
        if which == "rightmost"
        else right[np.argsort(-np.abs(right).round(9), kind="stable")][:5]
    )
    close(
        analysis.spectrum(ring, 0, np.zeros(200), 0.1, count=5, which=which).eigenvalues,
        right,
        1e-9,
    )


@pytest.mark.thorough
def test_arnoldi_on_a_stiff_system_that_is_not_normal_with_its_derivative():
    n = 150

    def field(t, y, drift):
        padded = jnp.pad(y, 1)
        return (n + 1) ** 2 * ((1 + drift) * padded[:-2] - 2 * y + (1 - drift) * padded[2:])

    def rightmost(drift, **options):
        return analysis.spectrum(field, 0, np.zeros(n), drift, count=2, **options).eigenvalues.real

    def exact(drift):
        return (
            2
            * (n + 1) ** 2
            * (jnp.sqrt(1 - drift**2) * np.cos(np.pi * np.array([1, 2]) / (n + 1)) - 1)
        )

    close(
        (rightmost(0.03), jax.jacrev(rightmost)(0.03)), (exact(0.03), jax.jacfwd(exact)(0.03)), 1e-7
    )
    with pytest.raises(iso.SolverError, match="Arnoldi"):
        rightmost(0.03, max_restarts=1)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(rightmost), 0.03)


@pytest.mark.thorough
def test_a_failed_member_leaves_the_gradient_of_the_others_alone_under_shard_map():
    def loss(rate, ys):
        def member(y):
            spectrum = analysis.spectrum(lambda t, y, _: rate * jnp.sqrt(y), 0.0, y, throw=False)
            return jnp.where(iso.is_successful(spectrum.result), spectrum.eigenvalues[0].real, 0)

        return jnp.sum(jax.vmap(member)(ys))

    gradient = sharded(lambda rate, ys: jax.grad(loss)(rate[0], ys)[None])
    close(gradient(jnp.ones(2), jnp.array([4.0, -1.0, 1.0, jnp.nan])), [0.25, 0.5])


def test_why_robertson_is_stiff():
    ts = np.r_[0, np.logspace(-4, 5, 28)]
    solution = iso.solve(robertson, np.array([1.0, 0, 0]), ts, RATES, solver=iso.Rodas5P())
    stiffness = analysis.stiffness(robertson, solution, RATES)
    jacobians = jax.vmap(jax.jacfwd(robertson, 1), (None, 0, None))(0, solution.ys, RATES)
    rates = np.sort(np.abs(np.linalg.eigvals(jacobians)), axis=1)[1:]
    close(
        (1 / stiffness.fastest[1:], stiffness.ratio[1:]),
        (rates[:, 2], rates[:, 2] / rates[:, 1]),
        1e-5,
    )
    assert np.all(stiffness.components[5:20, 1] > 0.9) and stiffness.recommendation == "Rodas5P()"
    assert "stiff for 100% of the time" in str(stiffness) and "y[1] (" in str(stiffness)


@sliced(
    "name",
    ["lorenz", "oscillator", "decay", "relaxation", "forced", "pulse"],
    quick=["decay"],
    thorough=["pulse"],
)
def test_recommendations(name):
    field, y0, t1, args, right = {
        "lorenz": (lorenz, jnp.ones(3), 50.0, 28.0, "Tsit5()"),
        "oscillator": (linear, 1j, 1.0, 1e3j, "Tsit5()"),
        "decay": (decay, 1.0, 100.0, None, "Tsit5()"),
        "relaxation": (van_der_pol, jnp.array([2.0, 0.0]), 500.0, 100.0, "Rodas5P()"),
        "forced": (lambda t, y, _: -1e6 * (y - jnp.sin(t)), 0.0, 10.0, None, "Rodas5P()"),
        "pulse": (
            lambda t, y, _: -1e6 * jnp.exp(-4 * t) * (y - jnp.sin(t)),
            0.0,
            10.0,
            None,
            "Auto()",
        ),
    }[name]
    options = dict(args=args, solver=iso.Auto(), tol=1e-4, saveat=iso.SaveAt(dense=True))
    solution = solve(field, y0, 0.0, t1, **options)
    assert analysis.stiffness(field, solution, args).recommendation == right


@pytest.mark.exhaustive
def test_the_derivative_of_a_stiffness_ratio():
    def ratio(k):
        def field(t, y, k):
            return jnp.stack([-k * y[0] ** 2, y[0] - 100 * y[1]])

        solution = solve(
            field,
            jnp.ones(2),
            args=k,
            saveat=iso.SaveAt(ts=[1.0], steps=False, t1=True),
            solver=iso.Bosh3(),
        )
        return analysis.stiffness(field, solution, k).ratio[0]

    close(jax.value_and_grad(ratio)(2.0), (75, quotient(lambda k: 50 * (1 + k) / k, 2.0)), 1e-5)


@sliced(
    "method",
    EXPLICIT + ROSENBROCK + IMPLICIT + IMEX,
    quick=["Tsit5", "Rodas5P"],
    thorough=["Radau5", "Sil3"],
)
def test_a_stability_function_is_what_a_step_does(method):
    zs, solver = np.array([-0.5 + 1j, -3.0, 0.2j, -20 + 30j]), named(method)
    steps = jax.vmap(lambda z: solve_fixed(linear, 1 + 0j, 0, 1, 1, args=z, solver=solver).ys[0])(
        zs
    )
    close(analysis.stability_function(solver)(zs), steps, 1e-8, 1e-14)


def test_known_stability_functions():
    radau = analysis.stability_function(iso.Radau5())  # Padé's (2, 3) approximant
    close(
        (radau.numerator, radau.denominator),
        ([1, 2 / 5, 1 / 20], [1, -3 / 5, 3 / 20, -1 / 60]),
        1e-12,
    )
    close(analysis.stability_function(iso.HalfSolver(iso.Euler()))(-1), 0.25)
    close(jax.grad(analysis.stability_function(iso.ImplicitEuler()))(-3.0), 1 / 16)
    for method in ROSENBROCK + IMPLICIT + IMEX:
        function = analysis.stability_function(named(method))
        assert abs(function(-1e200)) < 1e-9, method
        assert np.all(np.abs(function(1j * np.logspace(-2, 4, 50))) < 1 + 1e-8), method


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: analysis.stability_function(iso.BDF()), ValueError, "no stability function"),
        (lambda: analysis.spectrum(decay, 0, jnp.ones(2), count=3), ValueError, "there are 2"),
        (lambda: analysis.spectrum(decay, 0, 1.0, which="LM"), ValueError, "`which`"),
        (lambda: analysis.spectrum(decay, jnp.ones(2), 1.0), ValueError, "`t` must be a scalar"),
        (lambda: analysis.spectrum(None, 0, 1.0), TypeError, "ODETerm"),
        (lambda: analysis.spectrum(decay, 0, []), ValueError, "empty"),
        (lambda: analysis.stiffness(decay, jnp.ones(3)), TypeError, "`solution`"),
        (lambda: analysis.steady_state(decay, 1.0, throw="no"), TypeError, "`throw`"),
        (lambda: analysis.continuation(decay, 1.0, 0, 1, 2.0), TypeError, "`args_of`"),
        (lambda: analysis.periodic_orbit(lambda t, y, _: t, 1.0, 1.0), ValueError, "forced=True"),
        (lambda: analysis.lyapunov_exponents(decay, 1.0, 1.0, count=0), ValueError, "`count`"),
    ],
)
def test_mistakes_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.thorough
def test_stiffness_that_grows_from_nothing_in_either_direction_of_time():
    def field(t, y, args):
        return -1e4 * t * (y - jnp.cos(t))

    def analysed(sign):
        solution = iso.solve(field, 1.0, sign * np.linspace(0, 10, 11), solver=iso.Rodas3P())
        return analysis.stiffness(field, solution)

    both = jax.vmap(analysed)(np.array([1.0, -1.0]))
    close(both.eigenvalues[:, -1, 0], np.array([-1e5, 1e5]))
    assert both.is_stiff.all()
