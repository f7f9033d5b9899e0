"""Householder reflections I - tau v vᴴ, in LAPACK's conventions.

Golub & Van Loan, Matrix Computations, section 5.1; Lehoucq, The computation of elementary unitary
matrices, 1996.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._plumbing import repeat, row
from ..core.matrices import column, grid, identity, indices, largest, product
from ..core.scalars import cast, divide, larger_part, over, power_of_two, scaled, squared, where


class Reflection(NamedTuple):
    vector: Array
    tau: Array
    image: Array  # the real number that its adjoint leaves of the reflected vector

    def before(self, a: Array) -> Array:
        """Its adjoint times `a`."""
        return a - self.vector[:, None] * product((self.tau * self.vector).conj(), a)

    def after(self, a: Array) -> Array:
        """`a` times it."""
        return a - product(a, self.tau * self.vector)[:, None] * self.vector.conj()


def coefficients(head: Array, tail_squared: Array, is_reduced: Array) -> tuple[Array, Array, Array]:
    """For a scaled vector: what multiplies its tail to give that of v, then tau and the image."""
    length = jnp.sqrt(squared(head) + tail_squared)
    is_identity = is_reduced & (head.imag == 0)
    image = jnp.where(head.real < 0, length, -length)
    difference = where(is_identity, 1, head - cast(image, head.dtype))
    tau = where(is_identity, 0, over(-difference, image))
    return divide(jnp.ones_like(head), difference), tau, jnp.where(is_identity, head.real, image)


def reflection(x: Array, k: Array) -> Reflection:
    """The reflection that leaves the entries of `x` before `k`, and removes those after it."""
    rows = indices(len(x))
    head, tail = row(x, k), where(rows > k, x, 0)
    peak = largest(tail)
    unit = power_of_two(jnp.maximum(larger_part(head), peak))
    head, tail = scaled(head, 1 / unit), scaled(tail, 1 / unit)
    factor, tau, image = coefficients(head, jnp.sum(squared(tail)), peak == 0)
    return Reflection(where(rows == k, 1, tail * factor), tau, cast(image * unit, x.dtype))


def reduce(a: Array, similarity: bool = False) -> tuple[Array, Array]:
    """Reduces `a` to triangular form, or by a `similarity` to Hessenberg form.

    Returns that form with the vectors v below it, and the taus.
    """
    offset = int(similarity)
    count = max(min(a.shape) - offset, 0)
    rows, columns = grid(a)

    def step(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        packed, taus = carry
        h = reflection(column(packed, k), k + offset)
        reflected = h.before(h.after(packed) if similarity else packed)
        stored = where(rows == k + offset, h.image, h.vector[:, None])
        packed = where(columns > k, reflected, packed)
        packed = where((columns == k) & (rows >= k + offset), stored, packed)
        return packed, where(indices(count) == k, h.tau, taus)

    return repeat(0, count, step, (a, jnp.zeros(count, a.dtype)), a)


def accumulate(packed: Array, taus: Array, width: int, similarity: bool = False) -> Array:
    """The first `width` columns of the product of the reflections that `reduce` stored."""
    rows = indices(len(packed))

    def step(count: Array, q: Array) -> Array:
        k = len(taus) - 1 - count
        head = k + int(similarity)
        vector = where(rows == head, 1, where(rows > head, column(packed, k), 0))
        return q - vector[:, None] * product(row(taus, k) * vector.conj(), q)

    return repeat(0, len(taus), step, identity(len(packed), width, packed), packed)


def orthogonalise(a: Array, width: int) -> tuple[Array, Array]:
    """Q with `width` columns, and R."""
    packed, taus = reduce(a)
    return accumulate(packed, taus, width), jnp.triu(packed[:width])
