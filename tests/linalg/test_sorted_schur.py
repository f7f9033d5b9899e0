"""`schur(sort=)`: the form, the selected subspace and its derivatives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import isocline as iso
from isocline import linalg
from isocline.linalg.spectral import reordering

from ..support import sliced
from .support import (
    DTYPES,
    adjoint,
    assert_bounded,
    families,
    gaussian,
    orthogonality,
    ratio,
    scale_of,
    wide,
)

A = gaussian(np.random.default_rng(1), (7, 7)) / 2


def projector(z, count):
    return (z * (np.arange(z.shape[-1]) < count)) @ z.conj().T


@sliced(
    "dtype, method, n",
    list(itertools.product(DTYPES, ["auto", "portable"], [2, 3, 12])),
    thorough=[(np.float32, "auto", 12)],
)
def test_hard_matrices(dtype, method, n):
    names, a = zip(*families(n, dtype).items())
    a = np.stack(a)
    scale = scale_of(a)
    for sort in ["lhp", "rhp"]:
        t, z, count = map(np.asarray, linalg.schur(a, sort=sort, method=method))
        residual = wide(z) @ (t / scale) @ adjoint(z) - a / scale
        assert_bounded(
            names, schur=ratio(residual, a / scale, dtype), basis=orthogonality(z, dtype)
        )
        assert not np.tril(t, -1 if np.iscomplexobj(t) else -2).any()
        for form, k in zip(t / scale, count):
            assert not form[k:, :k].any()
            for i in np.flatnonzero(np.diag(form, -1)):
                assert form[i, i] == form[i + 1, i + 1]
                assert np.sign(form[i, i + 1]) == -np.sign(form[i + 1, i])
            # A swap may carry an ill-conditioned pair a little way across the axis.
            real = np.diag(form).real * (1 if sort == "rhp" else -1)
            margin = 10 * np.finfo(dtype).eps ** 0.5
            assert (real[:k] > -margin).all() and (real[k:] < margin).all()


@sliced(
    "output, method",
    list(itertools.product(["real", "complex"], ["auto", "native", "portable"])),
    quick=[("real", "auto")],
    thorough=[("complex", "auto")],
)
def test_against_scipy(output, method):
    upper = (lambda x, y: y > 0.1) if output == "real" else (lambda z: z.imag > 0.1)
    for sort in ["lhp", "rhp", "iuc", "ouc", upper, lambda *_: True, lambda *_: False]:
        t, z, count = linalg.schur(A, output, sort=sort, method=method)
        theirs = sort
        if callable(sort):  # SciPy counts the arguments
            theirs = (lambda x, y, f=sort: f(x, y)) if output == "real" else lambda z, f=sort: f(z)
        _, basis, expected = scipy.linalg.schur(A, output, sort=theirs)
        assert count == expected and count.dtype == np.int32
        assert_allclose(projector(z, count), projector(basis, expected), atol=1e-12)
        assert_allclose(z @ t @ adjoint(z), A, atol=1e-13)


def test_a_function_of_one_argument_gets_the_complex_eigenvalue():
    found = linalg.schur(A, sort=lambda value: abs(value) <= 1)
    jax.tree.map(assert_array_equal, found, linalg.schur(A, sort="iuc"))


@pytest.mark.exhaustive
def test_the_borders_of_the_regions_and_a_single_number():
    for sort, expected in dict(lhp=[1, 0, 0], rhp=[0, 1, 1], iuc=[1, 1, 0], ouc=[0, 0, 1]).items():
        a = np.array([-1.0, 0, 2]).reshape(3, 1, 1)
        t, _, count = linalg.schur(a, sort=sort)
        assert count.tolist() == expected and (t == a).all()


@pytest.mark.exhaustive
def test_sort_may_close_over_a_traced_value():
    def count(limit):
        return linalg.schur(A, sort=lambda x, y: x < limit)[2]

    limits = np.array([-9, -0.2, 0.3, 9])
    expected = (np.linalg.eigvals(A).real < limits[:, None]).sum(axis=1)
    with jax.checking_leaks():
        assert_array_equal(jax.jit(jax.vmap(count))(limits), expected)


def test_a_small_eigenvalue_keeps_its_digits():
    a = np.triu(A, 1) + np.diag([1, 2, 1e-30, 3, -1e-40, -1, -1e-20])
    t, _, _ = linalg.schur(a, sort="lhp")
    assert np.diag(t).tolist() == [-1e-40, -1, -1e-20, 1, 2, 1e-30, 3]


@pytest.mark.thorough
def test_failures(monkeypatch):
    # No swap is exact enough for this limit. No other test compiles this shape.
    monkeypatch.setattr(reordering, "MOST_ROUNDINGS", 0)
    t = scipy.linalg.schur(A[:5, :5], sort="rhp")[0]
    batch = np.stack([-t, t])
    with pytest.raises(linalg.LinAlgError, match="to be swapped.*member 1; 1 of 2") as caught:
        linalg.schur(batch, sort="lhp")
    assert (caught.value.result == iso.RESULTS.singular).tolist() == [False, True]
    for bad in (t, t * np.nan):
        for found in linalg.schur(np.stack([-t, bad]), sort="lhp", throw=False)[:2]:
            assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()
    with pytest.raises(linalg.LinAlgError, match="`a` is not finite"):
        linalg.schur(batch * np.nan, sort="lhp")


@pytest.mark.parametrize(
    "sort, words",
    [
        (lambda x, y: x < 0 and y > 0, "`sort` is traced"),
        (lambda value: np.abs(value) < 1, "`sort` is traced"),
        (lambda value: value, "`sort` must return one boolean"),
        (lambda: True, "`sort` must take one eigenvalue"),
    ],
)
def test_a_bad_function_is_named(sort, words):
    with pytest.raises(TypeError, match=words):
        linalg.schur(A, sort=sort)


def clustered(dtype):
    """Matrices with four stable eigenvalues, whose single Schur vectors have no derivative."""
    random, pair = np.random.default_rng(0), np.array([[-1.0, 2], [-2, -1]])
    stable = [
        -np.eye(4),
        np.eye(4, k=1) - np.eye(4),
        np.kron(np.eye(2), pair),
        np.kron(np.eye(2), pair) + np.eye(4, k=2),
        scipy.linalg.block_diag(pair, [[-3, 1], [0, -3]]),
        -np.diag(1 + 1e-11 * np.arange(4)),
    ]
    for block, other in itertools.product(stable, [np.eye(3), np.eye(3) + np.eye(3, k=1)]):
        a = scipy.linalg.block_diag(other, block).astype(dtype)
        a[:3, 3:] = gaussian(random, (3, 4), dtype)
        q = np.linalg.qr(gaussian(random, (7, 7), dtype)).Q
        yield from (a, q @ a @ adjoint(q))


@sliced(
    "dtype, output, method",
    [
        (dtype, output, method)
        for dtype in DTYPES
        for output, method in [("real", "auto"), ("complex", "portable")]
    ],
    thorough=[(np.float64, "real", "auto")],
)
def test_the_subspace_has_derivatives_whatever_lies_within_it(dtype, output, method):
    random = np.random.default_rng(1)
    direction, weights = gaussian(random, (2, 7, 7), dtype)

    def loss(s, a, schur):
        t, z, count = schur(a + s * direction, output, sort="lhp")
        leading = t * (np.arange(7) < count)
        return ((weights * projector(z, count)).sum() + (leading * leading.T).sum()).real

    @jax.jit
    def derivatives(s, a):
        ours = lambda *args, **options: linalg.schur(*args, **options, method=method)  # noqa: E731
        return jax.jvp(jax.grad(lambda s: loss(s, a, ours)), (s,), (jnp.ones_like(s),))

    h, tolerance = 1e-4, 1e-5 if np.finfo(dtype).bits == 64 else 5e-3
    for a in clustered(dtype):
        low, middle, high = (loss(s, wide(a), scipy.linalg.schur) for s in np.array([-h, 0, h]))
        expected = (high - low) / (2 * h), (high - 2 * middle + low) / h**2
        found = derivatives(np.zeros((), a.real.dtype), a)
        assert_allclose(found, expected, rtol=tolerance, atol=10 * tolerance)


@pytest.mark.exhaustive
def test_a_simple_eigenvalue_keeps_its_derivative_beside_a_cluster():
    a = np.triu(A, 1) + np.diag([1.0, -2, -2, 3, -1, 4, 4])
    values, moved = jax.jvp(lambda a: jnp.diag(linalg.schur(a, sort="lhp")[0]), (a,), (A.T,))
    w, u, v = scipy.linalg.eig(a, left=True)
    for value in (-1, 1, 3):
        i = np.argmin(abs(w - value))
        assert_allclose(moved[values == value], u[:, i] @ A.T @ v[:, i] / (u[:, i] @ v[:, i]))
