"""Train a neural ODE with its batch spread over all devices of all hosts.

On one machine, just run it. On several, run it on each: with `--cluster` on a TPU slice or under
Slurm, and otherwise with `--coordinator`, `--hosts` and its own `--index`.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import isocline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300, help="optimiser steps (default: 300)")
parser.add_argument("--cluster", action="store_true", help="let JAX find the other hosts")
parser.add_argument("--coordinator", help="the address:port of host 0")
parser.add_argument("--hosts", type=int, help="how many there are")
parser.add_argument("--index", type=int, help="which of them this is")
options = parser.parse_args()

if options.cluster:
    jax.distributed.initialize()
elif options.coordinator:
    jax.distributed.initialize(
        options.coordinator,
        options.hosts,
        options.index,
        coordinator_bind_address=options.coordinator,
        cluster_detection_method="deactivate",
    )
mesh = jax.sharding.Mesh(jax.devices(), ("members",))
TIMES, BATCH = np.linspace(0, 2, 9), 64


def path(field, y0):
    return isocline.solve(lambda t, y, _: field(y), y0, TIMES, solver=isocline.Tsit5()).ys


def pendulum(y):
    return jnp.stack([y[1], -jnp.sin(y[0]) - 0.2 * y[1]])


def loss(network, starts):
    def misfit(y0):
        return jnp.mean((path(network, y0) - path(pendulum, y0)) ** 2)

    return jnp.mean(isocline.ensemble(misfit, starts, mesh=mesh))


@eqx.filter_jit
def training_step(network, state, key):
    value, gradient = eqx.filter_value_and_grad(loss)(network, jax.random.normal(key, (BATCH, 2)))
    updates, state = optimiser.update(gradient, state)
    return eqx.apply_updates(network, updates), state, value


# Every host draws the same weights and keys, so only gradients pass between them.
network = eqx.nn.MLP(2, 2, 32, 2, jnp.tanh, key=jax.random.key(0))
optimiser = optax.adam(1e-2)
state = optimiser.init(eqx.filter(network, eqx.is_array))
for step in range(options.steps):
    network, state, value = training_step(network, state, jax.random.key(step))
    if step in (0, options.steps - 1) and jax.process_index() == 0:
        print(f"Step {step}: loss {float(value):.5f}")
if jax.process_index() == 0:
    print(f"Trained with {mesh.size} devices on {jax.process_count()} hosts.")
