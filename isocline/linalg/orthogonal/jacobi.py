"""The singular value decomposition by one-sided Jacobi rotations, half of all pairs at once.

Brent & Luk, The solution of singular-value and symmetric eigenvalue problems on multiprocessor
arrays, 1985; for the QR step before it, Drmač & Veselić, New fast and accurate Jacobi SVD
algorithm I, 2008.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import repeat, while_loop
from ..core.matrices import adjoint, column_norms, diagonal, identity, permuted, product
from ..core.scalars import epsilon, magnitude, phase, scaled, squared, tiny, where
from .householder import orthogonalise

MOST_SWEEPS = 60


def decompose(a: Array, full: bool) -> tuple[Array, Array, Array]:
    """U, the singular values and Vᴴ of a scaled matrix. Without convergence the values are NaN."""
    m, n = a.shape
    if m < n:
        v, values, uh = decompose(adjoint(a), full)
        return adjoint(uh), values, adjoint(v)
    q, r = orthogonalise(a, m if full else n)
    rows, rotation, converged = _orthogonal_rows(r[:n])
    values = column_norms(rows.T)
    order = jnp.argsort(-values)
    # QR normalises the rows, and finds directions for those that vanished.
    v, lengths = orthogonalise(adjoint(permuted(rows, order)), n)
    u = jnp.hstack([product(q[:, :n], adjoint(permuted(rotation, order))), q[:, n:]])
    return u, where(converged, values[order], np.nan), adjoint(v * phase(diagonal(lengths)))


def _orthogonal_rows(r: Array) -> tuple[Array, Array, Array]:
    """J r with orthogonal rows, the unitary J, and whether the iteration converged."""
    n = len(r)
    if n < 2:
        return r, identity(n, n, r), jnp.array(True)
    tolerance, negligible = math.sqrt(n) * epsilon(r), tiny(r) / epsilon(r)

    def rotate_pairs(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, bottom, rotated = carry
        x, y = top[:, :n], bottom[:, :n]
        xx, yy, xy = jnp.sum(squared(x), 1), jnp.sum(squared(y), 1), jnp.sum(x * y.conj(), 1)
        overlap = magnitude(xy)
        needed = overlap > tolerance * jnp.sqrt(xx) * jnp.sqrt(yy)
        needed &= jnp.minimum(xx, yy) > negligible
        gap = (yy - xx) / 2
        tangent = overlap / (gap + phase(gap) * magnitude(lax.complex(gap, overlap)))
        tangent = jnp.where(needed, tangent, 0)[:, None]
        secant = jnp.sqrt(1 + tangent**2)
        sine = scaled(phase(xy)[:, None], tangent / secant)
        # 1 - cos, whose small values a rounded cosine would lose, always to one side.
        versine = tangent**2 / (secant * (1 + secant))
        top, bottom = (
            top - (sine * bottom + scaled(top, versine)),
            bottom + (sine.conj() * top - scaled(bottom, versine)),
        )
        return *_next_round(top, bottom), rotated | jnp.any(needed)

    def sweep(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        top, bottom, _, sweeps = carry
        start = (top, bottom, jnp.array(False))
        top, bottom, rotated = repeat(0, 2 * len(top) - 1, rotate_pairs, start, r)
        return top, bottom, rotated, sweeps + 1

    rows = jnp.hstack([r, identity(n, n, r)])
    top, bottom = jnp.split(jnp.vstack([rows, jnp.zeros_like(rows[: n % 2])]), 2)
    start = top, bottom, jnp.array(True), jnp.int32(0)
    top, bottom, rotated, _ = while_loop(lambda c: c[2] & (c[3] < MOST_SWEEPS), sweep, start, r)
    rows = jnp.vstack([top, bottom])[:n]
    return rows[:, :n], rows[:, n:], ~rotated


def _next_round(top: Array, bottom: Array) -> tuple[Array, Array]:
    """The pairing of a round-robin tournament. After a whole sweep each row is back in place."""
    if len(top) == 1:
        return top, bottom
    return jnp.vstack([top[:1], bottom[:1], top[1:-1]]), jnp.vstack([bottom[1:], top[-1:]])
