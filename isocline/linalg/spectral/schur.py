"""`schur`."""

import dataclasses
from collections.abc import Callable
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
    indices,
    is_finite,
    largest,
    on_diagonal,
    probe,
    product,
    rescaled,
    shifted,
)
from ..core.routes import Method, choose
from ..core.routine import Outcome, Routine, call
from ..core.scalars import as_complex, cast, epsilon, reciprocal, scaled, size, where
from .balancing import find_balancing
from .blocks import SchurForm
from .francis import quasi_triangular
from .hessenberg import portable_hessenberg
from .reordering import eigenvalues, reordered, selection
from .sylvester import solve_sylvester

_SPLITS = 8  # a pair that is this near to defective is one cluster


def schur(
    a: ArrayLike,
    output: str = "real",
    lwork: int | None = None,
    overwrite_a: bool = False,
    sort: str | Callable[..., Any] | None = None,
    check_finite: bool = True,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> tuple[Array, ...]:
    """`(T, Z)` with `Z @ T @ Zᴴ = a`, a unitary `Z` and an upper triangular `T`.

    The "real" `output` of a real matrix keeps each complex pair as a 2 by 2 block on the diagonal.

    Args:
        sort: The eigenvalues to put first: "lhp" (Re λ < 0), "rhp" (Re λ ≥ 0), "iuc" (|λ| ≤ 1),
            "ouc" (|λ| > 1), or a function of λ that JAX can trace. For the real form, a function
            of two arguments gets Re λ and Im λ, and a pair is selected if either member is. The
            result is then `(T, Z, sdim)`, and the first `sdim` columns of `Z` span the invariant
            subspace of the selected eigenvalues.
    """
    is_complex = one_of(output, "output", ("real", "complex", "r", "c")).startswith("c")
    routine, a = Schur(method, is_complex), as_square("a", a)
    if sort is None:
        return call("schur", routine, throw, a=a)
    # `sort` runs between two routines, so it may close over tracers, and neither depends on it.
    t, z = call("schur", routine, throw, a=lax.stop_gradient(a))
    return call("schur", _Sorted(method), throw, ("sort",), a=a, t=t, z=z, sort=selection(sort, t))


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
class Schur(Routine):
    is_complex: bool

    def compute(self, *arrays: Array) -> Outcome:
        a, unit = rescaled(arrays[0])
        permutation = find_balancing(a, scale=False)  # scaling would not be unitary
        form, cause = schur_form(permutation.similar(a), self.method)
        form = form.as_complex() if self.is_complex else form
        return Outcome((scaled(form.t, unit), permutation.times(adjoint(form.zh))), None, cause)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Any, tangents: tuple) -> tuple:
        t, z = outputs
        return _moved(t, z, tangents[0], _below_blocks(t), 0, self.method)


class _Sorted(Routine):
    """Its arguments are a matrix, its T and Z, and the rows of T to put first."""

    matrices = 2

    def compute(self, *arrays: Array) -> Outcome:
        _, t, z, selected = arrays
        t, unit = rescaled(t)
        form, is_refused = reordered(SchurForm(t, adjoint(z)), selected != 0)
        outputs = scaled(form.t, unit), adjoint(form.zh), jnp.sum(selected, dtype=jnp.int32)
        return Outcome(outputs, None, failures.if_else(is_refused, failures.INSEPARABLE))

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Any, tangents: tuple) -> tuple:
        t, z, count = outputs
        free, least_gap = _separated(lax.stop_gradient(t), count, self.method)
        return *_moved(t, z, tangents[0], free, least_gap, self.method), None


def _below_blocks(t: Array) -> Array:
    return jnp.greater(*grid(t)) & (t == 0)


def _moved(
    t: Array, z: Array, change: Array, free: Array, least_gap: Any, method: Method
) -> tuple[Array, Array]:
    """With dZ = Z W for a skew-Hermitian W, dT = Zᴴ dA Z + T W - W T must be zero where `free`."""
    change = product(adjoint(z), cast(change, z.dtype), z)
    lower = _lower_turn(t, where(free, -change, 0), free, method)
    turn = lower - adjoint(lower)

    def of_t(turn: Array) -> Array:
        return where(free, 0, change + product(t, turn) - product(turn, t))

    if not jnp.iscomplexobj(t):
        turn += _turn_within_blocks(t, of_t(turn), least_gap)
    return of_t(turn), product(z, turn)


def _separated(t: Array, count: Array, method: Method) -> tuple[Array, Array]:
    """The entries below the clusters on the diagonal, and the least gap between two clusters.

    A turn within a cluster leaves the span of the first `count` vectors alone, but is so fast that
    its rounding would drown that span's derivative. A trial finds such turns: the eigenvalues of a
    defective cluster can lie far apart.
    """
    t, unit = rescaled(t)
    (rows, columns), places, is_below = grid(t), indices(len(t)), _below_blocks(t)
    speeds = size(_lower_turn(t, where(is_below, probe(t), 0), is_below, method))
    of_span = largest(where((rows >= count) & (columns < count), speeds, 0))
    fastest = jnp.maximum(of_span, 1) * epsilon(t) ** (-1 / 3)
    values = eigenvalues(t)
    # Rounding splits a defective pair with the coupling c by about √(εc).
    is_split = size(values[:, None] - values) <= _SPLITS * jnp.sqrt(epsilon(t) * size(t.T))
    is_joined = ~is_below | ~(speeds < fastest) | is_split
    reach = jnp.max(jnp.where(is_joined, rows, 0), axis=0, initial=0)
    is_last = (lax.cummax(reach) == places) | (places == count - 1)
    clusters = jnp.cumsum(shifted(is_last, -1))
    return clusters[:, None] > clusters, unit / fastest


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


def _turn_within_blocks(t: Array, change: Array, least_gap: Any) -> Array:
    """The rotation of each real 2 by 2 block that keeps its diagonal entries equal."""
    (_, b, c, _), moved = SchurForm(t, t).blocks(), SchurForm(change, change).blocks()
    angle = (moved.d - moved.a) * reciprocal(2 * (b + c), (c != 0) & (size(b + c) > least_gap))
    lower = where(on_diagonal(t, -1), shifted(angle, -1)[:, None], 0)
    return lower - lower.T
