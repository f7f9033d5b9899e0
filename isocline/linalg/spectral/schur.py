"""`schur`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import linear_solve, one_of
from ..core import failures
from ..core.arguments import as_square
from ..core.matrices import (
    adjoint,
    grid,
    identity,
    is_finite,
    on_diagonal,
    product,
    rescaled,
    shifted,
)
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import as_complex, cast, reciprocal, scaled, where
from .balancing import find_balancing
from .blocks import SchurForm
from .francis import quasi_triangular
from .hessenberg import portable_hessenberg
from .sylvester import solve_sylvester


def schur(
    a: ArrayLike,
    output: str = "real",
    lwork: int | None = None,
    overwrite_a: bool = False,
    sort: None = None,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> tuple[Array, Array]:
    """`(T, Z)` with `Z @ T @ Zᴴ = a`, a unitary `Z` and an upper triangular `T`.

    The "real" `output` of a real matrix keeps each complex pair as a 2 by 2 block on the diagonal.
    """
    if sort is not None:
        raise NotImplementedError("`schur` does not reorder eigenvalues. Leave `sort` as None.")
    is_complex = one_of(output, "output", ("real", "complex", "r", "c")).startswith("c")
    return call("schur", _Schur(method, is_complex), throw, a=as_square("a", a))


def schur_form(a: Array, method: Method, with_basis: bool = True) -> tuple[SchurForm, Array]:
    """The standardised form of a scaled matrix, and the cause of a failure."""

    def native(a: Array) -> tuple[SchurForm, Array]:
        t, z = lax.linalg.schur(a)
        return SchurForm(t, adjoint(z) if with_basis else z[:, :0]), is_finite(t)

    def portable(a: Array) -> tuple[SchurForm, Array]:
        h, q = portable_hessenberg(a)
        t, zh, converged = quasi_triangular(h, adjoint(q) if with_basis else h[:, :0])
        return SchurForm(t, zh).standardised(), converged

    form, converged = choose(method, native, portable, a, on_tpu=False, on_gpu=False)
    return form, failures.if_else(~converged, failures.NOT_CONVERGED)


@dataclasses.dataclass(frozen=True)
class _Schur(Routine):
    is_complex: bool

    def compute(self, *arrays: Array) -> Outcome:
        a, unit = rescaled(arrays[0])
        permutation = find_balancing(a, scale=False)  # scaling would not be unitary
        form, cause = schur_form(permutation.similar(a), self.method)
        form = form.as_complex() if self.is_complex else form
        return Outcome((scaled(form.t, unit), permutation.times(adjoint(form.zh))), None, cause)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Any, tangents: tuple) -> tuple:
        # With dZ = Z W for a skew-Hermitian W, dT = Zᴴ dA Z + T W - W T must keep the form of T.
        t, z = outputs
        change = product(adjoint(z), cast(tangents[0], z.dtype), z)
        is_below = jnp.greater(*grid(t)) & (t == 0)
        lower = _lower_turn(t, where(is_below, -change, 0), is_below, self.method)
        turn = lower - adjoint(lower)

        def of_t(turn: Array) -> Array:
            return where(is_below, 0, change + product(t, turn) - product(turn, t))

        if not jnp.iscomplexobj(t):
            turn += _turn_within_blocks(t, of_t(turn))
        return of_t(turn), product(z, turn)


def _lower_turn(t: Array, right: Array, free: Array, method: Method) -> Array:
    """The L with T L - L T = right below the diagonal blocks."""
    frozen = lax.stop_gradient(t)
    triangle, turned = SchurForm(frozen, identity(len(t), len(t), t)).as_complex()

    def solve(right: Array) -> Array:
        if jnp.iscomplexobj(t):
            return solve_sylvester(triangle, -triangle, right, free, method)
        right = product(turned, as_complex(right), adjoint(turned))
        solved = solve_sylvester(triangle, -triangle, right, free, method)
        return product(adjoint(turned), solved, turned).real

    return linear_solve(lambda x: where(free, product(t, x) - product(x, t), 0), right, solve)


def _turn_within_blocks(t: Array, change: Array) -> Array:
    """The rotation of each real 2 by 2 block that keeps its diagonal entries equal."""
    (_, b, c, _), moved = SchurForm(t, t).blocks(), SchurForm(change, change).blocks()
    angle = (moved.d - moved.a) * reciprocal(2 * (b + c), (c != 0) & (b + c != 0))
    lower = where(on_diagonal(t, -1), shifted(angle, -1)[:, None], 0)
    return lower - lower.T
