"""Models whose dynamics are known."""

import jax.numpy as jnp
import numpy as np

SIGMA, BETA = 10.0, 8 / 3


def lorenz(t, y, rho):
    return jnp.stack([SIGMA * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - BETA * y[2]])


def lorenz_equilibrium(rho):
    return np.array([*[np.sqrt(BETA * (rho - 1))] * 2, rho - 1])


def lorenz_eigenvalues(rho):
    """At that equilibrium, from its characteristic polynomial."""
    return in_order(
        np.roots([1, SIGMA + BETA + 1, BETA * (SIGMA + rho), 2 * SIGMA * BETA * (rho - 1)])
    )


def van_der_pol(t, y, mu):
    return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])


def cubic(t, y, p):
    return p + y - y**3


def robertson(t, y, k):
    slow, fast, catalysed = k * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
    return jnp.stack([catalysed - slow, slow - fast - catalysed, fast])


def product(t, y, matrix):
    return matrix @ y


def in_order(values):
    """From the rightmost, and the upper one of a pair first."""
    values = np.asarray(values, complex)
    return values[np.lexsort((-values.imag, -values.real.round(9)))]


def found(values):
    return np.asarray(values)[np.isfinite(values)]


def quotient(function, x, step=1e-5):
    return (function(x + step) - function(x - step)) / (2 * step)
