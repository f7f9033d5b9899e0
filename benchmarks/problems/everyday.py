"""Non-stiff models written with whole arrays, as most users of JAX write theirs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

Field = Callable[[jax.Array, jax.Array, None], jax.Array]


@dataclass(frozen=True)
class Model:
    f: Field
    y0: np.ndarray
    t1: float
    saves: int = 5
    euler_steps: int | None = None  # if it is solved by these, and not adaptively

    @property
    def ts(self) -> np.ndarray:
        return np.linspace(0, self.t1, self.saves + 1)[1:]

    @functools.cached_property
    def reference(self) -> np.ndarray:
        """The states at `ts`."""
        flat = jax.jit(lambda t, y: self.f(t, y.reshape(self.y0.shape), None).ravel())
        solution = scipy.integrate.solve_ivp(
            flat, (0, self.t1), self.y0.ravel(), "DOP853", self.ts, rtol=1e-12, atol=1e-12
        )
        return solution.y.T.reshape(-1, *self.y0.shape)


def make_models() -> dict[str, Model]:
    random = np.random.default_rng(0)
    frequencies = random.normal(size=64)
    first, second = random.normal(size=(2, 64, 64)) / 8

    def network(t, y, args):
        return second @ jnp.tanh(first @ y)

    def kuramoto(t, y, args):
        return frequencies + jnp.mean(jnp.sin(y[None] - y[:, None]), axis=1)

    def ring(size: int, **options) -> Model:
        return Model(_lorenz96, 8 + random.normal(size=size), 1.0, **options)

    return {
        "Lorenz-96, 40 states": ring(40),
        "Lorenz-96, 1,000 states": ring(1000),
        "The same, saved 1,000 times": ring(1000, saves=1000),
        "Heat, 64 × 64 points": Model(_heat, random.normal(size=(64, 64)), 20.0),
        "Kuramoto, 64 phases": Model(kuramoto, random.uniform(0, 6, size=64), 20.0),
        "One network of width 64": Model(network, random.normal(size=64), 10.0),
        "Euler, 40 states": ring(40, euler_steps=2000),
        "Euler, 1,000 states": ring(1000, euler_steps=2000),
    }


def _lorenz96(t, y, args):
    """Lorenz (1996), Predictability: a problem partly solved."""
    return (jnp.roll(y, -1) - jnp.roll(y, 2)) * jnp.roll(y, 1) - y + 8


def _heat(t, y, args):
    return sum(jnp.roll(y, shift, axis) for shift in (-1, 1) for axis in (0, 1)) - 4 * y
