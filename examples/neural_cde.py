"""Tell which way a spiral turns by a neural CDE, from irregular samples with missing values."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import isocline

NUM_STEPS, NUM_SERIES, NUM_TIMES = 100, 32, 30
CHANNELS, HIDDEN, NOISE, MISSING = 3, 8, 0.05, 0.3


def make_series():
    """For each series of a batch: its times, a spline of its time and position, and its label."""
    ts = np.cumsum(rng.uniform(0.1, 1, (NUM_SERIES, NUM_TIMES)), axis=1) / NUM_TIMES
    turns, phases = rng.choice([-1, 1], (NUM_SERIES, 1)), rng.uniform(0, 2 * np.pi, (NUM_SERIES, 1))
    spirals = np.exp(-ts + 1j * (phases + 12 * turns * ts))
    points = rng.normal(np.stack([spirals.real, spirals.imag], axis=-1), NOISE)
    points[rng.random(points.shape) < MISSING] = np.nan
    return ts, spline(ts, np.dstack([ts, points])), turns[:, 0] > 0


@jax.jit
@jax.vmap
def spline(ts, values):
    return isocline.backward_hermite_coefficients(
        ts, values, replace_nans_at_start=0.0, fill_forward_nans_at_end=True
    )


class NeuralCDE(eqx.Module):
    first: eqx.nn.Linear
    field: eqx.nn.MLP
    last: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.first = eqx.nn.Linear(CHANNELS, HIDDEN, key=keys[0])
        self.field = eqx.nn.MLP(HIDDEN, HIDDEN * CHANNELS, 32, 1, jnp.tanh, jnp.tanh, key=keys[1])
        self.last = eqx.nn.Linear(HIDDEN, "scalar", key=keys[2])

    def __call__(self, ts, coefficients):
        path = isocline.CubicInterpolation(ts, coefficients)
        solution = isocline.diffeqsolve(
            isocline.ControlTerm(lambda t, y, args: self.field(y).reshape(HIDDEN, CHANNELS), path),
            isocline.Heun(),
            t0=ts[0],
            t1=ts[-1],
            dt0=None,
            y0=self.first(path.evaluate(ts[0])),
            stepsize_controller=isocline.StepTo(ts),
        )
        return self.last(solution.ys[0])


def loss_and_accuracy(model, ts, coefficients, labels):
    logits = jax.vmap(model)(ts, coefficients)
    loss = optax.sigmoid_binary_cross_entropy(logits, labels).mean()
    return loss, jnp.mean((logits > 0) == labels)


@eqx.filter_jit
def training_step(model, optimiser_state, batch):
    figures, gradient = eqx.filter_value_and_grad(loss_and_accuracy, has_aux=True)(model, *batch)
    updates, optimiser_state = optimiser.update(gradient, optimiser_state)
    return eqx.apply_updates(model, updates), optimiser_state, figures


rng = np.random.default_rng(0)
model, optimiser = NeuralCDE(jax.random.key(0)), optax.adam(1e-2)
optimiser_state = optimiser.init(eqx.filter(model, eqx.is_array))

for step in range(NUM_STEPS + 1):  # each batch is new, so its figures are those of unseen series
    model, optimiser_state, (loss, accuracy) = training_step(model, optimiser_state, make_series())
    if step % 20 == 0:
        print(f"After {step:3} steps: loss {loss:.4f}, accuracy {accuracy:.2f}")
