"""`eigh(a, b)` and `eigvalsh`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from isocline import linalg

from ..support import sliced
from .support import DTYPES, adjoint, assert_bounded, families, gaussian, norm, scale_of, wide

A, B = gaussian(np.random.default_rng(0), (2, 5, 5))
B = B + 8 * np.eye(5)


def definite(random, n, dtype, condition):
    q = np.linalg.qr(gaussian(random, (n, n), dtype)).Q
    b = (q * np.geomspace(1, 1 / condition, n)) @ adjoint(q)
    return ((b + adjoint(b)) / 2).astype(dtype)


@sliced(
    "dtype, method, n",
    list(itertools.product(DTYPES, ["auto", "portable"], [1, 3, 12])),
    thorough=[(np.complex64, "auto", 12)],
)
def test_hard_matrices(dtype, method, n):
    names, a = zip(*families(n, dtype).items())
    a = np.stack(a) / 2
    a, eps = a + adjoint(a), np.finfo(dtype).eps
    for condition in (2, eps**-0.5):
        b = definite(np.random.default_rng(0), n, dtype, condition) * dtype(condition)
        w, v = map(np.asarray, linalg.eigh(a, b, method=method))
        assert (np.diff(w) >= 0).all()
        leading = np.where(v.imag == 0, v.real, 0).max(axis=1)
        assert_allclose(leading, abs(v).max(axis=1), rtol=100 * eps)
        unit, w, v = wide(a) / scale_of(a), w / scale_of(a)[:, 0], wide(v)
        # The bounds of LAPACK's tests, in which the smallest eigenvalue of b is 1.
        bound = n * eps * condition
        residual = norm(unit @ v - b @ v * w[:, None]) / np.maximum(norm(unit) * norm(v), 1e-9)
        expected = np.stack([scipy.linalg.eigvalsh(x, wide(b)) for x in unit])
        assert_bounded(
            names,
            residual=residual / bound,
            basis=norm(adjoint(v) @ b @ v - np.eye(n)) / bound,
            values=abs(w - expected).max(axis=1) / (n * bound),
        )


def test_each_way_to_name_a_triangle():
    for lower, letter in [(True, "L"), (False, "U")]:
        for found in [
            linalg.eigh(A, letter)[0],
            linalg.eigh(A, UPLO=letter.lower())[0],
            linalg.eigvalsh(A, letter),
            linalg.eigvalsh(A, None, lower=lower),
        ]:
            assert_allclose(found, np.linalg.eigvalsh(A, letter), atol=1e-14)
        unread = np.where(np.tri(5, dtype=bool) if lower else np.tri(5, dtype=bool).T, 0, np.nan)
        found = linalg.eigvalsh(A + unread, B + unread, lower=lower)
        assert_allclose(found, scipy.linalg.eigvalsh(A, B, lower=lower), atol=1e-14)
        assert_array_equal(found, linalg.eigh(A, b=B, UPLO=letter).eigenvalues)


@pytest.mark.parametrize(
    "arguments, options, words",
    [
        (["X"], {}, "`b` must be a matrix, or 'L' or 'U' for `UPLO`"),
        (["U"], dict(lower=True), "Both triangles"),
        ([B, "U"], dict(lower=True), "Both triangles"),
        ([np.eye(4)], {}, "`b` must be of the size of `a`"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, words):
    with pytest.raises(ValueError, match=words):
        linalg.eigh(A, *arguments, **options)


def test_failures_do_not_depend_on_units():
    units = np.geomspace(1e-60, 1e60, 5)
    found = linalg.eigvalsh(A * units * units[:, None], B * units * units[:, None])
    assert_allclose(found, scipy.linalg.eigvalsh(A, B), atol=1e-14)
    singular = np.eye(5)
    singular[:2, :2] = [[1, 1], [1, 1 + 2.0**-52]]
    with pytest.raises(linalg.LinAlgError, match="`b` is not positive definite"):
        linalg.eigvalsh(A, singular * 2.0**100)
    with pytest.raises(linalg.LinAlgError, match="overflowed"):
        linalg.eigvalsh(A * 1e200, B * 1e-200)


@sliced(
    "dtype, method",
    list(itertools.product([np.float64, np.complex128], ["auto", "portable"])),
    thorough=[(np.float64, "auto")],
)
def test_derivatives_at_a_repeated_eigenvalue(dtype, method):
    random = np.random.default_rng(2)
    da, db, weights = gaussian(random, (3, 5, 5), dtype)

    def losses(s, a, b, eigh):
        w, v = eigh(a + s * da, b + s * b @ (db + adjoint(db)) @ b)
        simple = w[3] + (weights * v[:, 3:4] * v[:, 3].conj()).sum().real
        return simple + w[:3].sum(), (weights * (v[:, :3] @ v[:, :3].conj().T)).sum().real

    @jax.jit
    def derivatives(a, b):
        ours = lambda a, b: linalg.eigh(a, b, method=method)  # noqa: E731
        slopes = jax.jacrev(lambda s: jnp.stack(losses(s, a, b, ours)))
        return jax.jvp(slopes, (0.0,), (1.0,))

    for condition in (1, 10, 1e3):
        b = definite(random, 5, dtype, condition)
        basis = np.linalg.cholesky(b) @ np.linalg.qr(gaussian(random, (5, 5), dtype)).Q
        a, h = (basis * [1, 1, 1, 3, 5]) @ adjoint(basis), 3e-4 / condition
        low, middle, high = (np.array(losses(s, a, b, scipy.linalg.eigh)) for s in (-h, 0, h))
        slopes, curvatures = derivatives(a, b)
        assert_allclose(slopes, (high - low) / (2 * h), rtol=1e-4)
        assert_allclose(curvatures, (high - 2 * middle + low) / h**2, rtol=1e-3)
