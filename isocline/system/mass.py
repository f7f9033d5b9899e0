"""A constant mass matrix, in the form that says which equations are algebraic.

Row operations L turn M y' = f into P y' = L f, where row i of P is either zero or has its only
pivot, a 1, in column i. So the steppers meet exact zero rows whether or not M had any, and each
other row has the units of its own component.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._plumbing import repeat, row
from ..linalg.core.matrices import product
from ..linalg.systems.inversion import exchange_rows
from ..linalg.systems.stepping import LinearSolver, Matrix, abs_matvec, matvec

# An entry is zero if it is within this many roundings, for each row, of what cancelled to form it.
CANCELLED_ULPS = 4
_ROUNDOFF_ULPS = 2
_RATE_RANGE = 1e-18


class ConstraintRoundoff(NamedTuple):
    """What rounding does to the algebraic equations in one step."""

    mass: "Mass"
    h_gamma: Array
    jacobian: Matrix
    roundoff: Array  # how far it can move each component
    differential_roundoff: Array  # and P y

    def response(self, sizes: Array) -> Array:
        """How much changes of these sizes can move them, times hγ."""
        moved, mixing = abs_matvec(self.jacobian, sizes), self.mass.mixing
        moved = moved if mixing is None else moved + matvec(mixing, moved)
        return jnp.where(self.mass.is_algebraic, jnp.abs(self.h_gamma) * moved, 0)


class Mass(NamedTuple):
    reduced_mass: Matrix  # P
    is_algebraic: Array  # by row
    is_algebraic_variable: Array  # the components that can change while P y does not
    mixing: Array | None = None  # how much of each differential row cancelled in each row

    def constraints(
        self, h_gamma: Array, jacobian: Matrix, linear_solver: LinearSolver, y: Array
    ) -> ConstraintRoundoff:
        """`linear_solver` is P − hγJ."""
        own, y, linear_solver = lax.stop_gradient(
            (ConstraintRoundoff(self, h_gamma, jacobian, y, y), y, linear_solver)
        )
        reduced_mass = own.mass.reduced_mass
        rounding = _ROUNDOFF_ULPS * jnp.finfo(y.dtype).eps * own.response(jnp.abs(y))
        # With one choice of signs, the roundings of two equations could cancel.
        alternating = jnp.where(jnp.cumsum(self.is_algebraic) % 2 == 0, rounding, -rounding)
        moves = [linear_solver.solve_inexact(x)[0] for x in (rounding, alternating)]
        differential_roundoff = jnp.maximum(
            *(jnp.abs(matvec(reduced_mass, move)) for move in moves)
        )
        return own._replace(
            roundoff=jnp.maximum(*map(jnp.abs, moves)), differential_roundoff=differential_roundoff
        )


class RoundoffFloor(NamedTuple):
    """The errors of a DAE that rounding causes, and no shorter step removes."""

    size: Array
    differential_roundoff: Array  # the part of it in P y
    reduced_mass: Matrix
    of_time: ArrayLike = 0

    def added_to(self, scale: Array) -> Array:
        """A shorter step does remove the leak, so that is excused only up to the tolerance."""
        excess = jnp.where(
            self.differential_roundoff > 0,
            self.differential_roundoff / abs_matvec(self.reduced_mass, scale),
            0,
        )
        return scale + self.size / jnp.maximum(jnp.max(excess), 1) + self.of_time


def floor_of(constraints: ConstraintRoundoff | None) -> RoundoffFloor | None:
    return constraints and RoundoffFloor(
        constraints.roundoff, constraints.differential_roundoff, constraints.mass.reduced_mass
    )


def reduce_rows(
    matrix: Array, stiffness: Array | None = None, eps: float = 0
) -> tuple[Array, Mass]:
    """L and P, by Gauss-Jordan elimination with complete pivoting. Derivatives keep the rank.

    The rank does not depend on units: a picofarad beside a henry is not taken for zero. Of
    equivalent rows the one whose field has the least `stiffness` stays differential, since adding
    P to a stiff row would round it away. `eps` is that of the matrix, if it was given coarser.
    """
    n = len(matrix)
    places = jnp.arange(n, dtype=jnp.int32)
    negligible = CANCELLED_ULPS * n * max(eps, float(jnp.finfo(matrix.dtype).eps))

    def eliminate(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tableau, cancelled, is_free = carry
        is_rounding = is_free[:, None] & (jnp.abs(tableau[:, :n]) <= negligible * cancelled)
        tableau -= lax.stop_gradient(jnp.where(jnp.pad(is_rounding, ((0, 0), (0, n))), tableau, 0))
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
        after = tableau, cancelled, is_free & (places != q)
        return tuple(jnp.where(found, new, old) for new, old in zip(after, carry))  # type: ignore

    largest = lax.stop_gradient(jnp.max(jnp.abs(matrix), axis=1, keepdims=True))
    if stiffness is not None:
        # As rates, within a range that leaves room for the entries.
        rates = jnp.nan_to_num(lax.stop_gradient(stiffness)[:, None] / largest, nan=0, posinf=0)
        largest *= jnp.nan_to_num(jnp.maximum(rates / jnp.max(rates), _RATE_RANGE), nan=1)
    tableau = jnp.hstack([matrix, jnp.eye(n, dtype=matrix.dtype)])
    tableau /= jnp.where(largest > 0, largest, 1)
    start = tableau, lax.stop_gradient(jnp.abs(tableau[:, :n])), jnp.ones(n, bool)
    tableau, _, is_algebraic = repeat(0, n, eliminate, start, matrix)
    # A matrix that is not finite must stay so, to be reported.
    reduced_mass = jnp.where(is_algebraic[:, None], 0, tableau[:, :n]) + 0 * matrix
    is_algebraic_variable = jnp.any(is_algebraic[None] & (reduced_mass != 0), axis=1) | is_algebraic
    # An algebraic row keeps the scale of its own equation, whatever its rate was.
    rows = tableau[:, n:]
    peaks = lax.stop_gradient(jnp.max(jnp.abs(rows), axis=1, keepdims=True))
    rows /= jnp.where(is_algebraic[:, None], peaks, 1)
    mixing = lax.stop_gradient(product(jnp.abs(rows), jnp.abs(matrix)))
    return rows, Mass(
        reduced_mass, is_algebraic, is_algebraic_variable, jnp.where(is_algebraic[None], 0, mixing)
    )
