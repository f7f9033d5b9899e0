"""Derivatives of a function of one vector, by the best route that it allows.

A `custom_vjp` has no forward mode, a `while_loop` no reverse mode, and a callback neither.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._plumbing import if_possible, transpose_of, vary_like

Function = Callable[[Array], Array]


def all_derivatives(function: Function, x: Array, y: Array) -> Array:
    """Row `i` is the derivative of `function`, which is shaped like `y`, in `x[i]`; or NaN."""

    def forward(x: Array) -> Array:
        directions = vary_like(jnp.eye(x.size, dtype=x.dtype), x)
        return jax.vmap(lambda v: jax.jvp(function, (x,), (v,))[1])(directions)

    def reverse(x: Array) -> Array:
        value, pullback = jax.vjp(function, x)
        if (
            x.size == 1
        ):  # one direction, where the rows would take a matrix as large as the Jacobian
            return jax.vjp(lambda c: pullback(c)[0], value)[1](jnp.ones_like(x))[0][None]
        directions = vary_like(jnp.eye(y.size, dtype=y.dtype), value)
        return jax.vmap(pullback)(directions)[0].T.astype(y.dtype)

    for mode in (forward, reverse):
        if (rows := if_possible(mode, x)) is not None:
            return rows
    return jnp.full((x.size, y.size), jnp.nan, y.dtype)


def linear_map(function: Function, y: Array) -> Function:
    """The derivative at `y`, as a function of the direction. Without a rule it gives NaN."""

    def forward(y: Array) -> Function:
        return jax.linearize(function, y)[1]

    def reverse(y: Array) -> Function:
        value, pullback = jax.vjp(function, y)
        return transpose_of(lambda cotangent: pullback(cotangent)[0], value)

    for mode in (forward, reverse):
        if if_possible(lambda y, mode=mode: mode(y)(y), y) is not None:
            along = mode(y)
            return lambda v: along(vary_like(v, y))
    return lambda v: jnp.nan * v


def sizes_of(y: Array, motion: Array) -> Array:
    """A positive size for each component."""
    size = jnp.maximum(jnp.abs(y), jnp.abs(motion))
    return jnp.where(size > 0, size, jnp.where(jnp.any(size > 0), jnp.max(size), 1))
