"""Derivatives of the solution on a fixed mesh, by the implicit function theorem.

At a solution, a Newton step with frozen factors changes no value, but its derivative is the
theorem's. Each further step makes one more order exact, and one to spare takes out the rounding of
the factors. So no order needs a derivative of the elimination.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._plumbing import repeat, row, set_row
from .._plumbing.derivatives import Leaves
from .collocation import Collocation
from .elimination import Factors
from .newton import minus
from .nodes import blank, sweep
from .piecewise import as_node, piece_of


def attached(system: Collocation, factors: Factors, values: Array, order: int) -> Array:
    """The converged `values`, with forward derivatives in the `system` up to an `order`."""
    count = system.mesh.intervals

    def step(_, own):
        return minus(own, factors.solve(system.residuals(own)), count)

    return repeat(0, order + 1, step, values, count) if order else values


def pulled_back(
    system_of: Callable[[Leaves], Collocation],
    x: Leaves,
    factors: Factors,
    values: Array,
    cotangent: Array,
    order: int,
) -> Leaves:
    """The cotangents of `x`, for that of the `values`. They have `order - 1` more derivatives."""
    system = system_of(x)
    count = system.mesh.intervals

    def add(*trees):
        return jax.tree.map(jnp.add, *trees)

    def transposed(multipliers: Array) -> tuple[Leaves, Array]:
        """The residuals' pullback to `x`, and that to the values plus the `cotangent`."""

        def conditions(x, *ends):
            return system_of(x).conditions(*ends)

        of_x, of_start, of_end = jax.vjp(conditions, x, *system.ends(values))[1](multipliers[0])

        def interval(i: Array, carry: tuple[Leaves, Array], _: Array) -> tuple[tuple, Array]:
            def equations(x, piece):
                return system_of(x).residual(i, piece)

            own, piece = jax.vjp(equations, x, piece_of(values, i))[1](row(multipliers, i))
            whole = row(cotangent, i) + piece.own + as_node(carry[1])
            return (add(carry[0], own), piece.left), whole

        room = blank(values, values.shape[1:], count)
        (of_x, of_left), rest = sweep(count, interval, (of_x, of_end), room, reverse=True)
        return of_x, set_row(rest, 0, cotangent[0] + as_node(of_start + of_left))

    def improve(_: Array, state: tuple[Array, Array, Leaves]) -> tuple[Array, Array, Leaves]:
        multipliers = minus(state[0], factors.solve_transposed(state[1]), count)
        of_x, rest = transposed(multipliers)
        return multipliers, rest, of_x

    start = jnp.zeros_like(cotangent), cotangent, list(map(jnp.zeros_like, x))
    return repeat(0, order + 1, improve, start, count)[2]
