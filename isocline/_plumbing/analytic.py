"""Reverse-mode derivatives of an analytic matrix function whose loops JAX cannot reverse.

If f = F', then tr(C Dᵏf(A)[E₁, ..., Eₖ]) is a derivative of tr F(A), and so symmetric in C and the
Es. Every transpose of a directional derivative is therefore another directional derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .batching import batch_size, to_front
from .implicit import standard_promotion
from .primitives import Zero, is_undefined_primal, primitive
from .sharding import vary_like


def frechet(function: Callable[[Array], Array], matrix: Array, direction: Array) -> Array:
    """The derivative of `function` at `matrix` along `direction`, in all modes and orders."""
    operands = (matrix, direction)
    return _frechet_p.bind(*vary_like(operands, operands), function=function)


def _forward(matrix: Array, *directions: Array, function: Callable) -> Array:
    def derivative(matrix: Array, *directions: Array) -> Array:
        if not directions:
            return function(matrix)
        return jax.jvp(lambda a: derivative(a, *directions[1:]), (matrix,), directions[:1])[1]

    over_batch = functools.reduce(lambda f, _: jax.vmap(f), matrix.shape[:-2], derivative)
    with standard_promotion():
        return over_batch(matrix, *directions)


def _jvp(primals: tuple, tangents: tuple, function: Callable) -> tuple[Array, Any]:
    # A change of the matrix is one more direction, and a change of a direction replaces it.
    kept = [primals, *(primals[:i] + primals[i + 1 :] for i in range(1, len(primals)))]
    terms = [
        _frechet_p.bind(*others, change, function=function)
        for others, change in zip(kept, tangents)
        if not isinstance(change, Zero)
    ]
    return _frechet_p.bind(*primals, function=function), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *operands: Any, function: Callable) -> list:
    if isinstance(cotangent, Zero):
        return [None] * len(operands)
    known = [x for x in operands if not is_undefined_primal(x)]
    result = _frechet_p.bind(*known, cotangent.mT, function=function).mT
    return [result if is_undefined_primal(x) else None for x in operands]


def _batch(operands: tuple, axes: tuple, function: Callable) -> tuple[Array, int]:
    leading = to_front(operands, axes, batch_size(operands, axes))
    return _frechet_p.bind(*leading, function=function), 0


_frechet_p = primitive(
    "frechet",
    _forward,
    lambda matrix, *_, function: matrix,
    eagerly=jax.jit(_forward, static_argnames="function"),
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
