"""Eigenvalues, eigenvectors and the reductions behind them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from isocline import linalg
from isocline.linalg.spectral.francis import quasi_triangular

from .support import (
    DTYPES,
    adjoint,
    assert_bounded,
    assert_same_values,
    each_method,
    each_route,
    families,
    gaussian,
    orthogonality,
    ratio,
    scale_of,
    wide,
)

TRIDIAGONAL = np.array([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]])
ITS_VALUES = np.array([2 - 2**0.5, 2, 2 + 2**0.5])

# Each size and dtype is a program of its own, so CI takes a few.
THOROUGH = [(0, 0), (1, 2), (2, 1), (3, 0), (6, 3), (64, 0)]


def grid():
    for n in [*range(21), 64, 128, 256]:
        for kind, dtype in enumerate(DTYPES):
            mark = pytest.mark.thorough if (n, kind) in THOROUGH else pytest.mark.exhaustive
            yield pytest.param(n, dtype, marks=mark, id=f"{n}-{dtype.__name__}")


def stacked_families(n, dtype, seeds):
    members = [item for seed in range(seeds) for item in families(n, dtype, seed).items()]
    return [name for name, _ in members], np.stack([matrix for _, matrix in members])


def each_member(function, a):
    """Large members go one by one, so that none waits for the sweeps of the others."""
    if a.shape[-1] <= 20:
        return function(a)
    return [np.stack(results) for results in zip(*map(function, a))]


@pytest.mark.parametrize("n, dtype", list(grid()))
def test_portable_eig_and_schur_on_hard_families(n, dtype):
    names, a = stacked_families(n, dtype, seeds=5 if n <= 20 else 1)
    w, v = map(np.asarray, each_member(lambda a: linalg.eig(a, method="portable"), a))
    t, z = map(np.asarray, each_member(lambda a: linalg.schur(a, method="portable"), a))
    assert w.dtype == v.dtype == np.result_type(dtype, np.complex64) and t.dtype == z.dtype == dtype
    scale = scale_of(a)
    unit = wide(a) / scale
    assert_bounded(
        names,
        eig=ratio(unit @ v - v * (w[:, None] / scale), unit, dtype),
        schur=ratio(z @ (t / scale) @ adjoint(z) - unit, unit, dtype),
        orthogonality=orthogonality(z, dtype),
    )
    assert_normalised(v)
    if np.iscomplexobj(a):
        assert not np.tril(t, -1).any()
    else:
        assert_exactly_paired(w, v)
        assert_standard_blocks(t)


def assert_normalised(v, slack=1):
    eps = slack * np.finfo(v.dtype).eps
    roundings = 10 + v.shape[-1] / 2  # a sum of n squares, there and here
    np.testing.assert_allclose(np.linalg.norm(wide(v), axis=-2), 1, rtol=roundings * eps)
    largest_real = np.where(v.imag == 0, v.real, 0).max(axis=-2, initial=0)
    np.testing.assert_allclose(largest_real, np.abs(v).max(axis=-2, initial=0), rtol=100 * eps)


def assert_exactly_paired(w, v):
    v = np.swapaxes(v, -1, -2)
    assert not v[w.imag == 0].imag.any()
    np.testing.assert_array_equal(np.roll(w.imag > 0, 1, -1), w.imag < 0)
    np.testing.assert_array_equal(w[w.imag > 0], w[w.imag < 0].conj())
    np.testing.assert_array_equal(v[w.imag > 0], v[w.imag < 0].conj())


def assert_standard_blocks(t):
    main, above, below = (np.diagonal(t, k, -2, -1) for k in (0, 1, -1))
    is_block = below != 0
    assert not np.tril(t, -2).any() and not (is_block[:, 1:] & is_block[:, :-1]).any()
    assert np.all((main[:, 1:] == main[:, :-1])[is_block])
    assert np.all((np.sign(above) * np.sign(below))[is_block] < 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.complex64, marks=pytest.mark.exhaustive)]
)
def test_left_vectors_with_the_limits_of_a_tpu(dtype, as_on_tpu):
    names, a = stacked_families(5, dtype, seeds=3)
    keep = [i for i, name in enumerate(names) if "flow" not in name]  # its float64 lacks the range
    names, a = [names[i] for i in keep], a[keep]
    w, u, v = map(np.asarray, linalg.eig(a, left=True))
    slack = 2.0**8 if dtype == np.float64 else 1  # and eight bits
    assert_bounded(
        names,
        right=ratio(wide(a) @ v - v * w[:, None], a, dtype) / slack,
        left=ratio(adjoint(wide(a)) @ u - u * w[:, None].conj(), adjoint(a), dtype) / slack,
    )
    assert_normalised(u, slack)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_the_native_route_against_scipy(dtype):
    a = gaussian(np.random.default_rng(0), (20, 6, 6), dtype)
    w, u, v = map(np.asarray, linalg.eig(a, left=True))
    values, conditions = linalg.eig_condition(a)
    assert_normalised(u)
    assert_normalised(v)
    np.testing.assert_allclose(a @ v, v * w[:, None], atol=1e-13)
    np.testing.assert_allclose(adjoint(u) @ a, w[..., None] * adjoint(u), atol=1e-13)
    np.testing.assert_allclose(conditions, np.linalg.norm(np.linalg.inv(v), axis=-1), rtol=1e-10)
    for member, found in zip(a, values):
        assert_same_values(found, scipy.linalg.eigvals(member), rtol=1e-10)
    if dtype == np.float64:
        assert_exactly_paired(w, v)


def test_a_member_does_not_depend_on_its_batch():
    names, a = stacked_families(6, np.float64, seeds=1)
    together = linalg.eigvals(a, method="portable")
    for index in (names.index("graded down"), names.index("graded rows")):
        alone = linalg.eigvals(np.broadcast_to(a[index], a.shape), method="portable")
        np.testing.assert_array_equal(together[index], alone[index])


def test_balancing_and_careful_deflation_keep_small_roots_accurate():
    roots = -(10.0 ** np.arange(-15, 1, 3))
    companion = np.broadcast_to(
        scipy.linalg.companion(np.poly(roots)), (len(families(6, float)), 6, 6)
    )
    assert_same_values(linalg.eigvals(companion, method="portable")[0], roots, rtol=1e-11)


@pytest.mark.thorough
@each_method
@pytest.mark.parametrize("dtype, s", [(np.float32, 1e13), (np.float64, 1e140)])
def test_scaled_and_badly_balanced_matrices(method, dtype, s):
    d = np.array([1, 1e10, 1e20])
    matrices = [s * TRIDIAGONAL, TRIDIAGONAL / s, TRIDIAGONAL * d[:, None] / d]
    found = np.asarray(linalg.eigvals(np.array(matrices, dtype), method=method))
    assert not found.imag.any()
    expected = np.outer([s, 1 / s, 1], ITS_VALUES)
    np.testing.assert_allclose(np.sort(found.real), expected, rtol=20 * np.finfo(dtype).eps)


@each_route
def test_empty_and_single_entries(method):
    w, v = linalg.eig(np.zeros((0, 0)), method=method)
    assert w.shape == (0,) and v.shape == (0, 0)
    w, v = linalg.eig([[-7.5]], method=method)
    assert w.tolist() == [-7.5] and v.tolist() == [[1]]


@pytest.mark.thorough
@each_route
def test_the_cyclic_shift_and_nonfinite_members(method):
    a = np.stack([np.roll(np.eye(4), 1, 0)] * 4)
    a[1, 2, 0], a[2, 0, 0] = np.nan, np.inf
    w = np.asarray(linalg.eigvals(a, method=method, throw=False))
    assert np.isnan(w[1:3]).all()
    for found in w[[0, 3]]:
        assert_same_values(found, [1, 1j, -1, -1j], atol=1e-14)


@pytest.mark.thorough
@each_route
def test_a_defective_matrix_is_ill_conditioned(method):
    """Beside a closed form: the numbers of [[1, t], [0, 2]] are sqrt(1 + t²)."""
    w, conditions = linalg.eig_condition([[[2, 1], [0, 2]], [[1, 3], [0, 2]]], method=method)
    assert w.tolist() == [[2, 2], [1, 2]]
    assert np.all(conditions[0] > 1e14)
    np.testing.assert_allclose(conditions[1], 10**0.5)


@pytest.mark.thorough
@each_route
def test_an_integer_matrix_twice_under_jit(method):
    run = jax.jit(lambda: linalg.eig(jnp.arange(9).reshape(3, 3), method=method))
    for _ in range(2):
        w, v = run()
        assert_same_values(w, [6 + 54**0.5, 6 - 54**0.5, 0], atol=1e-13)
        np.testing.assert_allclose(np.arange(9).reshape(3, 3) @ v, v * w, atol=1e-13)


@pytest.mark.thorough
@each_route
def test_the_complex_schur_form_of_a_real_matrix(method):
    names, a = stacked_families(4, np.float32, seeds=3)
    t, z = map(np.asarray, linalg.schur(a, "complex", method=method))
    assert t.dtype == np.complex64 and not np.tril(t, -1).any()
    unit = wide(a) / scale_of(a)
    residual = z @ (t / scale_of(a)) @ adjoint(z) - unit
    assert_bounded(names, schur=ratio(residual, unit, t.dtype), basis=orthogonality(z, t.dtype))


@each_route
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_hessenberg_is_that_of_scipy(method, dtype):
    a = gaussian(np.random.default_rng(1), (7, 7), dtype)
    found = linalg.hessenberg(a, calc_q=True, method=method)
    np.testing.assert_allclose(found, scipy.linalg.hessenberg(a, calc_q=True), atol=1e-13)


def test_balance_is_exact_and_as_good_as_scipy():
    names, a = stacked_families(7, np.float64, seeds=2)
    b, t = map(np.asarray, linalg.balance(a))
    assert np.all(np.count_nonzero(t, axis=-1) == 1) and np.all(np.frexp(t)[0][t != 0] == 0.5)
    np.testing.assert_array_equal(b, np.linalg.inv(t) @ a @ t)
    for name, member, balanced in zip(names, a, b):
        if name in ("badly scaled", "wild", "companion"):
            reference = scipy.linalg.matrix_balance(member, separate=True)[0]
            assert np.linalg.norm(balanced) < 2 * np.linalg.norm(reference)


def test_balance_uncovers_a_hidden_triangle():
    random = np.random.default_rng(2)
    order = random.permutation(6)
    a = np.triu(gaussian(random, (6, 6)))[order][:, order]
    b, (scales, found) = linalg.balance(a, separate=True)
    assert not np.tril(b, -1).any() and np.all(scales == 1)
    np.testing.assert_array_equal(b, a[found][:, found])


@pytest.mark.thorough
@each_route
@pytest.mark.parametrize("dtype, uplo", [(np.float32, "L"), (np.complex128, "U")])
def test_eigh_reads_one_triangle(method, dtype, uplo):
    names, a = stacked_families(7, dtype, seeds=3)
    w, v = map(np.asarray, linalg.eigh(a, uplo, method=method))
    scale = scale_of(a)
    half = np.tril(wide(a) if uplo == "L" else adjoint(wide(a))) / scale
    whole = half + adjoint(half) - half.real * np.eye(7)
    assert w.dtype == a.real.dtype and np.all(np.diff(w) >= 0)
    residual = whole @ v - v * (w[:, None] / scale)
    assert_bounded(names, eigh=ratio(residual, whole, dtype), basis=orthogonality(v, dtype))
    assert_normalised(v)


def test_a_step_of_the_sweep_does_not_copy_the_matrix():
    """Such a copy makes the iteration cost n⁴."""
    h = np.ones((40, 40))
    text = jax.jit(quasi_triangular).lower(h, h).compile().as_text()
    assert "f64[41,81,1]" in text and not re.search(r"f64\[41,81,1\]\S* copy\(", text)
