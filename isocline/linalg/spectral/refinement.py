"""Repairs the eigenvectors that balancing has spoiled.

Balancing makes the rounding errors small beside the balanced matrix. Scaled back, those of a vector
can be large beside the original one (Watkins, A case where balancing is harmful, 2006), although
the eigenvalue is good. Inverse iteration on the original then finds the vector of least residual.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import cond_any, row
from ..core.matrices import adjoint, column, indices, product, rescaled, unit_columns
from ..core.scalars import (
    as_complex,
    cast,
    epsilon,
    magnitude,
    over,
    power_of_two,
    scaled,
    size,
    where,
)
from .hessenberg import portable_hessenberg

# A residual above this multiple of n ε ‖A‖ is more than rounding explains.
_SUSPICIOUS = 8


def refined(a: Array, values: Array, vectors: Array) -> Array:
    """Unit eigenvectors with small residuals. Those that have them already are only scaled."""
    a, unit = rescaled(a)
    values, vectors = scaled(values, 1 / unit), unit_columns(vectors)

    rounding = len(a) * epsilon(a) * jnp.max(jnp.sum(size(a), axis=0), initial=0)

    def residual(v: Array) -> Array:
        return product(as_complex(a), v) - v * values

    def error(v: Array) -> Array:
        return jnp.sum(size(residual(v)), axis=0)

    def repair() -> Array:
        best = vectors
        for candidate in map(
            unit_columns, _candidates(a, values, vectors, residual(vectors), rounding)
        ):
            is_better = (error(best) > _SUSPICIOUS * rounding) & (error(candidate) < error(best))
            best = where(is_better & jnp.any(candidate != 0, axis=0), candidate, best)
        return best

    if len(a) < 2:
        return vectors
    return cond_any(jnp.any(error(vectors) > _SUSPICIOUS * rounding), repair, vectors, a)


def _candidates(
    a: Array, values: Array, vectors: Array, residual: Array, rounding: Array
) -> tuple[Array, Array]:
    """Two steps of inverse iteration, of which the first is to be preferred.

    It is a correction from the residual, and so keeps the accuracy that balancing gave to small
    eigenvalues. The second solves with the adjoint first, and works for ill-conditioned ones too.
    """
    h, q = map(as_complex, portable_hessenberg(a))
    residual, start = product(adjoint(q), residual), product(adjoint(q), vectors)

    def solve(carry: tuple[Array, Array, Array], turn: Array) -> tuple[tuple, tuple[Array, Array]]:
        h, shifts, right = carry
        x, shrunk = _solve_shifted(h, shifts - cast(rounding * (turn == 0), h.dtype), right)
        # With both axes reversed, the adjoint is a Hessenberg matrix too.
        following = where(turn == 0, start, unit_columns(x))[::-1]
        return (jnp.flip(adjoint(h)), shifts.conj(), following), (x, shrunk)

    _, (solved, shrunk) = lax.scan(solve, (h, values, residual), indices(3))
    return scaled(vectors, shrunk[0]) - product(q, solved[0]), product(q, solved[2])


def _solve_shifted(h: Array, shifts: Array, right: Array) -> tuple[Array, Array]:
    """(h - shifts[j])⁻¹ right[:, j] in each column j, shrunk so as not to overflow; and by what.

    Rotations of columns make h - shift triangular from the last one on, and each finished column is
    used at once (Henry, The shifted Hessenberg system solve computation, 1994).
    """
    n, rows = len(h), indices(len(h))[:, None]

    def shifted_column(k: Array) -> Array:
        return column(h, k)[:, None] - where(rows == k, shifts, 0)

    def step(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], tuple]:
        current, x = carry
        previous = where(k > 0, shifted_column(jnp.maximum(k - 1, 0)), 0)
        corner, below = row(current, k), row(previous, k)
        corner = where(size(corner) + size(below) < floor, cast(floor, h.dtype), corner)
        pivot = magnitude(lax.complex(magnitude(corner), magnitude(below)))
        cosine, sine = over(corner, pivot), over(below, pivot)
        shrink = power_of_two(jnp.minimum(1, pivot / size(row(x, k))))
        x = scaled(x, shrink)
        solved = over(row(x, k), pivot)
        finished = sine.conj() * previous + cosine.conj() * current
        x = where(rows < k, x - solved * finished, where(rows == k, solved, x))
        return (cosine * previous - sine * current, x), (cosine, sine, shrink)

    def rotate_back(upper: Array, of_row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        cosine, sine, lower = of_row
        return cosine.conj() * lower - sine * upper, cosine * upper + sine.conj() * lower

    floor = jnp.asarray(epsilon(h) ** 2)
    start = shifted_column(jnp.int32(n - 1)), right
    (_, x), (cosines, sines, shrinks) = lax.scan(step, start, indices(n), reverse=True)
    last, others = lax.scan(rotate_back, cosines[0].conj() * x[0], (cosines[1:], sines[1:], x[1:]))
    return jnp.vstack([others, last[None]]), jnp.prod(shrinks, axis=0)
