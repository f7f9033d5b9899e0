"""Paths through data, against NumPy, SciPy and closed forms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicHermiteSpline, CubicSpline

from isocline.paths import (
    AbstractGlobalInterpolation,
    AbstractPath,
    CubicInterpolation,
    LinearInterpolation,
    backward_hermite_coefficients,
    linear_interpolation,
    rectilinear_interpolation,
)

from ..support import close, has_callback, solve

nan = np.nan
TS = np.array([0.0, 1.0, 3.0, 4.0])
YS = np.array([1.0, 2.0, 8.0, 4.0])


def hermite(ts, ys, **options):
    return CubicInterpolation(ts, backward_hermite_coefficients(ts, ys, **options))


def staircase(ts, ys, **options):
    return LinearInterpolation(*rectilinear_interpolation(ts, ys, **options))


each_class = pytest.mark.parametrize("build", [LinearInterpolation, hermite])


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def gappy(seed):
    """Times, six channels with gaps inside and at the ends, and times to look at."""
    rng, count = np.random.default_rng(seed), 77  # enough to be searched by bisection
    ts = np.cumsum(rng.uniform(0.1, 1, count))
    ys = np.where(rng.random((count, 6)) < 0.35, nan, rng.normal(size=(count, 6)))
    ys[[2, -3]] = rng.normal(size=(2, 6))
    return ts, ys, rng.uniform(ts[0], ts[-1], 200)


def observations(ts, ys):
    return [(ts[~np.isnan(y)], y[~np.isnan(y)]) for y in ys.T]


def scipy_hermite(ts, ys, deriv0=None):
    secants = np.diff(ys) / np.diff(ts)
    slopes = np.r_[secants[0] if deriv0 is None else deriv0, secants]
    return CubicHermiteSpline(ts, ys, slopes, extrapolate=False)


@pytest.mark.parametrize("seed", range(5))
def test_each_channel_follows_its_own_observations(seed):
    ts, ys, times = gappy(seed)
    lines, filled = LinearInterpolation(ts, ys).evaluate(times), linear_interpolation(ts, ys)
    spline = hermite(ts, ys)
    curves, slopes = spline.evaluate(times), spline.derivative(times)
    stairs = staircase(ts, ys).evaluate(times)
    results = np.stack([lines, curves, slopes, stairs])
    for channel, (t, y) in enumerate(observations(ts, ys)):
        line, curve, slope, stair = results[..., channel]
        close(line, np.interp(times, t, y, nan, nan), 0, 1e-13)
        close(np.asarray(filled)[:, channel], np.interp(ts, t, y, nan, nan), 0, 1e-13)
        close(curve, scipy_hermite(t, y)(times), 0, 1e-12)
        close(slope, scipy_hermite(t, y)(times, 1), 0, 1e-12)
        close(stair, np.r_[nan, y][np.searchsorted(t, times)], 0)


@pytest.mark.parametrize("seed", range(3))
def test_options_make_up_only_the_ends_that_are_missing(seed):
    ts, ys, times = gappy(seed)
    first = np.arange(6.0)
    options = dict(replace_nans_at_start=first, fill_forward_nans_at_end=True)
    filled = np.asarray(linear_interpolation(ts, ys, **options))
    curves = np.asarray(hermite(ts, ys, deriv0=np.full(6, 2.0), **options).evaluate(times))
    ys[0] = np.where(np.isnan(ys[0]), first, ys[0])
    ys[-1] = [y[-1] for _, y in observations(ts, ys)]
    for channel, (t, y) in enumerate(observations(ts, ys)):
        close(filled[:, channel], np.interp(ts, t, y), 0, 1e-13)
        close(curves[:, channel], scipy_hermite(t, y, 2.0)(times), 0, 1e-12)


def test_a_channel_without_observations():
    empty = np.full(4, nan)
    close(LinearInterpolation(TS, empty).ys, empty)
    options = dict(replace_nans_at_start=7.0, fill_forward_nans_at_end=True)
    close(linear_interpolation(TS, empty, **options), np.full(4, 7.0))


def test_the_corners_of_a_staircase():
    ts, ys = rectilinear_interpolation(TS, [nan, 2, nan, 4], 7)
    close(ts, [0, 1, 1, 3, 3, 4, 4], 0)
    close(ys, [7, 7, 2, 2, 2, 2, 4], 0)


def test_sides_increments_and_extrapolation():
    path, times = LinearInterpolation(TS, YS), [-1.0, 0.0, 1.0, 3.0, 4.0, 5.0]
    close(path.evaluate(times), [0, 1, 2, 8, 4, 0], 0)
    close(path.derivative(times), [1, 1, 1, 3, -4, -4], 0)
    close(path.derivative(times, left=False), [1, 1, 3, -4, -4, -4], 0)
    close(path.evaluate(0.5, 2), 3.5)
    assert (path.t0, path.t1, path.ts_size) == (0, 4, 4)


def test_repeated_times_are_jumps_at_the_ends_too():
    path = LinearInterpolation([0, 0, 1, 1, 1, 2, 2], [1, 2, 3, nan, 5, 7, 9])
    times = [-1.0, 0.0, 0.5, 1.0, 2.0, 3.0]
    close(path.evaluate(times), [1, 1, 2.5, 3, 7, 9], 0)
    close(path.evaluate(times, left=False), [1, 2, 2.5, 5, 9, 9], 0)
    close(path.derivative(times), [0, 0, 1, 1, 2, 0], 0)
    close(jax.jit(jax.vmap(jax.grad(path.evaluate)))(np.array(times)), [0, 0, 1, 1, 2, 0], 0)
    assert np.isnan([path.evaluate(nan), path.derivative(nan)]).all()


def test_samples_come_back_exactly_from_either_side():
    rng = np.random.default_rng(0)
    ts, ys = np.cumsum(rng.random(77)), 10 ** rng.uniform(-20, 20, 77)
    path, slopes = LinearInterpolation(ts, ys), np.diff(ys) / np.diff(ts)
    close(path.evaluate(ts), ys, 0)
    close(path.derivative(ts), np.r_[slopes[0], slopes], 1e-14)
    close(path.derivative(ts, left=False), np.r_[slopes, slopes[-1]], 1e-14)


def test_coefficients_are_ordered_as_scipy_orders_them():
    close(np.stack(backward_hermite_coefficients(TS, YS)), scipy_hermite(TS, YS).c, 0, 1e-14)
    spline, times = CubicSpline(TS, YS), np.linspace(-1, 5, 6)
    close(CubicInterpolation(TS, spline.c).evaluate(times), spline(times), 1e-13)


def test_pytrees_of_any_shape_and_type():
    block = np.arange(6).reshape(2, 3) * (1 + 2j)
    ys = {
        "block": [(YS[:, None, None] * block).astype(np.complex64)],
        "rows": [[1, 1], [2, 2], [8, 8], [4, 4]],
    }
    line, curve = LinearInterpolation([0, 1, 3, 4], ys), hermite(TS, ys, deriv0=0)
    for path, expected in (line, 6.5), (curve, scipy_hermite(TS, YS, 0.0)(2.5)):
        y = path.evaluate(2.5)
        close(y["block"], [expected * block])
        close(y["rows"], np.full(2, expected))
        assert [leaf.dtype for leaf in jax.tree.leaves(y)] == ["complex64", "float64"]


def test_masked_entries_are_gaps():
    close(linear_interpolation(TS, np.ma.array([1, 99, 7, 4], mask=[0, 1, 0, 0])), [1, 3, 7, 4])


def test_float32_data_keeps_its_type_and_wide_times_their_digits():
    ys = YS.astype(np.float32)
    narrow, late = LinearInterpolation(TS.astype(np.float32), ys), LinearInterpolation(TS + 1e9, ys)
    for y in narrow.evaluate(2.5), narrow.evaluate(np.array(2.5)), late.evaluate(1e9 + 2.5):
        assert y.dtype == np.float32
        close(y, 6.5)
    assert jax.eval_shape(lambda: hermite(TS, ys).derivative(np.array(2.5))).dtype == np.float32


def test_a_python_number_falls_on_the_float32_time_it_rounds_to():
    path = LinearInterpolation(np.float32([0, 0.1, 0.1, 1]), np.float32([0, 0, 1, 1]))
    assert (path.evaluate(0.1), path.evaluate(0.1, left=False)) == (0, 1)


def test_gradients_match_differences_despite_gaps():
    ts = np.array([0.0, 1.0, 3.0, 4.0, 6.0])
    ys = np.array([[1, nan, nan], [2, nan, nan], [nan, nan, nan], [4, 3, nan], [0, 1, nan]])

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def loss(t, ts, ys):
        paths = LinearInterpolation(ts, ys), hermite(ts, ys)
        total = sum(path.evaluate(t) + path.derivative(t) for path in paths)
        return jnp.nansum(total) + jnp.nansum(rectilinear_interpolation(ts, ys)[1])

    point, rng = (np.array(2.5), ts, ys), np.random.default_rng(0)
    for i, gradient in enumerate(loss(*point)[1]):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (
            float(loss(*point[:i], np.array(point[i] + shift), *point[i + 1 :])[0])
            for shift in (step, -step)
        )
        close(np.vdot(gradient, step), (up - down) / 2, 1e-6, 1e-14)


@each_class
def test_bad_traced_times_spoil_their_batch_member_without_a_callback(build):
    def look(ts):
        path = build(ts, YS)
        return path.evaluate(0.5), path.derivative(0.5)

    batch = np.array([TS, [0, 1, 4, 3], [0, 1, 3, np.inf], [0, 1, nan, 4]])
    results = np.array(jax.jit(jax.vmap(look))(batch))
    close(results[:, 0], [1.5, 1.0])
    assert np.isnan(results[:, 1:]).all()
    assert not has_callback(look, TS)


@pytest.mark.parametrize(
    "fill", [linear_interpolation, rectilinear_interpolation, backward_hermite_coefficients]
)
def test_bad_traced_times_spoil_all_that_is_returned(fill):
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(jax.jit(fill)(TS[::-1], YS)))


@each_class
def test_evaluating_neither_sorts_nor_reads_all_the_data(build):
    path = build(*gappy(0)[:2])
    text = jax.jit(lambda path, t: path.evaluate(t)).lower(path, 1.0).as_text()
    assert not re.search(r"stablehlo\.(sort|scatter|custom_call|reduce)", text)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: LinearInterpolation([0, 2, 1], [1, 2, 3]), "`ts` must increase"),
        (lambda: jax.jit(lambda ys: hermite(TS[::-1], ys))(YS), "`ts` must increase"),
        (lambda: linear_interpolation([0, nan], [1, 2]), r"`ts\[1\]` is nan"),
        (lambda: staircase([0, np.inf], [1, 2]), "must be finite"),
        (lambda: LinearInterpolation([0], [1]), "at least two"),
        (lambda: hermite([0, 1, 1], [1, 2, 3]), "twice"),
        (lambda: LinearInterpolation(TS, {"u": YS[:3]}), r"`ys\['u'\]` has shape \(3,\)"),
        (lambda: LinearInterpolation([0, 1], [[1, 2], [3]]), "`ys` does not form an array"),
        (lambda: LinearInterpolation(TS, None), "no data"),
        (lambda: CubicInterpolation(TS, YS), "backward_hermite_coefficients"),
        (lambda: CubicInterpolation(TS, (YS,) * 4), "length 3"),
        (lambda: CubicInterpolation(TS, (YS[1:],) * 3 + (np.ones((3, 2)),)), "must agree"),
        (lambda: hermite(TS, YS, deriv0=[1, 2]), "`deriv0` has shape"),
        (lambda: hermite(TS, YS, deriv0=1j), "`deriv0` is complex"),
        (lambda: hermite(TS, {"u": YS}, deriv0={"v": 1}), "structure of `ys`"),
        (lambda: LinearInterpolation(TS, YS).evaluate(1j), "`t0` must be real"),
        (lambda: jax.tree.map(np.atleast_2d, hermite(TS, YS)).evaluate(0), "is a batch"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_times_that_float32_would_merge_are_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="cannot tell apart"):
        LinearInterpolation(1.7e9 + TS, YS)


def test_subclasses_give_their_ends_as_fields_or_properties():
    class Parabola(AbstractPath[jax.Array]):
        t0: float
        t1: float

        def evaluate(self, t0, t1=None, left=True):
            return t0**2

    class Ramp(AbstractGlobalInterpolation):
        t0 = property(lambda self: 0.0)
        t1 = property(lambda self: 1.0)

        def evaluate(self, t0, t1=None, left=True):
            return t0

    assert (Parabola(0.0, 5.0).derivative(3), Ramp().derivative(0.5), Ramp().t1) == (6, 1, 1)


def test_an_equation_driven_by_each_path_meets_its_closed_form():
    def field(t, y, paths):
        return -0.1 * jnp.stack([path.evaluate(t) for path in paths]) * y

    paths = LinearInterpolation(TS, YS), hermite(TS, YS), staircase(TS, YS)
    areas = np.trapezoid(YS, TS), scipy_hermite(TS, YS).integrate(0, 4), np.diff(TS) @ YS[:-1]
    with pytest.warns(UserWarning, match="`step_ts`"):
        solution = solve(field, np.ones(3), 0, 4, args=paths, tol=1e-10)
    close(solution.ys, np.exp(-0.1 * np.array([areas])))
