"""Periodic orbits and Lyapunov exponents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.special

import isocline as iso
from isocline import analysis

from ..support import close, sliced
from .models import lorenz, product, quotient, van_der_pol

PERIOD = 6.6632868593  # of van der Pol's equation at mu = 1
TSIT5 = iso.Tsit5()


def test_the_cycle_of_van_der_pol_from_good_and_poor_guesses():
    guesses, periods = np.array([[2.0, 0], [0.1, 0], [4, 3], [2, 0]]), np.array([6.5, 6, 5.5, 8.5])
    orbits = jax.vmap(lambda *guess: analysis.periodic_orbit(van_der_pol, *guess, 1.0))(
        guesses, periods
    )
    close(orbits.period, PERIOD, 1e-10)
    close(orbits.multipliers[:, 0], 1, 1e-8)
    assert orbits.stable.all()

    # By Liouville's formula, the other multiplier is the exponential of the trace's integral.
    def with_trace(t, y):
        return [*van_der_pol(t, y, 1.0), 1 - y[0] ** 2]

    end = scipy.integrate.solve_ivp(
        with_trace, (0, PERIOD), [*orbits.y[0], 0], "DOP853", rtol=1e-11, atol=1e-11
    ).y[:, -1]
    close((orbits.y[0], orbits.multipliers[:, 1]), (end[:2], np.exp(end[2])), 1e-6, 1e-9)


@pytest.mark.thorough
def test_the_derivatives_of_a_period_and_a_multiplier_match_differences():
    @jax.jit
    def numbers(mu):
        orbit = analysis.periodic_orbit(van_der_pol, np.array([2.0, 0]), 6.5, mu, solver=TSIT5)
        return jnp.stack([orbit.period, orbit.multipliers[1].real])

    close(jax.jacrev(numbers)(1.0), quotient(numbers, 1.0, 1e-4), 1e-5)


@pytest.mark.exhaustive
def test_a_stiff_cycle_and_one_in_float32():
    # Dorodnitsyn's expansion of the period, to its third term.
    right = (3 - 2 * np.log(2)) * 100 + 3 * 2.33811 / 100 ** (1 / 3) - 2 / 3 * np.log(100) / 100
    close(
        analysis.periodic_orbit(van_der_pol, np.array([2.0, 0]), 150.0, 100.0).period, right, 2e-4
    )
    close(analysis.periodic_orbit(van_der_pol, np.float32([2, 0]), 6.5, 1.0).period, PERIOD, 1e-5)


@pytest.mark.thorough
def test_an_unstable_orbit_of_lorenz():
    """Viswanath (2003), Nonlinearity 16, 1035-1056."""
    orbit = analysis.periodic_orbit(lorenz, np.array([-13.7, -19.5, 27]), 1.56, 28.0, solver=TSIT5)
    close(orbit.period, 1.558652210716, 1e-9)
    close(orbit.multipliers[:2], np.array([4.712947, 1]), 1e-6)
    assert not orbit.stable


@pytest.mark.thorough
def test_a_forced_orbit_and_its_derivative_in_the_frequency():
    def start(omega):
        field = lambda t, y, omega: jnp.sin(omega * t) - y  # noqa: E731
        orbit = analysis.periodic_orbit(
            field, 0.0, 2 * np.pi / omega, omega, forced=True, solver=TSIT5
        )
        return orbit.y, orbit.multipliers

    (y, multipliers), slope = jax.value_and_grad(start, has_aux=True)(2.0)
    close((y, multipliers, slope), (-2 / 5, np.exp(-np.pi), 3 / 25), 1e-8)


@pytest.mark.exhaustive
def test_the_multipliers_of_a_forced_state_at_rest():
    """At a characteristic value of Mathieu's equation, both are −1."""

    def mathieu(t, y, a):
        return jnp.stack([y[1], (2 * jnp.cos(2 * t) - a) * y[0]])

    orbit = analysis.periodic_orbit(
        mathieu, np.zeros(2), np.pi, scipy.special.mathieu_a(1, 1.0), forced=True
    )
    close(orbit.multipliers.sum(), -2, 1e-8)


@pytest.mark.thorough
def test_orbits_that_do_not_close_or_are_not_isolated():
    def spiral(t, y, args):
        growth, drift = args
        return jnp.stack([growth * y[0] + y[1], growth * y[1] - y[0], drift - (1 - drift) * y[2]])

    def search(args):
        return analysis.periodic_orbit(
            spiral, np.array([1.0, 0, 0]), 6.0, args, solver=TSIT5, throw=False
        )

    orbits = jax.vmap(search)(np.array([[-0.1, 0], [0, 1], [0, 0]]))
    assert (orbits.result == iso.RESULTS.orbit_not_closed).tolist() == [True, True, False]
    assert "steady state" in orbits.explain() and "family" in orbits.explain()
    close(orbits.period, np.array([np.nan, np.nan, 2 * np.pi]), 1e-9)


@pytest.mark.exhaustive
def test_the_cycle_of_a_dae_with_a_conserved_sum():
    def field(t, y, args):
        x, v, damping, rest = y
        return jnp.stack([v, damping * v - x, 1 - x**2 - damping, -v])

    orbit = analysis.periodic_orbit(
        iso.ODETerm(field, mass_matrix=[1, 1, 0, 1]), np.array([2.0, 0, 0, 1]), 6.5
    )
    close((orbit.period, orbit.y[0] + orbit.y[3], orbit.multipliers[:2]), (PERIOD, 3, 1), 1e-7)
    assert orbit.stable and len(orbit.multipliers) == 3


@sliced("dtype", ["float64", "float32"], quick=["float64"])
def test_the_exponents_of_lorenz(dtype):
    result = analysis.lyapunov_exponents(lorenz, np.ones(3, dtype), 1000.0, 28.0, solver=TSIT5)
    close(result.exponents, np.array([0.906, 0, -14.57]), 0, 0.02)
    close(result.exponents.sum(), -41 / 3, 1e-6 if dtype == "float64" else 1e-4)
    assert 1e-4 < result.errors[0] < 0.02


@pytest.mark.thorough
def test_the_exponents_of_a_linear_system_and_their_derivatives():
    matrix = np.array([[-3.0, 0, 0], [1, 0.5, 0], [2, 1, -1]])

    def exponents(matrix):
        options = dict(count=2, transient=20.0, solver=TSIT5)
        return analysis.lyapunov_exponents(product, np.zeros(3), 5.0, matrix, **options).exponents

    values, pullback = jax.vjp(exponents, matrix)
    close((values, np.diag(pullback(np.array([1.0, 2.0]))[0])), ([0.5, -1], [0, 1, 2]), atol=1e-6)


@pytest.mark.exhaustive
def test_the_largest_exponent_of_a_stiff_dae_and_a_failure():
    term = iso.ODETerm(
        lambda t, y, k: jnp.stack([-y[1], y[1] - k * y[0], y[0] - 1e6 * y[2]]),
        mass_matrix=[1, 0, 1],
    )
    close(analysis.lyapunov_exponents(term, np.ones(3), 10.0, 2.0, count=1).exponents, [-2], 1e-5)
    with pytest.raises(iso.SolverError, match="vanished"):
        analysis.lyapunov_exponents(lambda t, y, _: y**2, 1.0, 10.0, solver=TSIT5)


@pytest.mark.thorough
def test_a_valve_that_opens_briefly_is_no_conservation_law_and_a_trace_keeps_its_digits():
    def field(t, y, args):
        valve = jnp.maximum(0, -jnp.cos(2 * np.pi * t) - 0.8) ** 2
        exchange, trace = 5 * jnp.sin(y[1] - y[0]), 1e-12 * jnp.sin(2 * np.pi * t) - y[2]
        return jnp.stack([exchange + 100 * valve * (3 - y[0]), -exchange, trace])

    orbit = analysis.periodic_orbit(
        field, np.array([2.0, 2, 1e-12]), 1.0, forced=True, solver=TSIT5
    )
    close(orbit.y, [3, 3, -2e-12 * np.pi / (1 + 4 * np.pi**2)], 1e-7)
