"""Cubic splines through data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from .._plumbing import row
from .gaps import Span, close_ends, last_observed, next_observed, pick, with_nan
from .piecewise import Piecewise, unless_missing
from .samples import cast, read_data, read_row, read_times, spoil_unless_valid

Coefficients = tuple[PyTree, PyTree, PyTree, PyTree]


class CubicInterpolation(Piecewise):
    """A cubic between each two times. The first and last extend beyond `ts`.

    Args:
        ts: At least two finite times, in order. Under a JAX transformation, bad times cannot
            raise an error and make every value NaN.
        coeffs: Four pytrees `(d, c, b, a)` of arrays with `len(ts) - 1` rows, highest power first.
            With `s = t - ts[i]`, piece `i` is `d[i] s³ + c[i] s² + b[i] s + a[i]`. They may come
            from `backward_hermite_coefficients`, or be the `c` of a SciPy `CubicSpline`.
    """

    coeffs: Coefficients

    def __init__(self, ts: Any, coeffs: Any):
        self.ts = read_times(ts, may_repeat=True)
        self.coeffs = _read_coefficients(coeffs, self.ts)

    def _value(self, index: Array, elapsed: Array, left: bool) -> PyTree:
        return self._apply(lambda s, d, c, b, a: ((d * s + c) * s + b) * s + a, index, elapsed)

    def _rate(self, index: Array, elapsed: Array, left: bool) -> PyTree:
        return self._apply(lambda s, d, c, b, a: (3 * d * s + 2 * c) * s + b, index, elapsed)

    def _apply(self, formula: Callable[..., Array], index: Array, elapsed: Array) -> PyTree:
        def apply(*coefficients: Array) -> Array:
            at_time = functools.partial(formula, cast(elapsed, coefficients[0].dtype))
            return unless_missing(at_time, *(row(each, index) for each in coefficients))

        return jax.tree.map(apply, *self.coeffs)


def _read_coefficients(coeffs: Any, ts: Array) -> Coefficients:
    is_sequence = isinstance(coeffs, tuple | list) or getattr(coeffs, "ndim", 0) > 1
    if not is_sequence or len(coeffs) != 4:
        raise ValueError(
            "`coeffs` must be four arrays or pytrees, `(d, c, b, a)`. To get them from data, call "
            "`backward_hermite_coefficients(ts, ys)`."
        )
    powers = [read_data(each, f"coeffs[{i}]", len(ts) - 1, ts) for i, each in enumerate(coeffs)]
    shapes = [jax.tree.map(jnp.shape, each) for each in powers]
    if len({jax.tree.structure(each) for each in powers}) > 1 or any(
        jax.tree.leaves(each) != jax.tree.leaves(shapes[0]) for each in shapes
    ):
        raise ValueError(f"The four `coeffs` must agree in structure and shape, but are {shapes}.")
    with jax.numpy_dtype_promotion("standard"):
        dtypes = jax.tree.map(jnp.result_type, *powers)
    d, c, b, a = (jax.tree.map(cast, each, dtypes) for each in powers)
    return d, c, b, a


def backward_hermite_coefficients(
    ts: Any,
    ys: PyTree,
    *,
    deriv0: PyTree = None,
    replace_nans_at_start: PyTree = None,
    fill_forward_nans_at_end: bool = False,
) -> Coefficients:
    """The `coeffs` of a `CubicInterpolation` through the data, with a continuous derivative.

    The slope at each observation is that of the line from the one before, so the spline up to an
    observation depends on no later one. A single cubic spans each gap.

    Args:
        ts: At least two finite times, strictly increasing.
        ys: A pytree of arrays with a row for each time. NaN marks a missing value.
        deriv0: The slope at `ts[0]`: a number, or a pytree like one row of `ys`. Without it, and
            in channels that start later, the first piece is a straight line.
        replace_nans_at_start: The value at `ts[0]` of the channels that have none, given like
            `deriv0`. Without it they are NaN up to their first observation.
        fill_forward_nans_at_end: Whether a channel with no value at `ts[-1]` takes its last
            observed one there. The spline overshoots on the way. Otherwise it is NaN after its
            last observation.
    """
    ts = read_times(ts, may_repeat=False)
    ys = read_data(ys, "ys", len(ts), ts)
    deriv0 = read_row(deriv0, "deriv0", ys)
    first = read_row(replace_nans_at_start, "replace_nans_at_start", ys)
    return _spline(ts, ys, deriv0, first, bool(fill_forward_nans_at_end))


@functools.partial(jax.jit, static_argnames="repeat_last")
def _spline(
    ts: Array, ys: PyTree, deriv0: PyTree, first: PyTree, repeat_last: bool
) -> Coefficients:
    def fit(y: Array, deriv0: Array | None, first: Array | None) -> tuple[Array, ...]:
        return _hermite(ts, close_ends(y, first, repeat_last), deriv0)

    fitted = spoil_unless_valid(ts, jax.tree.map(fit, ys, deriv0, first))
    return jax.tree.transpose(jax.tree.structure(ys), jax.tree.structure((0, 0, 0, 0)), fitted)


def _hermite(ts: Array, y: Array, deriv0: Array | None) -> tuple[Array, ...]:
    start = last_observed(y)[:-1]
    span = Span.between(ts, y, start, next_observed(y)[1:])
    h, s = cast(span.width, y.dtype), cast(span.elapsed, y.dtype)
    secant = (span.y_end - span.y_start) / h
    has_forerunner = (start > 0) & pick(span.exists, start - 1)
    slope = jnp.where(has_forerunner, pick(secant, start - 1), secant)
    if deriv0 is not None:
        slope = jnp.where(start == 0, deriv0[None], slope)
    # Over its span the cubic is y_start + s (slope + turn u (2 − u)), and ends with the secant's
    # slope. These are its Taylor coefficients at each time of `ts`, inside a gap too.
    turn, u = secant - slope, s / h
    coefficients = (
        -turn / h / h,
        turn * (2 - 3 * u) / h,
        slope + turn * u * (4 - 3 * u),
        span.y_start + s * (slope + turn * u * (2 - u)),
    )
    return tuple(with_nan(~span.exists, each) for each in coefficients)
