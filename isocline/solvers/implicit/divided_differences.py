"""The recent past of a solution, as the polynomial through it in Newton's form.

With ψ_i the time since the i-th point before the last, the j-th *difference* is
ψ_1 ⋯ ψ_j y[t_n, …, t_{n−j}], which for equal steps is the backward difference ∇ʲy. Brenan, Campbell
& Petzold, Numerical Solution of Initial-Value Problems in Differential-Algebraic Equations, 5.2.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..stages import combined


class Past(NamedTuple):
    differences: Array  # row j holds difference j + 1
    ages: Array  # ψ_1, ψ_2, …, signed like the steps

    @classmethod
    def along(cls, slope: Array, depth: int) -> "Past":
        """A straight line, in steps of 1."""
        differences = jnp.pad(slope[None], ((0, depth - 1), (0, 0)))
        return cls(differences, jnp.arange(1, depth + 1, dtype=slope.dtype))

    def stretched(self, factor: Array) -> "Past":
        """A straight line in longer steps."""
        return Past(factor * self.differences, factor * self.ages)

    def ages_after(self, h: Array) -> Array:
        """Those of one more point, a step later."""
        return h + jnp.pad(self.ages, (1, 0))

    def terms_after(self, h: Array) -> Array:
        """What each difference adds to the polynomial's value a step later."""
        return running_product(self.ages_after(h)[:-1] / self.ages)[:, None] * self.differences

    def extended(self, h: Array, increment: Array) -> "Past":
        """With one more point, and one more difference."""
        count = len(self.ages)
        earlier = combined(np.tri(count + 1, count, -1), self.terms_after(h))
        return Past(increment[None] - earlier, self.ages_after(h))

    def shortened(self) -> "Past":
        return Past(self.differences[:-1], self.ages[:-1])

    def bends(self, degree: Array) -> Array:
        """Those of an `Interpolant` of the last step, through `degree + 1` points."""
        h, count = self.ages[0], len(self.ages)
        bends = jnp.zeros_like(self.differences[1:])
        is_first = (np.arange(count - 1) == 0)[:, None]
        # Horner's rule, on polynomials in 2θ − 1.
        for j in range(count - 1, 0, -1):
            if j < count - 1:
                raised = jnp.pad(bends[:-1], ((1, 0), (0, 0)))
                bends = (h / 2 * raised + (self.ages[j] - h / 2) * bends) / self.ages[j + 1]
            bends += jnp.where(is_first & (j < degree), self.differences[j][None], 0)
        return -h / self.ages[1] * bends

    def at_ages(self, ages: Array) -> "Past":
        """The same polynomial, through other points. Equal ages change nothing."""
        old, new = (jnp.pad(lax.stop_gradient(x), (1, 0)) for x in (self.ages, ages))
        # Each of the old basis polynomials in turn, in the new basis.
        rows = [jnp.pad(jnp.ones_like(new[:1]), (0, len(ages)))]
        for m in range(len(ages)):
            raised = jnp.pad(rows[-1][:-1], (1, 0)) * new
            rows.append((raised + (old[m] - new) * rows[-1]) / old[m + 1])
        differences = combined(jnp.stack(rows[1:], axis=1)[1:], self.differences)
        return Past(differences, new[1:] + (self.ages - old[1:]))


def running_product(factors: Array) -> Array:
    """Not `cumprod`, which on a CPU is a loop of its own."""
    return jnp.prod(jnp.where(np.tri(len(factors), dtype=bool), factors[None], 1), axis=1)
