"""Linear systems, QR, the SVD and what follows from them, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from isocline import linalg

from .support import (
    adjoint,
    assert_bounded,
    each_method,
    each_route,
    families,
    gaussian,
    orthogonality,
    ratio,
    scale_of,
    wide,
)

# Up to size 4 the elimination is written out, and above it is a loop.
each_kind = pytest.mark.parametrize(
    "n, dtype", [(3, np.complex128), (4, float), (9, np.complex128)]
)
each_shape = pytest.mark.parametrize("shape, dtype", [((7, 4), np.complex128), ((3, 6), float)])


def assert_matches(actual, expected, atol=1e-11):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert found.shape == np.shape(wanted)
        assert_allclose(found, wanted, rtol=1e-10, atol=atol)


@pytest.mark.thorough
@each_route
@each_kind
def test_general_systems(method, n, dtype):
    random = np.random.default_rng(n)
    a, b = gaussian(random, (30, n, n), dtype), gaussian(random, (30, n, 2), dtype)
    a[:10] *= 1 - np.eye(n)  # no pivot on the diagonal

    @jax.jit
    def run(a, b):
        factors = linalg.lu_factor(a, method=method)
        return (
            linalg.solve(a, b, method=method),
            linalg.inv(a, method=method),
            linalg.det(a, method=method),
            linalg.slogdet(a, method=method),
            factors,
            [linalg.lu_solve(factors, b, trans, method=method) for trans in (0, 1, 2)],
        )

    expected = (
        np.linalg.solve(a, b),
        np.linalg.inv(a),
        np.linalg.det(a),
        np.linalg.slogdet(a),
        [np.stack(parts) for parts in zip(*map(scipy.linalg.lu_factor, a))],
        [np.linalg.solve(matrix, b) for matrix in (a, a.mT, adjoint(a))],
    )
    assert_matches(run(a, b), expected)


@each_route
@each_shape
def test_lu_of_a_rectangle(method, shape, dtype):
    a = gaussian(np.random.default_rng(0), shape, dtype)
    assert_matches(linalg.lu_factor(a, method=method), scipy.linalg.lu_factor(a))


@each_route
def test_units_do_not_make_a_matrix_singular(method):
    random, units = np.random.default_rng(0), np.logspace(-100, 100, 6)
    a, x = gaussian(random, (6, 6)) + 6 * np.eye(6), gaussian(random, (6,))
    found = linalg.solve(units[:, None] * a / units, units * (a @ x), method=method)
    assert_allclose(found, units * x, rtol=1e-10)


def test_determinants_at_the_ends_of_the_range():
    diagonals = [[1e200, 1e200, -1e-300], [1e-200, 1e-200, 1e300], [1, 0, 2]]
    a = np.array(list(map(np.diag, diagonals)))
    assert_allclose(linalg.det(a), [-1e100, 1e-100, 0], rtol=1e-12)
    assert_matches(linalg.slogdet(a), np.linalg.slogdet(a))


@pytest.mark.thorough
@each_route
@each_kind
def test_triangular_and_definite_systems(method, n, dtype):
    random = np.random.default_rng(n)
    g, b = gaussian(random, (n, n), dtype), gaussian(random, (n,), dtype)
    a = g @ adjoint(g) + np.eye(n)
    variants = [(0, False, False), ("T", True, True), (2, False, False), (1, False, True)]

    def run(module, g, upper, lower, **options):
        return (
            [module.solve_triangular(g, b, *variant, **options) for variant in variants],
            module.cho_solve(module.cho_factor(upper, **options), b, **options),
            module.cho_solve(module.cho_factor(lower, lower=True, **options), b, **options),
        )

    # The triangle that is not read may hold anything.
    upper = np.where(np.tri(n, k=-1), np.nan, a)
    found = jax.jit(lambda *matrices: run(linalg, *matrices, method=method))(
        g, upper, adjoint(upper)
    )
    assert_matches(found, run(scipy.linalg, g, a, a))
    assert_matches(linalg.cholesky(adjoint(upper), method=method), np.linalg.cholesky(a))


@each_route
@each_shape
def test_qr_in_each_mode(method, shape, dtype):
    a, modes = gaussian(np.random.default_rng(0), shape, dtype), ["reduced", "complete", "r", "raw"]
    found = jax.jit(lambda a: [linalg.qr(a, mode, method=method) for mode in modes])(a)
    assert_matches(found, [np.linalg.qr(a, mode) for mode in modes])


def test_qr_of_a_large_bfloat16_matrix():
    a = jnp.asarray(gaussian(np.random.default_rng(0), (1000, 1000)), jnp.bfloat16)
    q, r = linalg.qr(a)
    assert q.dtype == r.dtype == jnp.bfloat16
    a, q, r = (np.asarray(x, float) for x in (a, q, r))
    assert not np.tril(r, -1).any()
    assert np.linalg.norm(q @ r - a) < 2.0**-8 * np.linalg.norm(a)
    assert np.abs(q.T @ q - np.eye(1000)).max() < 2.0**-8


@pytest.mark.thorough
@each_route
@pytest.mark.parametrize(
    "shape, dtype, full",
    [((9, 9), np.float32, False), ((7, 4), np.complex128, True), ((2, 6), np.float64, False)],
)
def test_svd_and_qr_on_hard_families(method, shape, dtype, full):
    members = families(max(shape), dtype)
    a, k = np.stack(list(members.values()))[:, : shape[0], : shape[1]], min(shape)
    u, s, vh = map(np.asarray, linalg.svd(a, full, method=method))
    q, r = map(np.asarray, linalg.qr(a, method=method))
    assert [x.shape for x in (u, s, vh)] == [x.shape for x in np.linalg.svd(a, full)]
    assert np.all(np.diff(s) <= 0) and np.all(s >= 0)
    scale = scale_of(a)
    unit = wide(a) / scale
    assert_bounded(
        members,
        svd=ratio(u[..., :k] * (s[:, None] / scale) @ vh[:, :k] - unit, unit, dtype),
        qr=ratio(q @ (r / scale) - unit, unit, dtype),
        u=orthogonality(u, dtype),
        v=orthogonality(adjoint(vh), dtype),
        q=orthogonality(q, dtype),
    )


@pytest.mark.thorough
@each_route
@each_shape
def test_least_squares_and_polar(method, shape, dtype):
    random = np.random.default_rng(0)
    a, b = gaussian(random, shape, dtype), gaussian(random, (shape[0], 2), dtype)
    side = "left" if dtype is float else "right"
    assert_matches(linalg.polar(a, side, method=method), scipy.linalg.polar(a, side))
    assert_matches(linalg.lstsq(a, b, method=method), np.linalg.lstsq(a, b))
    deficient = gaussian(random, (shape[0], 2), dtype) @ a[:2]
    x, _, rank, _ = linalg.lstsq(deficient, b, method=method)
    assert rank == 2
    assert_allclose(x, np.linalg.pinv(deficient) @ b, atol=1e-12)


@each_method
def test_an_ill_conditioned_fit_has_a_small_residual(method):
    t = np.linspace(0, 1, 40)
    a = np.vander(t, 16)
    x, residuals, _, _ = linalg.lstsq(a, np.exp(t), method=method)
    assert np.abs(a @ x - np.exp(t)).max() < 1e-13 and residuals.shape == (1,)
