"""Equations that several tests solve, and what their solutions are made of."""

import jax
import jax.numpy as jnp

import isocline as iso

KEY = jax.random.key(7)


def tree(key=KEY, shape=(), tol=2.0**-16, t1=1.0, levy_area=iso.SpaceTimeLevyArea):
    return iso.VirtualBrownianTree(0.0, t1, tol, shape, key, levy_area)


def sde(drift, diffusion, path, kind=iso.ControlTerm):
    return iso.MultiTerm(iso.ODETerm(drift), kind(diffusion, path))


def geometric(path):
    """dy = a y dt + b y dW, for `args=(a, b)`."""
    return sde(lambda t, y, p: p[0] * y, lambda t, y, p: p[1] * y, path)


def drifting(path):
    """dy = a dt + b dW."""
    return sde(lambda t, y, p: p[0], lambda t, y, p: p[1], path)


def increments(path, ts):
    return jax.vmap(path.evaluate)(ts[:-1], ts[1:])


def over_keys(function, count):
    return jax.jit(jax.vmap(function))(jax.random.split(KEY, count))


def adaptive(tol, **options):
    return dict(stepsize_controller=iso.PIDController(tol, tol, **options), max_steps=100_000)


def last(terms, solver, y0, args=None, dt0=None, t1=1.0, **options):
    ys = iso.diffeqsolve(terms, solver, 0.0, t1, dt0, y0, args, **options).ys
    return jax.tree.map(lambda y: jnp.asarray(y)[-1], ys)
