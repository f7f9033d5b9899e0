"""Fit a population's growth rate, capacity and volatility to counts, by pathwise gradients.

The model is Itô's dN = r N (1 − N / K) dt + σ N dW. The noise behind the data is unknown, so the
fit compares distributions: at each time, the sorted counts with as many sorted simulations.
"""

import jax
import jax.numpy as jnp
import optax

import isocline

NAMES = "growth rate", "capacity", "volatility"
TRUE, FIRST_GUESS = jnp.array([1.5, 100.0, 0.3]), jnp.array([0.7, 50.0, 0.1])
TIMES, START, DT = jnp.linspace(0, 5, 11), 5.0, 1 / 32
NUM_PATHS, NUM_STEPS = 512, 150


def log_counts(parameters, key):
    rate, capacity, volatility = parameters
    path = isocline.VirtualBrownianTree(TIMES[0], TIMES[-1], tol=DT, shape=(), key=key)
    terms = isocline.MultiTerm(
        isocline.ODETerm(lambda t, n, args: rate * n * (1 - n / capacity)),
        isocline.ControlTerm(lambda t, n, args: volatility * n, path),
    )
    return jnp.log(isocline.solve(terms, START, TIMES, solver=isocline.ItoMilstein(), dt0=DT).ys)


def quantiles(parameters, key):
    keys = jax.random.split(key, NUM_PATHS)
    return jax.vmap(log_counts, (None, 0))(parameters, keys).sort(axis=0)


@jax.jit
def training_step(log_parameters, optimiser_state, key):
    def distance(log_parameters):
        return jnp.mean((quantiles(jnp.exp(log_parameters), key) - measured) ** 2)

    updates, optimiser_state = optimiser.update(jax.grad(distance)(log_parameters), optimiser_state)
    return log_parameters + updates, optimiser_state


data_key, fit_key = jax.random.split(jax.random.key(0))
measured = jax.jit(quantiles)(TRUE, data_key)
optimiser = optax.adam(optax.cosine_decay_schedule(0.1, NUM_STEPS), b1=0.7, b2=0.9)
log_parameters = jnp.log(FIRST_GUESS)
optimiser_state = optimiser.init(log_parameters)
for key in jax.random.split(fit_key, NUM_STEPS):  # each step draws new noise
    log_parameters, optimiser_state = training_step(log_parameters, optimiser_state, key)

print(f"{'':12} {'guess':>7} {'true':>7} {'fitted':>7}")
for name, guess, true, found in zip(NAMES, FIRST_GUESS, TRUE, jnp.exp(log_parameters)):
    print(f"{name:12} {guess:7.3g} {true:7.3g} {found:7.3g}")
