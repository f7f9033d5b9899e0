"""The recent past of a solution, as the polynomial through it in Newton's form.

With ψ_i the time since the i-th point before the last, the j-th *difference* is
ψ_1 ⋯ ψ_j y[t_n, …, t_{n−j}], which for equal steps is the backward difference ∇ʲy. Brenan, Campbell
& Petzold, Numerical Solution of Initial-Value Problems in Differential-Algebraic Equations, 5.2.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..stages import combined


class DividedDifferences(NamedTuple):
    differences: Array  # row j holds difference j + 1
    psi: Array  # ψ_1, ψ_2, …, signed like the steps

    @classmethod
    def along(cls, slope: Array, depth: int) -> "DividedDifferences":
        """A straight line, in steps of 1."""
        differences = jnp.pad(slope[None], ((0, depth - 1), (0, 0)))
        return cls(differences, jnp.arange(1, depth + 1, dtype=slope.dtype))

    def stretched(self, factor: Array) -> "DividedDifferences":
        """A straight line in longer steps."""
        return DividedDifferences(factor * self.differences, factor * self.psi)

    def psi_after(self, h: Array) -> Array:
        """Those of one more point, a step later."""
        return h + jnp.pad(self.psi, (1, 0))

    def terms_after(self, h: Array) -> Array:
        """What each difference adds to the polynomial's value a step later."""
        return running_product(self.psi_after(h)[:-1] / self.psi)[:, None] * self.differences

    def extended(self, h: Array, increment: Array) -> "DividedDifferences":
        """With one more point, and one more difference."""
        rows = itertools.accumulate(self.terms_after(h), jnp.subtract, initial=increment)
        return DividedDifferences(jnp.stack(list(rows)), self.psi_after(h))

    def shortened(self) -> "DividedDifferences":
        return DividedDifferences(self.differences[:-1], self.psi[:-1])

    def dense_coeffs(self, degree: Array) -> Array:
        """Those of an `Interpolant` of the last step, through `degree + 1` points."""
        h, count = self.psi[0], len(self.psi)
        dense_coeffs = jnp.zeros_like(self.differences[1:])
        is_first = (np.arange(count - 1) == 0)[:, None]
        # Horner's rule, on polynomials in 2θ − 1.
        for j in range(count - 1, 0, -1):
            if j < count - 1:
                raised = jnp.pad(dense_coeffs[:-1], ((1, 0), (0, 0)))
                dense_coeffs = (h / 2 * raised + (self.psi[j] - h / 2) * dense_coeffs) / self.psi[
                    j + 1
                ]
            dense_coeffs += jnp.where(is_first & (j < degree), self.differences[j][None], 0)
        return -h / self.psi[1] * dense_coeffs

    def at_psi(self, psi: Array) -> "DividedDifferences":
        """The same polynomial, through other points. Equal ψ change nothing."""
        old, new = (jnp.pad(lax.stop_gradient(x), (1, 0)) for x in (self.psi, psi))
        # Each of the old basis polynomials in turn, in the new basis.
        rows = [jnp.pad(jnp.ones_like(new[:1]), (0, len(psi)))]
        for m in range(len(psi)):
            raised = jnp.pad(rows[-1][:-1], (1, 0)) * new
            rows.append((raised + (old[m] - new) * rows[-1]) / old[m + 1])
        differences = combined(jnp.stack(rows[1:], axis=1)[1:], self.differences)
        return DividedDifferences(differences, new[1:] + (self.psi - old[1:]))


def running_product(factors: Array) -> Array:
    """Not `cumprod`, which on a CPU is a loop of its own."""
    return jnp.prod(jnp.where(np.tri(len(factors), dtype=bool), factors[None], 1), axis=1)
