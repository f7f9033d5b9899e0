"""`expm`, by scaling and squaring a Taylor polynomial. It takes products only.

Higham, Functions of Matrices, chapter 10. The bound on the powers is theorem 4.2 of Al-Mohy &
Higham, A new scaling and squaring algorithm for the matrix exponential, 2009.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import frechet, while_loop
from ..core.arguments import as_square
from ..core.matrices import diagonal, on_diagonal, product, rescaled
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import cast, is_double, magnitude, power_of_two, scaled, size, tiny, where

# For a norm of 1 these leave 1/13! and 1/21!, with room for derivatives, which lose a degree each.
_SINGLE_DEGREE, _DOUBLE_DEGREE = 12, 20


def expm(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The matrix exponential. Every `method` runs the same code."""
    return call("expm", _Exponential(method), throw, a=as_square("a", a))


class _Exponential(Routine):
    def compute(self, *arrays: Array) -> Outcome:
        return Outcome(_exponential(arrays[0]))

    def tangent(self, inputs: tuple, outputs: Array, frozen: Any, tangents: tuple) -> Array:
        return frechet(_exponential, inputs[0], tangents[0])


def _exponential(a: Array) -> Array:
    """Holds the matrix as `rest` plus a diagonal of `ones`.

    In a stiff matrix, scaling takes the slow rates far below the rounding of 1. So each 1 on the
    diagonal is kept apart until its entry has moved well away from it.
    """

    def absorb(rest: Array, ones: Array) -> tuple[Array, Array]:
        moved = ones & (size(diagonal(rest)) > 0.5)
        return where(on_diagonal(rest) & moved, rest + jnp.ones_like(rest), rest), ones & ~moved

    def square(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, ones, power = carry
        weights = ones.astype(power.dtype)
        rest = product(rest, rest) + scaled(rest, weights[:, None] + weights)
        return *absorb(rest, ones), power / 2

    power = power_of_two(jnp.maximum(1, 2 * _growth_rate(lax.stop_gradient(a))))
    start = *absorb(_taylor_less_one(scaled(a, 1 / power)), jnp.ones(len(a), bool)), power
    rest, ones, _ = while_loop(lambda carry: carry[2] > 1, square, start, a)
    return rest + cast(on_diagonal(rest) & ones, rest.dtype)


def _growth_rate(a: Array) -> Array:
    """A bound on ‖|a|ᵏ‖^(1/k) for k ≥ 12. For a badly scaled matrix it is far below the norm.

    With |a| in place of `a`, it bounds the rounding errors of the polynomial too.
    """
    a, unit = rescaled(a)
    magnitudes, v, roots = magnitude(a), jnp.ones(len(a), unit.dtype), jnp.ones(2, unit.dtype)
    for k in range(1, 6):
        v = jnp.maximum(product(magnitudes, v), tiny(a))
        growth = jnp.max(v, initial=0)
        v = v / growth
        roots *= jnp.stack(
            [jnp.sqrt(jnp.sqrt(growth)) if k < 5 else jnp.ones_like(growth), growth**0.2]
        )
    return jnp.max(roots) * unit


def _taylor_less_one(x: Array) -> Array:
    """exp(x) - I by Horner's rule in x⁴ (Paterson & Stockmeyer, 1973)."""
    square = product(x, x)
    powers = x, square, product(square, x), product(square, square)

    def terms(after: int) -> Array:
        first, *others = (scaled(p, 1 / math.factorial(after + k)) for k, p in enumerate(powers, 1))
        return sum(others, first)

    degree = _DOUBLE_DEGREE if is_double(x) else _SINGLE_DEGREE
    total = terms(degree - 4)
    for after in range(degree - 8, -1, -4):
        total = terms(after) + product(powers[-1], total)
    return total
