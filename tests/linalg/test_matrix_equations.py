"""`solve_sylvester` and `solve_continuous_lyapunov`."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import isocline as iso
from isocline import linalg

from ..support import sliced
from .support import DTYPES, adjoint, assert_bounded, families, gaussian, norm, scale_of, wide

ROUTES = list(itertools.product(DTYPES, ["auto", "portable"]))


def operator(a, b):
    return np.kron(a, np.eye(len(b))) + np.kron(np.eye(len(a)), b.T)


@sliced(
    "equation, dtype, method",
    [(equation, *route) for equation in ["Sylvester", "Lyapunov"] for route in ROUTES],
    thorough=[("Sylvester", np.float32, "auto")],
)
def test_hard_matrices_are_solved_or_refused(equation, dtype, method):
    names, a = map(np.array, zip(*families(7, dtype).items()))
    scale, eps, options = scale_of(a), np.finfo(dtype).eps, dict(method=method, throw=False)
    b = adjoint(a) if equation == "Lyapunov" else np.stack(list(families(4, dtype, 1).values()))
    q = (gaussian(np.random.default_rng(0), (7, b.shape[1]), dtype) * scale**0.5).astype(dtype)
    if equation == "Lyapunov":
        x = linalg.solve_continuous_lyapunov(a, q, **options)
    else:
        x = linalg.solve_sylvester(a, b, q, **options)
    assert x.dtype == dtype
    a, b, q, x = wide(a) / scale, wide(b) / scale, wide(q) / scale**0.5, wide(x) * scale**0.5
    sizes, is_solved = norm(a) + norm(b), np.isfinite(x).all(axis=(1, 2))
    residuals = norm(a @ x + x @ b - q) / (7 * eps * sizes * norm(x))
    assert_bounded(names[is_solved], residual=residuals[is_solved])
    separations = np.array([scipy.linalg.svdvals(operator(*pair))[-1] for pair in zip(a, b)])
    assert names[~is_solved & (separations > 100 * eps * sizes)].tolist() == []


@sliced("dtype, method", ROUTES, thorough=[(np.float32, "auto")])
def test_a_singular_equation_is_never_solved(dtype, method):
    random, (m, n) = np.random.default_rng(0), (7, 4)
    count = len(families(m, dtype))  # so that the last test's program serves

    def with_eigenvalue(value, size, copies, coupling):
        t = coupling * np.triu(gaussian(random, (size, size), dtype), 1)
        t += np.diag(np.where(np.arange(size) < copies, value, random.uniform(1, 2, size)))
        q = np.linalg.qr(wide(gaussian(random, (size, size), dtype))).Q
        a = q @ t @ adjoint(q)
        return (a if np.iscomplexobj(t) else a.real).astype(dtype)

    for copies, coupling in itertools.product([1, 2, 4], [0, 1, 5]):
        a = np.stack([with_eigenvalue(0.3, m, copies, coupling) for _ in range(count)])
        b = np.stack([with_eigenvalue(-0.3, n, 1, coupling) for _ in range(count)])
        # Even where a solution exists, it is not the only one.
        x = linalg.solve_sylvester(a, b, np.zeros((count, m, n), dtype), method=method, throw=False)
        assert np.isnan(x).all()


@sliced(
    "method, m, n",
    [
        (method, *shape)
        for method in ["auto", "native", "portable"]
        for shape in [(1, 1), (0, 2), (2, 0), (1, 6), (20, 9)]
    ],
)
def test_against_scipy_with_broadcasting_and_mixed_types(method, m, n):
    random = np.random.default_rng(0)
    a, b = gaussian(random, (2, 1, m, m)), gaussian(random, (n, n), np.float32)
    q = gaussian(random, (3, m, n), complex)
    x = linalg.solve_sylvester(a, b, q, method=method)
    assert x.shape == (2, 3, m, n)
    if x.size:
        expected = scipy.linalg.solve_sylvester(wide(a[1, 0]), wide(b), q[2])
        assert_allclose(x[1, 2], expected, atol=1e-10)


def test_lyapunov_has_scipys_sign_and_names_its_failures():
    a, q = np.array([[0, 1], [-4, -0.5]]), np.array([[0.0, 1], [2, -1]])
    expected = scipy.linalg.solve_continuous_lyapunov(a, q)
    assert_allclose(linalg.solve_continuous_lyapunov(a, q), expected)
    stiff = np.array([[-1e-20, 1], [0, -1e6]])
    x = linalg.solve_continuous_lyapunov(stiff, -np.eye(2))
    assert_allclose(np.diag(x), [5e19, 5e-7])
    with pytest.raises(linalg.LinAlgError, match="on the imaginary axis") as caught:
        linalg.solve_continuous_lyapunov(np.array([[0.0, 1], [-4, 0]]), q)
    assert caught.value.result == iso.RESULTS.singular
    with pytest.raises(linalg.LinAlgError, match="`q` is not finite"):
        linalg.solve_continuous_lyapunov(a, q * np.nan)
    with pytest.raises(ValueError, match=r"`q` must have shape \(..., 2, 2\)"):
        linalg.solve_continuous_lyapunov(a, np.ones((2, 3)))


@pytest.mark.exhaustive
def test_derivatives_at_a_defective_matrix():
    def variance(damping):
        a = np.array([[0.0, 1], [-1, 0]]) - damping * np.diag([0.0, 1])
        return linalg.solve_continuous_lyapunov(a, -np.diag([0.0, 1]))[0, 0]

    # It is 1 / (2 damping), and the damping is critical.
    assert_allclose(
        jax.jit(lambda c: jax.jvp(jax.grad(variance), (c,), (1.0,)))(2.0), [-1 / 8, 1 / 8]
    )


@pytest.mark.exhaustive
def test_shared_matrices_are_factorised_once():
    def loss(a, q):
        return linalg.solve_sylvester(a, a[:9, :9], q).sum()

    assert "77,30,30" not in str(jax.make_jaxpr(jax.grad(loss))(np.eye(30), np.ones((77, 30, 9))))


def test_a_chain_of_stiff_springs_keeps_its_digits_in_float32():
    """Its positions and velocities differ in size by their frequency."""
    stiffness = 1e6 * (2 * np.eye(6) - np.eye(6, k=1) - np.eye(6, k=-1))
    a = np.block([[0 * stiffness, np.eye(6)], [-stiffness, -20 * np.eye(6)]])
    operator = np.kron(a, np.eye(12)) + np.kron(np.eye(12), a)
    exact = np.linalg.solve(operator, -np.eye(12).ravel()).reshape(12, 12)
    found = linalg.solve_continuous_lyapunov(np.float32(a), -np.eye(12, dtype=np.float32))
    np.testing.assert_allclose(np.diag(found), np.diag(exact), 2e-4)
