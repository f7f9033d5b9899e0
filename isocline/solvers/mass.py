"""A constant mass matrix, in the form that says which equations are algebraic.

Row operations L turn M y' = f into P y' = L f, where row i of P is either zero or has its only
pivot, a 1, in column i. So the steppers meet exact zero rows whether or not M had any, and each
other row has the units of its own component.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import repeat, row
from ..linalg.systems.stepping import Divisor, exchange_rows, times

# An entry is zero if it is within this many roundings, for each row, of what cancelled to form it.
_CANCELLED_ULPS = 4
_NOISE_ULPS = 2


class Constraints(NamedTuple):
    """What rounding does to the algebraic equations in one step."""

    rows: Array
    steepness: Array  # |hγJ|, in those rows only
    noise: Array  # how far it can move each component


class Mass(NamedTuple):
    projector: Array  # P
    is_algebraic: Array

    def algebraic_part(self, change: Array) -> Array:
        """What of a change of state leaves P y as it is."""
        return change - times(self.projector, change)

    def constraints(self, step_jacobian: Array, divisor: Divisor, y: Array) -> Constraints:
        """`divisor` is P − `step_jacobian`."""
        steepness = jnp.where(self.is_algebraic[:, None], jnp.abs(step_jacobian), 0)
        rounding = _NOISE_ULPS * jnp.finfo(y.dtype).eps * times(steepness, jnp.abs(y))
        # With one choice of signs, the roundings of two equations could cancel.
        alternating = jnp.where(jnp.cumsum(self.is_algebraic) % 2 == 0, rounding, -rounding)
        noise = jnp.maximum(*(jnp.abs(divisor.divide(x)) for x in (rounding, alternating)))
        return lax.stop_gradient(Constraints(self.is_algebraic, steepness, noise))


def noise_of(constraints: Constraints | None) -> Array | None:
    return None if constraints is None else constraints.noise


def reduce_rows(matrix: Array) -> tuple[Array, Mass]:
    """L and P, by Gauss-Jordan elimination with complete pivoting. Derivatives keep the rank.

    The rank does not depend on units: a picofarad beside a henry is not taken for zero.
    """
    n = len(matrix)
    places = jnp.arange(n, dtype=jnp.int32)
    negligible = _CANCELLED_ULPS * n * jnp.finfo(matrix.dtype).eps

    def eliminate(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tableau, cancelled, is_free = carry
        sizes = jnp.where(is_free[:, None] & is_free[None], jnp.abs(tableau[:, :n]), 0)
        p, q = jnp.divmod(jnp.argmax(sizes).astype(jnp.int32), jnp.int32(n))
        found = jnp.max(sizes) > 0
        tableau, cancelled = exchange_rows(tableau, p, q), exchange_rows(cancelled, p, q)
        is_pivot, column = (places == q)[:, None], row(tableau.T, q)[:, None]
        pivot = jnp.where(found, row(column, q), 1)[None]
        unit_row = row(tableau, q)[None] / pivot
        tableau = jnp.where(is_pivot, unit_row, tableau - column * unit_row)

        inherited = jnp.maximum(
            jnp.abs(column / pivot) * row(cancelled, q)[None],
            row(cancelled.T, q)[:, None] * jnp.abs(unit_row[:, :n]),
        )
        cancelled = lax.stop_gradient(jnp.maximum(cancelled, inherited))
        is_rounding = ~is_pivot & (jnp.abs(tableau[:, :n]) <= negligible * cancelled)
        tableau -= lax.stop_gradient(jnp.where(jnp.pad(is_rounding, ((0, 0), (0, n))), tableau, 0))
        after = tableau, cancelled, is_free & (places != q)
        return tuple(jnp.where(found, new, old) for new, old in zip(after, carry))  # type: ignore

    largest = lax.stop_gradient(jnp.max(jnp.abs(matrix), axis=1, keepdims=True))
    tableau = jnp.hstack([matrix, jnp.eye(n, dtype=matrix.dtype)])
    tableau /= jnp.where(largest > 0, largest, 1)
    start = tableau, lax.stop_gradient(jnp.abs(tableau[:, :n])), jnp.ones(n, bool)
    tableau, _, is_algebraic = repeat(0, n, eliminate, start, matrix)
    # A matrix that is not finite must stay so, to be reported.
    projector = jnp.where(is_algebraic[:, None], 0, tableau[:, :n]) + 0 * matrix
    return tableau[:, n:], Mass(projector, is_algebraic)
