"""The linear solve of Newton's method, in time and memory linear in the mesh.

Each interval's own coefficients are condensed out, which leaves y[i] = Γ[i] y[i-1] + r[i]. Products
of the Γ overflow where modes grow, and row pivoting can too if the conditions join the two ends. So
the nodes are eliminated by reflections, which leaves one small system for the ends.

Wright (1992), Stable parallel algorithms for two-point boundary value problems, SIAM J. Sci. Stat.
Comput. 13, 742-764.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._plumbing import repeat, row, set_row
from ..linalg.core.matrices import column
from ..linalg.orthogonal.householder import reflection
from ..linalg.systems.elimination import LU, eliminate
from ..linalg.systems.substitution import substitute
from .collocation import Collocation
from .nodes import blank, peaks, rows_at, sweep
from .piecewise import DEGREE, as_node, piece_of
from .scales import Scales, scales_of


class _Condensed(NamedTuple):
    triangles: Array  # with `order`, the LU of the block of an interval's own coefficients
    order: Array
    response: Array  # of those to the value at its left end. The last is Γ
    coupling: Array

    def solve(self, right: Array, transposed: bool = False) -> Array:
        factors = LU(self.triangles, self.order, self.order, self.triangles[0])
        return factors.solve(right.reshape(len(self.order), -1), transposed, "auto").reshape(
            right.shape
        )


class _Reflected(NamedTuple):
    """The elimination of an interval's left node, in units of the natural sizes."""

    forward: Array  # from the right sides so far and of this interval, to the node's and the next
    backward: Array  # the node's dependence on the first node and on the next


class Factors(NamedTuple):
    intervals: Array
    condensed: _Condensed
    reflected: _Reflected
    for_ends: Array  # the inverse of the system that is left
    scales: Scales
    condition: Array  # of that system: infinite if it is singular
    is_finite: Array  # whether the derivatives were

    def solve(self, right: Array) -> Array:
        """The values whose linearised residuals are `right`."""
        unit, n = self.scales.natural, right.shape[-1]

        def forward(i: Array, side: Array, x: Array) -> tuple[Array, Array]:
            own = rows_at(self.condensed, i).solve(row(x, i))
            both = row(self.reflected.forward, i) @ jnp.concatenate([side, own[-1] / unit])
            return both[n:], own.at[-1].set(both[:n])

        side, x = sweep(self.intervals, forward, jnp.zeros_like(unit), right)
        ends = self.for_ends @ jnp.concatenate([side, x[0, -1]])

        def backward(i: Array, node: Array, x: Array) -> tuple[Array, Array]:
            own = row(x, i)
            left = own[-1] - row(self.reflected.backward, i) @ jnp.concatenate([ends[:n], node])
            own += row(self.condensed.response, i) @ (unit * left)
            return left, own.at[-1].set(unit * node)

        x = sweep(self.intervals, backward, ends[n:], x, reverse=True)[1]
        return set_row(x, 0, as_node(unit * ends[:n]))

    def solve_transposed(self, right: Array) -> Array:
        """Each step of `solve`, transposed and in the opposite order."""
        unit, n = self.scales.natural, right.shape[-1]

        def backward(i: Array, ends: Array, x: Array) -> tuple[Array, Array]:
            own = row(x, i)
            response = row(self.condensed.response, i)[:-1].reshape(-1, n)
            left = ends[n:] + unit * (own[:-1].ravel() @ response)
            ends = jnp.concatenate([ends[:n], unit * own[-1]])
            return ends - left @ row(self.reflected.backward, i), own.at[-1].set(left)

        ends, x = sweep(self.intervals, backward, jnp.pad(unit * right[0, -1], (0, n)), right)
        sides = ends @ self.for_ends

        def forward(i: Array, side: Array, x: Array) -> tuple[Array, Array]:
            own = row(x, i)
            both = jnp.concatenate([own[-1], side]) @ row(self.reflected.forward, i)
            own = own.at[-1].set(both[n:] / unit)
            return both[:n], rows_at(self.condensed, i).solve(own, transposed=True)

        x = sweep(self.intervals, forward, sides[:n], x, reverse=True)[1]
        return set_row(x, 0, as_node(sides[n:]))


def factorise(system: Collocation, values: Array) -> Factors:
    """Of the derivative of the residuals at these `values`."""
    count = system.mesh.intervals
    (coupling, drive), condensed = _condense(system, values)
    conditions = system.boundary_block(values)
    scales = scales_of(system.problem, peaks(values, count), coupling, drive, conditions)
    relation, reflected = _reflect(condensed.response, scales.natural, count)

    matrix = jnp.concatenate([relation, conditions * jnp.tile(scales.natural, 2)])
    sizes = jnp.max(abs(matrix), axis=1)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = eliminate(matrix / sizes[:, None], "auto").solve(identity, False, "auto")
    condition = jnp.where(jnp.all(jnp.isfinite(inverse)), jnp.max(abs(inverse)), jnp.inf)
    is_finite = jnp.all(jnp.isfinite(coupling)) & jnp.all(jnp.isfinite(conditions))
    return Factors(count, condensed, reflected, inverse / sizes, scales, condition, is_finite)


def _condense(system: Collocation, values: Array) -> tuple[Array, _Condensed]:
    """Also the sum of the couplings, and the same weighted by the size of each component."""
    count, n = system.mesh.intervals, values.shape[-1]

    def condense(i: Array, total: Array, _: _Condensed) -> tuple[Array, _Condensed]:
        piece = piece_of(values, i)
        blocks = system.blocks(i, piece)
        total += jnp.stack([blocks.coupling, blocks.coupling * piece.size])
        own = eliminate(blocks.in_own, "auto")
        response = -own.solve(blocks.in_left, False, "auto").reshape(DEGREE, n, n)
        return total, _Condensed(own.triangles, own.order, response, blocks.coupling)

    room = _Condensed(
        blank(values, (DEGREE * n, DEGREE * n), count),
        blank(values, (DEGREE * n,), count, jnp.int32),
        blank(values, (DEGREE, n, n), count),
        blank(values, (n, n), count),
    )
    return sweep(count, condense, jnp.zeros((2, n, n), values.dtype), room)


def _reflect(responses: Array, unit: Array, count: Array) -> tuple[Array, _Reflected]:
    """Also the relation that is left between the first node and the last."""
    n = len(unit)
    one, zero = jnp.eye(n, dtype=unit.dtype), jnp.zeros((n, n), unit.dtype)

    def reflect(k: Array, rows: Array) -> Array:
        return reflection(column(rows, k), k).before(rows)

    def eliminate_node(i: Array, relation: Array, _: _Reflected) -> tuple[Array, _Reflected]:
        gamma = row(responses, i)[-1] * unit / unit[:, None]
        # The columns are for this node, the first, the next, and the two right sides.
        rows = jnp.block(
            [[relation[:, n:], relation[:, :n], zero, one, zero], [-gamma, zero, one, zero, one]]
        )
        rows = repeat(0, n, reflect, rows, count)
        options = dict(lower=False, unit=False, transposed=False)
        own = substitute(rows[:n, :n], rows[:n, n:], "auto", **options)
        forward = jnp.concatenate([own[:, 2 * n :], rows[n:, 3 * n :]])
        return rows[n:, n : 3 * n], _Reflected(forward, own[:, : 2 * n])

    room = _Reflected(blank(responses, (2 * n, 2 * n), count), blank(responses, (n, 2 * n), count))
    return sweep(count, eliminate_node, jnp.concatenate([one, -one], axis=1), room)
