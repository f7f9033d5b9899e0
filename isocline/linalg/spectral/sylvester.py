"""Triangular Sylvester equations, column by column. Bartels & Stewart, 1972."""

import jax.numpy as jnp
from jax import Array

from ..._plumbing import linear_solve, repeat, row
from ..core.matrices import column, diagonal, indices, on_diagonal, product
from ..core.routes import Method
from ..core.scalars import where
from ..systems.substitution import substitute


def solve_shifted(t: Array, shift: Array, right: Array, free: Array, method: Method) -> Array:
    """Solves (t + shift) x = right in the `free` rows with a non-zero pivot; the rest of x is 0."""
    free &= diagonal(t) + shift != 0
    matrix = where(
        free[:, None],
        where(on_diagonal(t), t + shift, t),
        where(on_diagonal(t), 1, jnp.zeros_like(t)),
    )
    return substitute(matrix, where(free, right, 0), method, lower=False)


def solve_sylvester(a: Array, b: Array, right: Array, free: Array, method: Method) -> Array:
    """The X with a X + X b = right in its `free` entries, for upper triangular `a` and `b`.

    It is differentiable in `right` alone.
    """

    def by_columns(a: Array, b: Array, right: Array, free: Array) -> Array:
        def step(j: Array, x: Array) -> Array:
            weights = column(b, j)
            remainder = column(right, j) - product(x, weights)
            solved = solve_shifted(a, row(weights, j), remainder, column(free, j), method)
            return where(indices(len(b)) == j, solved[:, None], x)

        return repeat(0, len(b), step, jnp.zeros_like(right), (a, b, right))

    def transposed(right: Array) -> Array:
        # Reversing both axes makes the transposes upper triangular again.
        return jnp.flip(by_columns(*map(jnp.flip, (a.T, b.T, right, free))))

    def apply(x: Array) -> Array:
        return where(free, product(a, x) + product(x, b), 0)

    return linear_solve(apply, right, lambda right: by_columns(a, b, right, free), transposed)
