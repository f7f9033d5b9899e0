"""Fit the delay and the production rate of the Mackey-Glass equation to noisy data.

The model is y' = β y(t − τ) / (1 + y(t − τ)¹⁰) − y / 10, of Mackey & Glass (1977). It is chaotic,
so over a long series the misfit has many minima. The fit starts with the early data alone.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import isocline

NAMES = "delay", "production"
TRUE, FIRST_GUESS = np.array([17.0, 0.2]), np.array([11.0, 0.3])
TIMES, HISTORY, NOISE = np.linspace(0, 200, 101), 1.2, 0.05
HORIZONS, NUM_STEPS = np.array([40.0, 80.0, 200.0]), 60
# Descent needs no error control of the gradient, which takes longer to compile.
ADJOINT = isocline.RecursiveCheckpointAdjoint(error_control=False)


def mackey_glass(t, y, past, production):
    return production * past[0] / (1 + past[0] ** 10) - 0.1 * y


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def slope_and_curve(log_parameters, measured, horizon):
    delay, production = jnp.exp(log_parameters)
    options = dict(delays=[delay], solver=isocline.Tsit5(), adjoint=ADJOINT)
    ys = isocline.solve_dde(mackey_glass, HISTORY, TIMES, production, **options).ys
    return jnp.mean((ys - measured) ** 2, where=TIMES <= horizon), ys


@jax.jit
def descend(log_parameters, optimiser_state, slope):
    updates, optimiser_state = optimiser.update(slope, optimiser_state)
    return log_parameters + updates, optimiser_state


noise = NOISE * np.random.default_rng(0).normal(size=len(TIMES))
measured = np.asarray(slope_and_curve(np.log(TRUE), noise, HORIZONS[-1])[1]) + noise
schedule = optax.cosine_decay_schedule(0.05, len(HORIZONS) * NUM_STEPS)
optimiser = optax.adam(schedule, b1=0.7, b2=0.9)
log_parameters = np.log(FIRST_GUESS)
optimiser_state = optimiser.init(log_parameters)
for horizon in np.repeat(HORIZONS, NUM_STEPS):
    slope, _ = slope_and_curve(log_parameters, measured, horizon)
    log_parameters, optimiser_state = descend(log_parameters, optimiser_state, slope)

print(f"{'':12} {'guess':>7} {'true':>7} {'fitted':>7}")
for name, guess, true, found in zip(NAMES, FIRST_GUESS, TRUE, np.exp(log_parameters)):
    print(f"{name:12} {guess:7.4g} {true:7.4g} {found:7.4g}")
