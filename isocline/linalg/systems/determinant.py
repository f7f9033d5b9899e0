"""`det` and `slogdet`."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import cond_any, implicit, reduce_last, repeat, row
from ..core import failures
from ..core.arguments import as_square
from ..core.matrices import (
    diagonal,
    identity,
    indices,
    inverse_order,
    is_finite,
    largest,
    permuted,
    product,
)
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import cast, magnitude, phase, scaled, where
from .elimination import LU, eliminate
from .general import Solve
from .substitution import substitute


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def det(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The determinant. A singular matrix is no failure, and has a first derivative."""
    return call("det", _Determinant(method), throw, a=as_square("a", a))


def slogdet(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> SlogdetResult:
    """The determinant's sign or phase, and the logarithm of its size: (0, -inf) if it is zero."""
    return call("slogdet", _LogDeterminant(method), throw, a=as_square("a", a))


def _signed_pivots(factors: LU) -> Array:
    pivots = factors.pivots
    return where(factors.swaps == indices(len(pivots)), pivots, -pivots)


def _logarithm(pivots: Array) -> SlogdetResult:
    sign = where(~reduce_last(lax.bitwise_and, pivots != 0), 0, reduce_last(lax.mul, phase(pivots)))
    return SlogdetResult(sign, reduce_last(lax.add, jnp.log(magnitude(pivots))))


def _determinant(factors: LU) -> Array:
    def by_logarithms() -> Array:
        sign, logarithm = _logarithm(pivots)
        return scaled(sign, jnp.exp(logarithm))

    # A partial product can leave the range of the dtype although the whole does not.
    pivots = _signed_pivots(factors)
    plain = reduce_last(lax.mul, pivots)
    return cond_any(~jnp.isfinite(plain) | (plain == 0), by_logarithms, plain, pivots)


def _inverse(method: Method, a: Array, factors: LU) -> Array:
    return Solve(method).solution(a, factors, identity(len(a), len(a), a))


def _overflow(factors: LU) -> Array:
    return failures.if_else(~is_finite(factors.pivots), failures.OVERFLOW)


class _LogDeterminant(Routine):
    iterates = False

    def bounded(self, outputs: SlogdetResult) -> Array:
        return outputs.sign

    def compute(self, *arrays: Array) -> Outcome:
        factors = eliminate(arrays[0], self.method)
        result = _logarithm(_signed_pivots(factors))
        return Outcome(result, factors, _overflow(factors), has_no_derivative=result.sign == 0)

    def tangent(self, inputs: tuple, outputs: SlogdetResult, frozen: LU, tangents: tuple) -> Any:
        change = jnp.sum(_inverse(self.method, inputs[0], frozen).T * tangents[0])
        turn = change - cast(change.real, change.dtype)
        return SlogdetResult(outputs.sign * turn, change.real)


class _Determinant(Routine):
    iterates = False

    def compute(self, *arrays: Array) -> Outcome:
        factors = eliminate(arrays[0], self.method)
        return Outcome(_determinant(factors), factors, _overflow(factors))

    def tangent(self, inputs: tuple, outputs: Array, frozen: LU, tangents: tuple) -> Array:
        # det(A) A⁻¹ is accurate at any condition number (Stewart, On the adjugate matrix, 1998).
        a, determinant = lax.stop_gradient((inputs[0], outputs))
        adjugate = determinant * _inverse(self.method, a, frozen)
        is_lost = (determinant == 0) | ~is_finite(adjugate)
        adjugate = cond_any(is_lost, lambda: _singular_adjugate(frozen, self.method), adjugate, a)
        rule = functools.partial(_adjugate_tangent, self.method)
        adjugate = implicit(rule, inputs, adjugate, frozen, [frozen.is_singular(largest(a))])
        return jnp.sum(adjugate.T * tangents[0])


def _singular_adjugate(factors: LU, method: Method) -> Array:
    """adj(U) L⁻¹ P, with adj(U) built up from its last row without a division."""
    triangles, swaps, order, _ = factors
    n, places = len(order), indices(len(order))

    def extend(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (adjugate, determinant), i = carry, n - 1 - count
        u = row(triangles, i)
        first = where(places == i, determinant, -product(u, adjugate))
        return where(places[:, None] == i, first, row(u, i) * adjugate), row(u, i) * determinant

    sign = jnp.prod(where(swaps == places, 1, -jnp.ones(n, triangles.dtype)))
    adjugate, _ = repeat(0, n, extend, (jnp.zeros_like(triangles), sign), triangles)
    transposed = substitute(triangles, adjugate.T, method, lower=True, unit=True, transposed=True)
    return permuted(transposed, inverse_order(order)).T


def _adjugate_tangent(method: Method, inputs: tuple, adjugate: Array, factors: LU, tangents: tuple):
    relative = Solve(method).solution(inputs[0], factors, tangents[0])
    return jnp.sum(diagonal(relative)) * adjugate - product(relative, adjugate)
