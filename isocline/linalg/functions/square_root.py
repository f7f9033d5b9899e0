"""`sqrtm`. Björck & Hammarling, A Schur method for the square root of a matrix, 1983."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import cond_any, implicit, linear_solve, repeat, row, select
from ..core import failures
from ..core.arguments import as_square
from ..core.matrices import (
    adjoint,
    column,
    diagonal,
    indices,
    largest,
    on_diagonal,
    product,
    rescaled,
)
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import as_complex, cast, epsilon, scaled, size, square_root, where
from ..spectral.reduction import Reduction, reduce_to_triangle
from ..spectral.sylvester import solve_shifted, solve_sylvester

# Near zero, a root moves by the root of a rounding. Two that are this many of those apart differ.
_AGREEMENT = 4


def sqrtm(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The principal square root, in which a negative eigenvalue has the root with +i.

    It is always complex, since a dtype cannot depend on values. For a real matrix with no negative
    eigenvalue the imaginary part is exactly zero, unless rounding makes a zero one negative.
    """
    return call("sqrtm", _SquareRoot(method), throw, a=as_square("a", a))


class _SquareRoot(Routine):
    def compute(self, *arrays: Array) -> Outcome:
        (a,) = arrays
        reduction, cause = reduce_to_triangle(a, self.method)
        t = reduction.t
        noise = len(a) * epsilon(a) * largest(t)
        u, is_principal = _root(t, noise, self.method)
        is_zero = size(diagonal(t)) <= noise

        def regularised() -> tuple[Array, Array]:
            # The entries that couple two zero eigenvalues may be rounding error over a far smaller
            # number. Then the root of a matrix whose zeros are a rounding larger is the better one.
            raised = where(on_diagonal(t) & is_zero, cast(noise, t.dtype), t)
            other = _root(raised, noise, self.method)
            is_tame = largest(other[0]) ** 2 * jnp.sqrt(epsilon(a)) < largest(t)
            agrees = largest(other[0] - u) <= _AGREEMENT * jnp.sqrt(noise)
            return select(is_tame & ~agrees, other, (u, is_principal))

        u, is_principal = cond_any(jnp.sum(is_zero) > 1, regularised, (u, is_principal), t)
        is_real = is_principal & (not jnp.iscomplexobj(a))
        root = _restored(reduction, u, is_real)
        is_lost = (cause == failures.NONE) & ~_squares_to(root, a)
        cause = failures.if_else(is_lost, failures.NO_SQUARE_ROOT, cause)
        return Outcome(root, (reduction, u, is_real), cause)

    def tangent(self, inputs: tuple, outputs: Array, frozen: Any, tangents: tuple) -> Array:
        reduction, u, is_real = frozen
        rule = functools.partial(_triangular_tangent, self.method)

        def nearby(a: Array) -> Array:
            return _restored(reduction, implicit(rule, (reduction.reduced(a),), u), is_real)

        return jax.jvp(nearby, inputs, tangents)[1]


def _root(t: Array, noise: Array, method: Method) -> tuple[Array, Array]:
    """The root of a triangular matrix, and whether no eigenvalue was negative."""
    values, places = diagonal(t), indices(len(t))
    # Rounding must not put a negative eigenvalue below the branch cut.
    is_negative = jnp.abs(values.imag) < jnp.minimum(noise, -jnp.sqrt(epsilon(t)) * values.real)
    roots = square_root(values)
    roots = where(is_negative & (roots.imag < 0), -roots, roots)

    def step(j: Array, u: Array) -> Array:
        above = solve_shifted(u, row(roots, j), column(t, j), places < j, method)
        return where((places[:, None] < j) & (places == j), above[:, None], u)

    return repeat(1, len(t), step, where(on_diagonal(t), roots, 0), t), ~jnp.any(is_negative)


def _squares_to(root: Array, a: Array) -> Array:
    a, unit = rescaled(a)
    root = scaled(root, lax.rsqrt(unit))
    return largest(product(root, root) - as_complex(a)) <= jnp.sqrt(epsilon(a)) * largest(a)


def _restored(reduction: Reduction, u: Array, is_real: Array) -> Array:
    root = reduction.right(adjoint(reduction.left(adjoint(u))))
    root = scaled(root, jnp.sqrt(reduction.unit))
    return where(is_real, as_complex(root.real), root)


def _triangular_tangent(method: Method, inputs: tuple, u: Array, frozen: None, tangents: tuple):
    """U dU + dU U = dT, which needs no gap between eigenvalues."""
    fixed = lax.stop_gradient(u)

    def solve(right: Array) -> Array:
        return solve_sylvester(fixed, fixed, right, jnp.ones(u.shape, bool), method)

    return linear_solve(lambda x: product(u, x) + product(x, u), tangents[0], solve)
