"""Random problems with closed-form solutions.

Each is written in the elapsed time s, for a state of three numbers and two positive rates `p`. Its
`exact` solution is a plain function, so JAX differentiates that too without any solver.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import isocline as iso


@dataclasses.dataclass
class Family:
    field: Callable  # of (s, y, p), and whether the jump has passed if there is one
    exact: Callable  # of (s, y0, p)
    mass: np.ndarray | None = None
    pattern: object = None
    # These take the function that turns s into t, and the rates.
    event: Callable = lambda time_of, p: None
    jumps: Callable = lambda time_of, p: None
    is_complex: bool = False


def like(array, y):
    return jnp.asarray(array, y.real.dtype)


def linear(rng, fast):
    """A damped rotation and a decay, in a random basis."""
    basis = np.linalg.qr(rng.normal(size=(3, 3)))[0] + 0.2 * rng.normal(size=(3, 3))
    inverse = np.linalg.inv(basis)

    def field(s, y, p):
        u, v, w = like(inverse, y) @ y
        slope = jnp.stack([-0.3 * u - p[0] * v, p[0] * u - 0.3 * v, -fast * p[1] * w])
        return like(basis, y) @ slope

    def exact(s, y0, p):
        u, v, w = inverse @ y0
        turned = (u + 1j * v) * jnp.exp((1j * p[0] - 0.3) * s)
        return basis @ jnp.stack([turned.real, turned.imag, w * jnp.exp(-fast * p[1] * s)])

    return Family(field, exact)


def logistic(rng, fast):
    rates = rng.uniform(0.5, 1.5, 3) * [1, 1, fast]
    return Family(
        lambda s, y, p: p[0] * like(rates, y) * y * (1 - y / p[1]),
        lambda s, y0, p: p[1] / (1 + (p[1] / y0 - 1) * jnp.exp(-p[0] * rates * s)),
    )


def forced(rng, fast):
    """Prothero & Robinson's."""
    rates = rng.uniform(0.5, 1.5, 3) * [1, 1, fast]

    def field(s, y, p):
        return p[0] * like(rates, y) * (jnp.sin(p[1] * s) - y) + p[1] * jnp.cos(p[1] * s)

    return Family(field, lambda s, y0, p: jnp.sin(p[1] * s) + y0 * jnp.exp(-p[0] * rates * s))


def spinning(rng, fast):
    """Complex, and not holomorphic: its frequency follows its size."""
    rates = rng.uniform(0.2, 0.6, 3)

    def field(s, y, p):
        return (1j * p[0] * (y * y.conj()).real - p[1] * like(rates, y)) * y

    def exact(s, y0, p):
        decay = p[1] * rates
        angle = p[0] * y0**2 * -jnp.expm1(-2 * decay * s) / (2 * decay)
        return y0 * jnp.exp(1j * angle - decay * s)

    return Family(field, exact, is_complex=True)


def diffusing(rng, fast):
    """The heat equation on three points, with its pattern."""
    modes = np.sin(np.pi * np.outer([1, 2, 3], [1, 2, 3]) / 4) / 2**0.5
    rates = 2 - 2 * np.cos(np.pi * np.array([1, 2, 3]) / 4)

    def field(s, y, p):
        return p[0] * jnp.diff(jnp.pad(y, 1), 2) / 2 - p[1] * y

    def exact(s, y0, p):
        return modes @ (jnp.exp(-(p[0] * rates / 2 + p[1]) * s) * (modes @ y0))

    return Family(field, exact, pattern=iso.Banded(1, 1))


def constrained(rng, fast):
    """An index-1 DAE whose rows are mixed, started off its constraint."""
    mixing = np.eye(3) + np.round(rng.uniform(-0.4, 0.4, (3, 3)) * 8) / 8

    def field(s, y, p):
        rows = jnp.stack([-p[0] * y[0], y[2] - fast * p[1] * y[1], jnp.exp(y[2] - y[0] ** 2) - 1])
        return like(mixing, y) @ rows

    def exact(s, y0, p):
        first, rate = y0[0] * jnp.exp(-p[0] * s), fast * p[1]
        # The integral of exp(−2 p0 u − rate (s − u)), in a form that stays finite.
        gap = rate - 2 * p[0]
        fed = (jnp.exp(-2 * p[0] * s) - jnp.exp(-rate * s)) / gap
        return jnp.stack([first, y0[1] * jnp.exp(-rate * s) + y0[0] ** 2 * fed, first**2])

    return Family(field, exact, mass=mixing * [1, 1, 0])


def dosed(rng, fast):
    """Decay, with a dose whose time and amount are parameters."""
    rates = rng.uniform(0.5, 1.5, 3) * [1, 1, fast]

    def exact(s, y0, p):
        since = s - p[0] / 3
        dose = jnp.where(since >= 0, p[1] * jnp.exp(-rates * jnp.maximum(since, 0)), 0)
        return y0 * jnp.exp(-rates * s) + dose

    def event(time_of, p):
        return iso.Event.at(time_of(p[:1] / 3), lambda t, y, p: jax.tree.map(lambda x: x + p[1], y))

    return Family(lambda s, y, p: -like(rates, y) * y, exact, event=event)


def switched(rng, fast):
    """Decay, with a source that is turned on at a time that is a parameter."""
    rates = rng.uniform(0.5, 1.5, 3) * [1, 1, fast]

    def exact(s, y0, p):
        return y0 * jnp.exp(-rates * s) - p[1] * jnp.expm1(-rates * jnp.maximum(s - p[0] / 3, 0))

    def field(s, y, p, has_jumped):
        return like(rates, y) * (jnp.where(has_jumped, p[1], 0) - y)

    return Family(field, exact, jumps=lambda time_of, p: time_of(p[:1] / 3))


def resetting(rng, fast):
    """Decay, and the whole state doubles whenever its first component falls to 1/4."""
    rates = np.array([1, rng.uniform(0.5, 1.5), fast])

    def exact(s, y0, p):
        count = jnp.maximum(jnp.ceil(jnp.log2(0.25 / y0[0]) + p[0] * s / np.log(2)), 0)
        return y0 * jnp.exp(-p[0] * rates * s) * jnp.stack([2, 2, 1 + p[1]]) ** count

    def event(time_of, p):
        def affect(t, y, p):
            return from_vector(as_vector(y) * jnp.stack([2, 2, 1 + p[1]]), y)

        return iso.Event(lambda t, y, p: as_vector(y)[0] - 0.25, affect=affect, max_events=8)

    return Family(lambda s, y, p: -p[0] * like(rates, y) * y, exact, event=event)


def as_vector(y):
    """A state is a vector, or the dictionary that `from_vector` makes. Saved axes come first."""
    if not isinstance(y, dict):
        return y
    return jnp.concatenate([y["a"][..., None], y["b"][0][..., 0, :]], axis=-1)


def from_vector(vector, model):
    return {"a": vector[0], "b": (vector[None, 1:], None)} if isinstance(model, dict) else vector


FAMILIES = {
    family.__name__: family
    for family in (
        linear,
        logistic,
        forced,
        spinning,
        diffusing,
        constrained,
        dosed,
        switched,
        resetting,
    )
}
