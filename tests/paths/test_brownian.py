"""The laws of the Brownian paths, from fixed seeds, and that a tree is a function of its key.

W, H and K are integrals of a kernel against dW, so a covariance is the integral of two kernels.
"""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import Polynomial
from scipy import stats

import isocline as iso

from ..support import close, sliced

AREAS = dict(W=iso.BrownianIncrement, WH=iso.SpaceTimeLevyArea, WHK=iso.SpaceTimeTimeLevyArea)
KEY, SAMPLES, DEVIATIONS = jax.random.key(7), 8000, 4.5
X = Polynomial([0, 1])


def against_bridge(weight):
    """The kernel of the mean of `weight` times the path's height above its chord."""
    return weight.integ()(1) - weight.integ() - (X * weight).integ()(1)


KERNELS = dict(W=X**0, H=against_bridge(X**0), K=against_bridge(0.5 - X))


def covariance(intervals, names):
    entries = [(*ends, KERNELS[name]) for ends in intervals for name in names]
    nodes, weights = np.polynomial.legendre.leggauss(3)

    def product(one, other):
        start, end = max(one[0], other[0]), min(one[1], other[1])
        ts = start + (end - start) * (nodes + 1) / 2
        values = [kernel((ts - a) / (b - a)) for a, b, kernel in (one, other)]
        return max(end - start, 0) / 2 * weights @ (values[0] * values[1])

    return np.array([[product(one, other) for other in entries] for one in entries])


@jax.jit(static_argnums=2)
def areas_of(path, intervals, names):
    """By interval, area and entry."""
    found = jax.lax.map(lambda ends: path.evaluate(*ends, use_levy=True), intervals)
    return jnp.stack([getattr(found, name) for name in names], axis=1)


def keys(count=SAMPLES):
    return jax.random.split(KEY, count)


@jax.jit(static_argnums=0)
def of_trees(names, t0, t1, tol, intervals):
    def one(key):
        tree = iso.VirtualBrownianTree(t0, t1, tol, (), key, AREAS[names])
        return areas_of(tree, intervals, names).ravel()

    return jax.vmap(one)(keys())


def assert_standard_normal(samples):
    """Its columns are independent, even in their squares."""
    count, width = samples.shape
    bound, samples = DEVIATIONS / math.sqrt(count), np.asarray(samples, float)
    for own in samples, (samples**2 - 1) / math.sqrt(2):
        assert abs(own.mean(axis=0)).max() < bound
        assert abs(np.triu(own.T @ own / count, 1)).max() < bound
    assert stats.kstest(samples, "norm").pvalue.min() > 1e-3 / width


def assert_law(samples, intervals, names):
    """Each whitened column is one area less its conditional mean, given those before it."""
    factor = np.linalg.cholesky(covariance(intervals, names))
    assert_standard_normal(np.linalg.solve(factor, np.asarray(samples, float).T).T)


def test_the_kernels_give_the_published_variances():
    close(covariance([(1, 4)], "WHK"), np.diag([3, 3 / 12, 3 / 720]), atol=1e-15)


# The tree's t0, t1 and tol, and five times.
GRIDS = {
    "dyadic": (0, 1, 2**-3, [0, 0.25, 0.5, 0.625, 1]),
    "odd": (-0.7, 2.6, 0.01, [-0.7, 0.1, 1 / 3, 1.9, 2.6]),
    "a tol apart": (0, 1, 0.125, 0.04 + 0.125 * np.arange(2, 7)),
    "an odd tol apart": (5, 5.9, 0.13, 5.2 + 0.13 * np.arange(5)),
    "deep": (0, 300, 1e-6, 128 - 2.3e-6 + 1e-6 * np.array([0, 1, 2, 5, 9])),
}
LAWS = list(itertools.product(AREAS, GRIDS))


@sliced("names, grid", LAWS, thorough=[own for own in LAWS if own[1] != "deep" or own[0] == "W"])
def test_the_joint_law_of_neighbours_and_the_law_of_a_part_given_the_whole(names, grid):
    *tree, ts = (np.asarray(own, float) for own in GRIDS[grid])
    for pairs in [(0, 1), (1, 2), (2, 3), (3, 4)], [(0, 4), (1, 3), (0, 2), (2, 3)]:
        intervals = ts[np.array(pairs)]
        assert_law(of_trees(names, *tree, intervals), intervals, names)


def test_the_bridge_has_its_textbook_mean_and_variance():
    intervals = np.array([[0, 2], [0, 0.6], [0, 0], [2, 2]], float)
    samples = of_trees("WH", *np.array([0.0, 2.0, 0.5]), intervals)
    whole, area, part = samples.T[:3]
    # Foster, Lyons & Oberhauser (2020): the mean is the parabola with that increment and area.
    residual = part - 0.3 * whole - 6 * 0.3 * 0.7 * area
    deviation = math.sqrt(2 * (0.21 - 3 * 0.21**2))
    columns = [whole / math.sqrt(2), area * math.sqrt(6), residual / deviation]
    assert_standard_normal(np.stack(columns, axis=1))
    assert not samples[:, 4:].any()


def tree(key=KEY, shape=(), names="WHK"):
    return iso.VirtualBrownianTree(-0.5, 2.0, 1e-3, shape, key, AREAS[names])


def unsafe(key=KEY, shape=(), names="WHK"):
    return iso.UnsafeBrownianPath(shape, key, AREAS[names])


each_path = pytest.mark.parametrize("path", [tree, unsafe])


@pytest.mark.thorough
@each_path
def test_entries_leaves_and_the_parts_of_complex_numbers_are_independent(path):
    kinds = dict(a=((2, 2), "float64"), b=((), "float32"), none=((0,), "float64"))
    shape = {name: jax.ShapeDtypeStruct(*own) for name, own in kinds.items()}
    shape["z"] = [jax.ShapeDtypeStruct((2,), "complex128")]

    def one(key):
        found = path(key, shape, "WH").evaluate(0.3, 0.55, use_levy=True)
        assert type(found) is iso.SpaceTimeLevyArea and path(key, shape).shape == shape
        for own in found.W, found.H:
            assert jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), own) == shape
        columns = []
        for own, variance in (found.W, 0.25), (found.H, 0.25 / 12):
            z = math.sqrt(2) * own["z"][0]
            columns += [x.ravel() / variance**0.5 for x in (own["a"], own["b"], z.real, z.imag)]
        return jnp.concatenate(columns)

    assert_standard_normal(jax.jit(jax.vmap(one))(keys()))


@pytest.mark.thorough
@each_path
def test_related_keys_give_independent_paths(path):
    def one(seed):
        key = jax.random.key(2 * seed)
        others = jax.random.key(2 * seed + 1), *jax.random.split(key)
        ends = jax.vmap(lambda key: path(key, (2,), "W").evaluate(0, 1))(jnp.stack([key, *others]))
        return jnp.concatenate([ends.ravel(), jax.random.normal(key, (2,))])

    assert_standard_normal(jax.jit(jax.vmap(one))(jnp.arange(SAMPLES)))


@sliced("dtype", ["float32", "float64"], quick=["float32"])
def test_the_tails_are_normal(dtype):
    count = 2_000_001
    samples = unsafe(shape=jax.ShapeDtypeStruct((count,), dtype), names="W").evaluate(0, 1)
    assert stats.kstest(samples, "norm").pvalue > 1e-3
    for level in 2, 3, 4:
        expected = 2 * stats.norm.sf(level) * count
        assert abs(np.sum(abs(samples) > level) - expected) < DEVIATIONS * math.sqrt(expected)


@sliced("names", AREAS, thorough=["WHK"])
def test_the_law_of_an_unsafe_path(names):
    # The last starts are the same in single precision.
    ts = np.array([-1, 0, 0.3, 1, 1 + 1e-9, 1 + 3e-9, 50])
    intervals = np.array(list(itertools.pairwise(ts)))
    samples = jax.vmap(lambda key: areas_of(unsafe(key, (), names), intervals, names).ravel())
    assert_law(jax.jit(samples)(keys()), intervals, names)


@pytest.mark.exhaustive
@each_path
def test_the_steps_along_one_path_are_independent(path):
    ts = -0.5 + 1e-3 * np.arange(2401)
    steps = areas_of(path(shape=(10,)), np.stack([ts[:-1], ts[1:]], axis=1), "WHK")
    samples = np.moveaxis(steps, 2, 0).reshape(-1, 12)
    assert_law(samples, list(itertools.pairwise(ts[:5])), "WHK")


def joined(early, late, share):
    """Chen's relations: on each part, a kernel of the whole is a sum of the part's own."""
    xs = np.array([0, 0.5, 1])

    def table(xs):
        return np.stack([kernel(xs) for kernel in KERNELS.values()], axis=1)

    parts = (early, share * xs), (late, share + (1 - share) * xs)
    return sum(np.linalg.solve(table(xs), table(inside)).T @ own for own, inside in parts)


@sliced("dtype", ["float32", "float64"], thorough=["float32"])
def test_parts_add_up_to_the_whole_however_short(dtype):
    rng = np.random.default_rng(0)
    offsets = np.cumsum(rng.uniform(0.2, 0.4, (32, 3)), axis=1) - 0.5
    # Half of them straddle the boundary between two high nodes.
    centres = np.where(np.arange(32) % 2, rng.uniform(0.4, 0.6, 32), 0.5)
    lengths = np.repeat([1, 1e-2, 1e-4, 1e-6], 8)
    ts = (centres[:, None] + lengths[:, None] * offsets).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        path = iso.VirtualBrownianTree(0, 2, 2**-26, (3,), KEY, iso.SpaceTimeTimeLevyArea)
        found = areas_of(path, ts[:, [[0, 1], [1, 2], [0, 2]]].reshape(-1, 2), "WHK")
    assert found.dtype == dtype
    for (a, b, c), (early, late, whole) in zip(ts.astype(float), np.reshape(found, (-1, 3, 3, 3))):
        tolerance = 100 * np.finfo(dtype).eps * math.sqrt(c - a)
        close(joined(early, late, (b - a) / (c - a)), whole, 0, tolerance)


def test_from_the_other_end_w_and_k_change_sign():
    path = tree()
    for ends in (0.1, 1.7), (-0.5, 2.0), (1.0001, 1.0013):
        ahead, back = (path.evaluate(*own, use_levy=True) for own in (ends, ends[::-1]))
        close([back.dt, back.W, back.H, back.K], [-ahead.dt, -ahead.W, ahead.H, -ahead.K], 1e-10)
        close(ahead.dt, ends[1] - ends[0])
    close(path.evaluate(0.7), path.evaluate(-0.5, 0.7), 0)
    close(path.evaluate(0.7, 1.0, left=False), path.evaluate(0.7, 1.0), 0)


TS = np.array([-0.5, -0.2, 0.0, 0.0011, 0.5, 0.7001, 1.25, 2.0])


def integrals(path, ts, solver=iso.ShARK(), **options):
    """The path and its integral, which that solver gets exactly from W and H."""
    terms = iso.MultiTerm(
        iso.ODETerm(lambda t, y, args: jnp.stack([0 * y[0], y[0]])),
        iso.ControlTerm(lambda t, y, args: jnp.array([1.0, 0.0]), path),
    )
    options = dict(stepsize_controller=iso.StepTo(ts), dt0=None) | options
    return iso.diffeqsolve(terms, solver, ts[0], ts[-1], y0=jnp.zeros(2), **options).ys[0]


def over(path, t0, t1):
    found = path.evaluate(t0, t1, use_levy=True)
    return np.array([found.W, (t1 - t0) * (found.W / 2 + found.H)])


@pytest.mark.thorough
@pytest.mark.parametrize("native", [True, False])
def test_a_solve_meets_the_same_path_whatever_its_steps_and_direction(native, monkeypatch):
    monkeypatch.delenv("ISOCLINE_NATIVE", raising=False)
    path, fixed = tree(names="WH"), iso.ConstantStepSize()
    for t0, t1, dt0 in (-0.5, 2, 0.001), (2, -0.5, -0.37), (0.3, 1.9, 0.0625), (1.1, 0.2, -0.003):
        ts = np.array([t0, t1], float)
        found = integrals(path, ts, dt0=dt0, stepsize_controller=fixed, native=native)
        close(found, over(path, *ts), 0, 1e-11)


@pytest.mark.exhaustive
@pytest.mark.parametrize("names", ["WH", "WHK"])
def test_so_it_does_with_uneven_halved_and_adaptive_steps(names):
    path, pid = tree(names=names), iso.PIDController(1e-2, 1e-2, dtmax=0.2, step_ts=TS)
    for ts in TS, TS[::-1]:
        expected = over(path, ts[0], ts[-1])
        close(integrals(path, ts), expected, 0, 1e-11)
        close(integrals(path, ts, stepsize_controller=pid), expected, 0, 1e-11)
        ends = ts[[0, 3, -1]]
        close(integrals(path, ends, iso.HalfSolver(iso.ShARK())), expected, 0, 1e-11)


@pytest.mark.thorough
def test_a_member_of_a_batch_meets_its_own_path():
    def end(key, ts):
        return integrals(tree(key, names="WH"), ts)

    grids = np.stack([TS, TS[::-1], TS * 0.9 + 0.01, TS[::-1] * 0.95, TS])
    expected = [over(tree(key, names="WH"), ts[0], ts[-1]) for key, ts in zip(keys(5), grids)]
    close(jax.vmap(end)(keys(5), grids), np.array(expected), 0, 1e-11)


@pytest.mark.exhaustive
def test_an_unsafe_path_gives_a_solve_its_increments_by_either_route(monkeypatch):
    monkeypatch.delenv("ISOCLINE_NATIVE", raising=False)
    path, ts = unsafe(names="WH"), np.arange(-3, 6) / 8
    expected = sum(path.evaluate(*ends) for ends in itertools.pairwise(ts))
    for native in True, False:
        close(integrals(path, ts, native=native)[0], expected, 1e-12)
        fixed = dict(dt0=1 / 8, stepsize_controller=iso.ConstantStepSize())
        close(integrals(path, ts, native=native, **fixed)[0], expected, 1e-12)


@pytest.mark.thorough
def test_a_tree_is_the_same_with_traced_times():
    def middle(t0, t1, tol):
        path = iso.VirtualBrownianTree(t0, t1, tol, (), KEY)
        return path.evaluate(t0 + (t1 - t0) * 0.37)

    # In the last, the span and `tol` round to powers of two in single precision.
    for own in (-0.5, 2.0, 1e-3), (0.0, 1.0, 3.0), (0.0, 1 + 1e-12, 0.125 - 1e-12):
        close(jax.jit(middle)(*own), middle(*own), 1e-12)


@pytest.mark.thorough
@each_path
def test_a_path_is_the_same_in_either_precision_and_with_either_style_of_key(path):
    intervals = np.array([[0.25, 1.75], [-0.5, 0.0], [0.3125, 0.3203125]])
    double = areas_of(path(shape=(2,)), intervals, "WHK")
    close(areas_of(path(jax.random.PRNGKey(7), (2,)), intervals, "WHK"), double, 0)
    with jax.enable_x64(False):
        single = areas_of(path(shape=(2,)), intervals.astype(np.float32), "WHK")
    assert single.dtype == np.float32
    close(single, double, 0, 2e-6)


def test_a_key_of_four_words_is_taken():
    paths = [unsafe(jax.random.key(seed, impl="rbg"), names="W") for seed in (0, 0, 1)]
    first, again, other = (path.evaluate(0, 1) for path in paths)
    assert first == again != other


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(t1=0.0), ValueError, "t0 < t1"),
        (dict(t0=2.0), ValueError, "swap the times of the solve"),
        (dict(t1=np.inf), ValueError, "finite times"),
        (dict(tol=0.0), ValueError, "`tol` must be positive"),
        (dict(tol=np.ones(2)), ValueError, "`tol` must be a scalar"),
        (dict(shape=3), TypeError, "`shape` must be a tuple"),
        (dict(shape=(-1,)), TypeError, "`shape`"),
        (dict(shape=jax.ShapeDtypeStruct((), "int32")), TypeError, "`shape`"),
        (dict(key=0), TypeError, "`key` must be one key"),
        (dict(key=np.zeros((2, 2), np.uint32)), TypeError, "jax.vmap"),
        (dict(levy_area="space-time"), TypeError, "isocline.SpaceTimeLevyArea"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        iso.VirtualBrownianTree(**dict(t0=0.0, t1=1.0, tol=0.1, shape=(), key=KEY) | change)


def test_a_time_outside_the_tree_raises_or_if_traced_gives_nan():
    with pytest.raises(ValueError, match="`t1` is 2.1, outside"):
        tree().evaluate(0.0, 2.1)
    found = jax.vmap(tree(names="W").evaluate)(jnp.array([-0.6, 2.1, np.nan, 2.0]))
    assert list(np.isnan(found)) == [True, True, True, False]


@each_path
def test_a_brownian_path_has_no_derivative(path):
    with pytest.raises(TypeError, match="no derivative"):
        path().derivative(0.5)


def test_a_path_takes_a_new_key_in_place_of_its_own():
    first, second = (iso.VirtualBrownianTree(0, 1, 0.1, (), jax.random.key(i)) for i in (0, 1))
    assert eqx.tree_at(lambda own: own.key, first, jax.random.key(1)).evaluate(
        0.3
    ) == second.evaluate(0.3)


@pytest.mark.parametrize("span", [2.0**-130, 2.0**140])
def test_a_span_that_the_tree_cannot_number_is_refused(span):
    with pytest.raises(ValueError, match="unit of time"):
        iso.VirtualBrownianTree(0, span, span / 8, (), jax.random.key(0))
