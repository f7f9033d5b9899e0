"""`solve_sylvester` and `solve_continuous_lyapunov`, through complex Schur forms.

Bartels & Stewart, Solution of the matrix equation AX + XB = C, 1972.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..._plumbing import linear_solve
from ..core import failures
from ..core.arguments import as_matrix, as_square
from ..core.gaps import uncertainties
from ..core.matrices import adjoint, diagonal, largest, probe, product, rescaled
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import as_complex, epsilon, power_of_two, scaled, size, squared, where
from ..spectral import sylvester
from ..spectral.balancing import Balancing, find_balancing
from ..spectral.blocks import SchurForm
from ..spectral.schur import Schur

# An equation is singular if rounding may change a solution by this share of it.
_MOST_DOUBT = 0.5


def solve_sylvester(
    a: ArrayLike, b: ArrayLike, q: ArrayLike, *, method: Method = "auto", throw: bool = True
) -> Array:
    """The `x` with `a @ x + x @ b = q`. No eigenvalue of `a` may be one of `-b`."""
    a, b = as_square("a", a), as_square("b", b)
    return call("solve_sylvester", _Sylvester(method), throw, a=a, b=b, q=_as_right(q, a, b))


def solve_continuous_lyapunov(
    a: ArrayLike, q: ArrayLike, *, method: Method = "auto", throw: bool = True
) -> Array:
    """The `x` with `a @ x + x @ aᴴ = q`. Mind the sign: a covariance needs a negative `q`."""
    a = as_square("a", a)
    return call("solve_continuous_lyapunov", _Lyapunov(method), throw, a=a, q=_as_right(q, a, a))


def _as_right(value: Any, a: Array, b: Array) -> Array:
    q, shape = as_matrix("q", value), (a.shape[-1], b.shape[-1])
    if q.shape[-2:] != shape:
        raise ValueError(
            f"`q` must have shape (..., {shape[0]}, {shape[1]}), as the solution has, but has "
            f"shape {q.shape}."
        )
    return q


class _Factors(NamedTuple):
    """The Schur forms of A / unit and B / unit, once those are balanced."""

    left: SchurForm
    right: SchurForm
    unit: Any
    sizes: Any = 1.0  # of each entry of X, in that of the balanced equation

    def transposed(self) -> "_Factors":
        return _Factors(_transposed(self.left), _transposed(self.right), self.unit, 1 / self.sizes)

    def solve(self, q: Array, method: Method) -> Array:
        (s, uh), (t, vh) = self.left, self.right
        turned = product(
            uh, as_complex(scaled(scaled(q, 1 / self.unit), 1 / self.sizes)), adjoint(vh)
        )
        solved = sylvester.solve_sylvester(s, t, turned, jnp.ones(q.shape, bool), method)
        x = scaled(product(adjoint(uh), solved, vh), self.sizes)
        return x if jnp.iscomplexobj(q) else x.real


def _transposed(form: SchurForm) -> SchurForm:
    """Reversing the basis makes the transpose upper triangular again."""
    return SchurForm(jnp.flip(form.t.T), jnp.flip(form.zh.conj(), 0))


class _Sylvester(Routine):
    matrices = 2
    singular = failures.SINGULAR_SYLVESTER

    def sides(self, arrays: tuple) -> tuple[Array, Array]:
        return arrays[0], arrays[1]

    def balancings(self, a: Array, b: Array) -> tuple[Balancing, Balancing]:
        return find_balancing(a, permute=False), find_balancing(b, permute=False)

    def forms(self, a: Array, b: Array) -> tuple[SchurForm, SchurForm, Array]:
        (left, cause), (right, other) = self.form(a), self.form(b)
        return left, right, jnp.maximum(cause, other)

    def form(self, a: Array) -> tuple[SchurForm, Array]:
        (t, z), _, cause, _ = Schur(self.method, True).compute(a)
        return SchurForm(t, adjoint(z)), cause

    def compute(self, *arrays: Array) -> Outcome:
        a, b = self.sides(arrays)
        of_a, of_b = self.balancings(a, b)
        a, b = of_a.similar(a), of_b.similar(b)
        unit = power_of_two(jnp.maximum(largest(a), largest(b)))
        a, b = scaled(a, 1 / unit), scaled(b, 1 / unit)
        left, right, cause = self.forms(a, b)
        is_singular = ~_is_regular(a, b, _Factors(left, right, 1), self.method)
        cause = failures.if_else(is_singular & (cause == failures.NONE), self.singular, cause)
        factors = _Factors(left, right, unit, of_a.scales[:, None] / of_b.scales[None])
        x = factors.solve(arrays[-1], self.method)
        # Balancing can raise the residual in the given units. One refinement brings it back.
        residual = arrays[-1] - _applied(*self.sides(arrays), x)
        return Outcome(
            x + factors.solve(where(jnp.isfinite(size(residual)), residual, 0), self.method),
            factors,
            cause,
        )

    def tangent(self, inputs: tuple, outputs: Array, frozen: _Factors, tangents: tuple) -> Array:
        return linear_solve(
            lambda x: _applied(*self.sides(inputs), x),
            tangents[-1] - _applied(*self.sides(tangents), outputs),
            lambda q: frozen.solve(q, self.method),
            lambda q: frozen.transposed().solve(q, self.method),
        )


class _Lyapunov(_Sylvester):
    matrices = 1
    singular = failures.SINGULAR_LYAPUNOV

    def sides(self, arrays: tuple) -> tuple[Array, Array]:
        return arrays[0], adjoint(arrays[0])

    def balancings(self, a: Array, b: Array) -> tuple[Balancing, Balancing]:
        own = find_balancing(a, permute=False)
        return own, own.dual()

    def forms(self, a: Array, b: Array) -> tuple[SchurForm, SchurForm, Array]:
        form, cause = self.form(a)
        return form, _transposed(SchurForm(form.t.conj(), form.zh.conj())), cause


def _applied(a: Array, b: Array, x: Array) -> Array:
    return product(a, x) + product(x, b)


def _is_regular(a: Array, b: Array, factors: _Factors, method: Method) -> Array:
    """Whether the scaled equation determines its solution. It needs no right-hand side."""
    if a.size == 0 or b.size == 0:
        return jnp.asarray(True)

    def noise(a: Array, form: SchurForm) -> Array:
        z = adjoint(form.zh)
        return uncertainties(z, as_complex(a), z, diagonal(form.t).real)

    left, right, *_ = factors
    pivots = diagonal(left.t)[:, None] + diagonal(right.t)
    has_pivots = jnp.all(size(pivots) > noise(a, left)[:, None] + noise(b, right))

    # Rounding moves an ill-conditioned eigenvalue much farther, so that no pivot need be small.
    # For a trial solution X, the adjoint equation weighs how each residual would change ‖X‖.
    trial = probe(jnp.zeros((len(a), len(b)), a.dtype))
    x, unit = rescaled(factors.solve(trial, method))
    weights = factors.transposed().solve(x.conj(), method)
    missed = size(jnp.sum(weights * (scaled(trial, 1 / unit) - _applied(a, b, x))))
    rounding = epsilon(x) * jnp.sum(size(weights) * _applied(size(a), size(b), size(x)))
    return has_pivots & (missed + rounding < _MOST_DOUBT * jnp.sum(squared(x)))
