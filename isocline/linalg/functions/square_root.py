"""`sqrtm`. Björck & Hammarling, A Schur method for the square root of a matrix, 1983."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import implicit, linear_solve, repeat, row
from ..core import failures
from ..core.arguments import as_square
from ..core.matrices import adjoint, column, diagonal, indices, largest, on_diagonal, product
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import as_complex, epsilon, scaled, square_root, where
from ..spectral.reduction import Reduction, reduce_to_triangle
from ..spectral.sylvester import solve_shifted, solve_sylvester


def sqrtm(a: ArrayLike, *, method: Method = "auto", throw: bool = True) -> Array:
    """The principal square root, in which a negative eigenvalue has the root with +i.

    It is always complex, since a dtype cannot depend on values. For a real matrix with no negative
    eigenvalue the imaginary part is exactly zero: take `.real`.
    """
    return call("sqrtm", _SquareRoot(method), throw, a=as_square("a", a))


class _SquareRoot(Routine):
    def compute(self, *arrays: Array) -> Outcome:
        (a,) = arrays
        reduction, cause = reduce_to_triangle(a, self.method)
        t, values = reduction.t, diagonal(reduction.t)
        # Rounding must not put the copies of one negative eigenvalue on both sides of the cut.
        is_negative = jnp.abs(values.imag) < -len(a) * epsilon(a) * values.real
        roots = square_root(where(is_negative, as_complex(values.real), values))
        u = _triangular_root(t, roots, self.method)
        is_accurate = largest(product(u, u) - t) <= jnp.sqrt(epsilon(a)) * largest(t)
        cause = failures.if_else((cause == 0) & ~is_accurate, failures.NO_SQUARE_ROOT, cause)
        is_real = ~jnp.any(is_negative) & (not jnp.iscomplexobj(a))
        return Outcome(_restored(reduction, u, is_real), (reduction, u, is_real), cause)

    def tangent(self, inputs: tuple, outputs: Array, frozen: Any, tangents: tuple) -> Array:
        reduction, u, is_real = frozen
        rule = functools.partial(_triangular_tangent, self.method)

        def nearby(a: Array) -> Array:
            return _restored(reduction, implicit(rule, (reduction.reduced(a),), u), is_real)

        return jax.jvp(nearby, inputs, tangents)[1]


def _triangular_root(t: Array, roots: Array, method: Method) -> Array:
    places = indices(len(t))

    def step(j: Array, u: Array) -> Array:
        above = solve_shifted(u, row(roots, j), column(t, j), places < j, method)
        return where((places[:, None] < j) & (places == j), above[:, None], u)

    return repeat(1, len(t), step, where(on_diagonal(t), roots, 0), t)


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
