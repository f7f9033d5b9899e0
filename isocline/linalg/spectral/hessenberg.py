"""`hessenberg`. Golub & Van Loan, Matrix Computations, section 7.4."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import as_flag, implicit, row, scan
from ..core.arguments import as_square
from ..core.matrices import adjoint, identity, indices, product, rescaled
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import reciprocal, scaled, where
from ..orthogonal.householder import accumulate, reduce


def hessenberg(
    a: ArrayLike,
    calc_q: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> Any:
    """`H`, or `(H, Q)` with `Q @ H @ Qᴴ = a`. `H` is zero below its real subdiagonal."""
    routine = _Hessenberg(method, as_flag(calc_q, "calc_q"))
    return call("hessenberg", routine, throw, a=as_square("a", a))


def portable_hessenberg(a: Array) -> tuple[Array, Array]:
    packed, taus = reduce(a, similarity=True)
    return jnp.triu(packed, -1), accumulate(packed, taus, len(a), similarity=True)


def _native(a: Array) -> tuple[Array, Array]:
    if len(a) == 1:
        return a, jnp.ones_like(a)
    packed, taus = lax.linalg.hessenberg(a)
    q = lax.linalg.householder_product(packed[1:, :-1], taus)
    return jnp.triu(packed, -1), identity(len(a), len(a), a).at[1:, 1:].set(q)


@dataclasses.dataclass(frozen=True)
class _Hessenberg(Routine):
    with_q: bool

    def compute(self, *arrays: Array) -> Outcome:
        a, unit = rescaled(arrays[0])
        h, q = choose(self.method, _native, portable_hessenberg, a, on_tpu=False, on_gpu=False)
        factors = scaled(h, unit), q
        return Outcome(factors) if self.with_q else Outcome(factors[0], factors)

    def tangent(self, inputs: tuple, outputs: Any, frozen: Any, tangents: tuple) -> Any:
        if self.with_q:
            return _tangent(inputs, outputs, None, tangents)
        return _tangent(inputs, implicit(_tangent, inputs, frozen), None, tangents)[0]


def _tangent(inputs: tuple, outputs: tuple, frozen: None, tangents: tuple) -> tuple[Array, Array]:
    """With dQ = Q W for a skew-Hermitian W, dH = Qᴴ dA Q + H W - W H.

    The first column of W is zero, and keeping column j of dH in form fixes column j + 1.
    """
    h, q = outputs
    change, rows = product(adjoint(q), tangents[0], q), indices(len(h))

    def next_column(known: tuple[Array, Array], of_j: tuple[Array, Array, Array]) -> tuple:
        (turn, last), (j, h_column, change_column) = known, of_j
        excess = change_column + product(h, last) - product(turn, h_column)
        below = row(h_column, j + 1).real
        x = scaled(where(rows > j, excess, 0), reciprocal(below, below != 0))
        x = where(rows == j + 1, scaled(x, 0.5), x)
        placed = where(rows == j + 1, x[:, None], 0)
        turn += placed - adjoint(placed)
        return (turn, jnp.sum(where(rows == j + 1, turn, 0), axis=1)), None

    turn = jnp.zeros_like(change)
    if len(h) > 1:
        columns = rows[:-1], h.T[:-1], change.T[:-1]
        (turn, _), _ = scan(next_column, (turn, turn[0]), columns, change)
    return jnp.triu(change + product(h, turn) - product(turn, h), -1), product(q, turn)
