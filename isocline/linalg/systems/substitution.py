"""Forward and back substitution."""

from jax import Array, lax

from ..._plumbing import linear_solve, repeat, row
from ..core.matrices import column, grid, indices, product
from ..core.routes import Method, choose
from ..core.scalars import divide, where
from . import written_out


def triangle(a: Array, lower: bool, unit: bool = False) -> Array:
    """One triangle of `a`, with ones on the diagonal if `unit`."""
    rows, columns = grid(a)
    kept = where(rows >= columns if lower else rows <= columns, a, 0)
    return where(rows == columns, 1, kept) if unit else kept


def substitute(
    a: Array, b: Array, method: Method, *, lower: bool, unit: bool = False, transposed: bool = False
) -> Array:
    """Solves with one triangle of `a`, or its transpose, for a vector or a matrix `b`."""

    def native(a: Array, b: Array) -> Array:
        return lax.linalg.triangular_solve(
            a, b, left_side=True, lower=lower, unit_diagonal=unit, transpose_a=transposed
        )

    def portable(a: Array, b: Array) -> Array:
        return _eliminate(a.T if transposed else a, b, lower != transposed, unit)

    if written_out.fits(a) and method != "native":
        return written_out.substitute(a.T if transposed else a, b, lower != transposed, unit)
    return choose(method, native, portable, a, b[:, None] if b.ndim == 1 else b).reshape(b.shape)


def _eliminate(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    n = len(a)
    rows = indices(n)[:, None]

    def step(count: Array, b: Array) -> Array:
        k = count if lower else n - 1 - count
        coefficients = column(a, k)
        x = row(b, k) if unit else divide(row(b, k), row(coefficients, k))
        unsolved = rows > k if lower else rows < k
        return where(rows == k, x, where(unsolved, b - coefficients[:, None] * x, b))

    return repeat(0, n, step, b, a)


def left_divide(t: Array, b: Array, method: Method, *, lower: bool) -> Array:
    """t⁻¹ b for a triangular `t`, differentiable in both."""
    frozen = lax.stop_gradient(t)
    return linear_solve(
        lambda x: product(t, x),
        b,
        lambda b: substitute(frozen, b, method, lower=lower),
        lambda b: substitute(frozen, b, method, lower=lower, transposed=True),
    )


def right_divide(b: Array, t: Array, method: Method, *, lower: bool) -> Array:
    """b t⁻¹ for a triangular `t`, differentiable in both."""
    return left_divide(t.T, b.T, method, lower=not lower).T
