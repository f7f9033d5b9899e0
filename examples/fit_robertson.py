"""Recover Robertson's three rate constants from noisy measurements, with error bars."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import isocline

jax.config.update("jax_enable_x64", True)

TRUE_RATES = np.array([0.04, 3e7, 1e4])
FIRST_GUESS = np.array([0.2, 3e6, 5e4])
TIMES = np.logspace(-4, 5, 30)
NOISE = 0.05  # of the logarithm of each concentration, so about 5% of it

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500, help="optimiser steps (default: 500)")
steps = parser.parse_args().steps


def robertson(t, y, rates):
    slow, fast, catalysed = rates * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
    return jnp.stack([catalysed - slow, slow - fast - catalysed, fast])


# The rates are positive and nine decades apart, so their logarithms are much easier to fit.
def log_concentrations(log_rates):
    solution = isocline.diffeqsolve(
        isocline.ODETerm(robertson),
        isocline.Rodas5P(),
        t0=0.0,
        t1=TIMES[-1],
        dt0=None,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=jnp.exp(log_rates),
        saveat=isocline.SaveAt(ts=TIMES),
        stepsize_controller=isocline.PIDController(rtol=1e-7, atol=1e-13),
    )
    return jnp.log(solution.ys)


exact = log_concentrations(jnp.log(TRUE_RATES))
measured = exact + NOISE * jax.random.normal(jax.random.key(0), exact.shape)


def negative_log_likelihood(log_rates):
    return 0.5 * jnp.sum(((log_concentrations(log_rates) - measured) / NOISE) ** 2)


@jax.jit
def fitting_step(log_rates, optimiser_state):
    loss, gradient = jax.value_and_grad(negative_log_likelihood)(log_rates)
    updates, optimiser_state = optimiser.update(gradient, optimiser_state)
    return optax.apply_updates(log_rates, updates), optimiser_state, loss


log_rates = jnp.log(FIRST_GUESS)
optimiser = optax.adam(0.1)
optimiser_state = optimiser.init(log_rates)
for _ in (progress := trange(steps, desc="Fitting")):
    log_rates, optimiser_state, loss = fitting_step(log_rates, optimiser_state)
    progress.set_postfix(loss=f"{loss:.2f}", refresh=False)

print("Compiling the Hessian, which takes longer than the fit.")
# At the best fit, the inverse of the Hessian estimates the covariance of the logarithms.
hessian = jax.jit(jax.hessian(negative_log_likelihood))(log_rates)
log_errors = jnp.sqrt(jnp.diag(jnp.linalg.inv(hessian)))
rates = jnp.exp(log_rates)

print(f"{'':2} {'true':>10} {'fitted':>10} {'std. error':>10} {'errors off':>10}")
for name, true, rate, error in zip(("k1", "k2", "k3"), TRUE_RATES, rates, rates * log_errors):
    print(f"{name} {true:10.3e} {rate:10.3e} {error:10.1e} {(rate - true) / error:+10.1f}")
chi_squared, freedom = 2 * negative_log_likelihood(log_rates), measured.size - rates.size
print(f"\nChi-squared: {chi_squared:.1f} (expected: {freedom} +/- {(2 * freedom) ** 0.5:.0f})")
