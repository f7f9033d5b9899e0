"""Learn a damped pendulum's equation of motion from noisy series, each seen at its own times."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from tqdm import trange

import isocline

NUM_SERIES, NUM_TIMES, BATCH_SIZE = 256, 16, 32
DURATION, NOISE = 5.0, 0.02

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500, help="training steps (default: 1500)")
steps = parser.parse_args().steps


def pendulum(y):
    angle, velocity = y
    return jnp.stack([velocity, -jnp.sin(angle) - 0.2 * velocity])


def trajectories(field, starts, times):
    """Follows `dy/dt = field(y)` from each start, to that start's own row of times."""

    def trajectory(y0, ts):
        return isocline.diffeqsolve(
            isocline.ODETerm(lambda t, y, args: field(y)),
            isocline.Tsit5(),
            t0=0.0,
            t1=ts[-1],
            dt0=None,
            y0=y0,
            saveat=isocline.SaveAt(ts=ts),
            stepsize_controller=isocline.PIDController(rtol=1e-4, atol=1e-6),
        ).ys

    return jax.vmap(trajectory)(starts, times)


def make_series(key):
    start_key, time_key, noise_key = jax.random.split(key, 3)
    starts = jax.random.uniform(start_key, (NUM_SERIES, 2), minval=-1.5, maxval=1.5)
    times = jax.random.uniform(time_key, (NUM_SERIES, NUM_TIMES), maxval=DURATION).sort()
    states = trajectories(pendulum, starts, times)
    return starts, times, states + NOISE * jax.random.normal(noise_key, states.shape)


@eqx.filter_jit
def mean_squared_error(network, starts, times, observed):
    return jnp.mean((trajectories(network, starts, times) - observed) ** 2)


@eqx.filter_jit
def training_step(network, optimiser_state, series, key):
    chosen = jax.random.choice(key, NUM_SERIES, (BATCH_SIZE,), replace=False)
    batch = [array[chosen] for array in series]
    loss, gradient = eqx.filter_value_and_grad(mean_squared_error)(network, *batch)
    updates, optimiser_state = optimiser.update(gradient, optimiser_state)
    return eqx.apply_updates(network, updates), optimiser_state, loss


training_key, test_key, network_key, batch_key = jax.random.split(jax.random.key(0), 4)
training_series, test_series = make_series(training_key), make_series(test_key)
network = eqx.nn.MLP(2, 2, width_size=32, depth=2, activation=jnp.tanh, key=network_key)
optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, max(steps, 1)))
optimiser_state = optimiser.init(eqx.filter(network, eqx.is_array))

print(f"Loss on unseen series before training: {mean_squared_error(network, *test_series):.5f}")
for step in (progress := trange(steps, desc="Training")):
    key = jax.random.fold_in(batch_key, step)
    network, optimiser_state, loss = training_step(network, optimiser_state, training_series, key)
    progress.set_postfix(loss=f"{loss:.5f}", refresh=False)
print(f"Loss on unseen series after training:  {mean_squared_error(network, *test_series):.5f}")
print(f"Loss from the noise alone:             {NOISE**2:.5f}")
