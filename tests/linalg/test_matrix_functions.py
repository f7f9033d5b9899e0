"""`expm` and `sqrtm`."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from isocline import linalg

from .support import DTYPES, adjoint, each_route, gaussian, norm, wide


@pytest.mark.parametrize("dtype", DTYPES)
def test_expm_against_scipy(dtype):
    sizes = np.geomspace(1e-6, 8, 40)
    a = (gaussian(np.random.default_rng(0), (40, 6, 6), dtype) * sizes[:, None, None]).astype(dtype)
    found, expected = linalg.expm(a), scipy.linalg.expm(wide(a))
    assert found.dtype == dtype
    assert np.all(
        norm(found - expected) < 30 * np.finfo(dtype).eps * (1 + norm(a)) * norm(expected)
    )


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expm_of_stiff_and_badly_scaled_matrices(dtype):
    e, cosh, sinh = np.e, np.cosh(1), np.sinh(1)
    cases = [
        ([[-1e6, 0], [1e6, 0]], [[0, 0], [1, 1]]),  # a fast, irreversible reaction
        ([[-1e12, 0], [1e12, -1]], [[0, 0], [1 / e / (1 - 1e-12), 1 / e]]),
        ([[1, 1e17], [0, -1]], [[e, 1e17 * sinh], [0, 1 / e]]),
        ([[0, 1e15], [1e-15, 0]], [[cosh, 1e15 * sinh], [1e-15 * sinh, cosh]]),
        ([[-50, 0], [0, 0]], [[np.exp(-50), 0], [0, 1]]),
        ([[0, 0], [0, 0]], [[1, 0], [0, 1]]),
    ]
    a, expected = zip(*cases)
    assert_allclose(linalg.expm(np.array(a, dtype)), expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.thorough
@each_route
def test_sqrtm_of_real_matrices(method):
    g = gaussian(np.random.default_rng(0), (10, 5, 5))
    definite, d = g @ adjoint(g), np.logspace(0, 40, 5)
    special = [
        np.eye(5) + np.eye(5, k=-1),
        np.zeros((5, 5)),
        np.diag([4.0, 0, 0, 1, 9]),
        -np.eye(5),
    ]
    scaled = [1e300 * definite[0], 1e-280 * definite[0], d[:, None] * definite[0] / d]
    found = np.asarray(linalg.sqrtm(np.concatenate([g, definite, special, scaled]), method=method))
    assert_allclose(
        found[:20], list(map(scipy.linalg.sqrtm, wide([*g, *definite]).real)), atol=1e-11
    )
    assert not found[10:23].imag.any()
    assert_allclose(found[20] @ found[20], special[0], atol=1e-15)
    assert_allclose(found[21:24], [special[1], special[2] ** 0.5, 1j * np.eye(5)], atol=1e-15)
    root = found[10]
    assert_allclose(found[24:], [1e150 * root, 1e-140 * root, d[:, None] * root / d], rtol=1e-9)


def test_sqrtm_of_a_complex_matrix():
    a = gaussian(np.random.default_rng(0), (6, 6), np.complex64)
    found = linalg.sqrtm(a)
    assert found.dtype == np.complex64
    assert_allclose(found, scipy.linalg.sqrtm(wide(a)), atol=2e-5)


@pytest.mark.thorough
@each_route
def test_sqrtm_of_singular_and_indefinite_matrices(method):
    random = np.random.default_rng(0)
    columns, rows = random.integers(1, 6, (2, 14, 5, 1))
    rank_one = np.concatenate([columns * rows.mT, np.ones((1, 5, 5))])
    q = np.linalg.qr(gaussian(random, (11, 5, 5))).Q
    spectrum = np.array([-1e-3, -1e-3, -1e-3, 2, 5])
    rootless = np.zeros((1, 5, 5))
    rootless[0, :2, :2] = [[1, 1], [-1, -1]]
    a = np.concatenate([rank_one, q * spectrum @ q.mT, rootless])
    found = linalg.sqrtm(a, method=method, throw=False)
    # A root at zero is determined to half the digits only.
    traces = np.trace(rank_one, axis1=1, axis2=2)[:, None, None]
    assert_allclose(found[:15], rank_one / traces**0.5, atol=5e-6)
    assert_allclose(found[15:26], q * np.sqrt(spectrum + 0j) @ q.mT, atol=1e-12)
    assert np.isnan(found[26]).all()
