"""Derivatives in both modes and to second order, against differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from isocline import linalg

from .support import adjoint, gaussian

# The derivative rules do not depend on the route.
mostly_auto = pytest.mark.parametrize(
    "method", ["auto", pytest.param("portable", marks=pytest.mark.exhaustive)]
)
SQUARE, TALL, WIDE = (5, 5), (5, 3), (3, 5)


def definite(a):
    return a + 8 * jnp.eye(len(a))


def without_phases(u, s, vh):
    """Singular vectors are defined up to a phase each, and those beyond the rank as a subspace."""
    k = len(s)
    terms = u[:, None, :k] * vh[:k].T[None]
    return s, terms, u[:, k:] @ u[:, k:].conj().T, vh[k:].conj().T @ vh[k:]


def complete_qr(a, **options):
    q, r = linalg.qr(a, "complete", **options)
    return q[:, :3], r, q[:, 3:] @ q[:, 3:].conj().T


def schur(a, output="real", **options):
    t, z, *_ = linalg.schur(a, output, **options)
    if jnp.iscomplexobj(z):  # each column has a phase of its own
        phases = z[0] / abs(z[0])
        return t * phases[:, None] / phases, z / phases
    return t, z


# Each maps one matrix to arrays that depend smoothly on it.
FUNCTIONS = {
    "solve": (SQUARE, lambda a, **o: linalg.solve(a, a[0] ** 2, **o)),
    "tiny solve": ((3, 3), lambda a, **o: linalg.solve(a, a[:, :2] ** 2, **o)),
    "inv": (SQUARE, linalg.inv),
    "det": (SQUARE, linalg.det),
    "slogdet": (SQUARE, linalg.slogdet),
    "lu_factor, tall": (TALL, lambda a, **o: linalg.lu_factor(a, **o)[0]),
    "lu_factor, wide": (WIDE, lambda a, **o: linalg.lu_factor(a, **o)[0]),
    "lu_solve": (SQUARE, lambda a, **o: linalg.lu_solve((definite(a), [2, 4, 2, 4, 4]), a[0], **o)),
    "lu_solve, adjoint": (
        SQUARE,
        lambda a, **o: linalg.lu_solve((definite(a), [2, 4, 2, 4, 4]), a[0], 2, **o),
    ),
    "solve_triangular": (SQUARE, lambda a, **o: linalg.solve_triangular(definite(a), a, 2, **o)),
    "cholesky": (SQUARE, lambda a, **o: linalg.cholesky(definite(a), upper=True, **o)),
    "cho_solve": (SQUARE, lambda a, **o: linalg.cho_solve((definite(a), False), a[0], **o)),
    "qr, complete": (TALL, complete_qr),
    "qr, wide": (WIDE, linalg.qr),
    "qr, r": (SQUARE, lambda a, **o: linalg.qr(a, "r", **o)),
    "svd, tall": (TALL, lambda a, **o: without_phases(*linalg.svd(a, **o))),
    "svd, wide": (WIDE, lambda a, **o: without_phases(*linalg.svd(a, False, **o))),
    "singular values": (WIDE, lambda a, **o: linalg.svd(a, compute_uv=False, **o)),
    "lstsq, tall": (TALL, lambda a, **o: linalg.lstsq(a, a[:, 0] ** 2, **o)[:2]),
    "lstsq, wide": (WIDE, lambda a, **o: linalg.lstsq(a, a[:, :2] ** 2, **o)[::3]),
    "polar, tall": (TALL, linalg.polar),
    "polar, wide": (WIDE, lambda a, **o: linalg.polar(a, "left", **o)),
    "balance": (SQUARE, lambda a, **o: linalg.balance(a * 9.0 ** jnp.arange(5), **o)),
    "hessenberg": (SQUARE, lambda a, **o: linalg.hessenberg(a, calc_q=True, **o)),
    "schur": (SQUARE, schur),
    "schur, complex": (SQUARE, lambda a, **o: schur(a, "complex", **o)),
    "schur, sorted": (SQUARE, lambda a, **o: schur(a, sort="rhp", **o)),
    "schur, complex and sorted": (SQUARE, lambda a, **o: schur(a, "complex", sort="lhp", **o)),
    "eig": (SQUARE, lambda a, **o: linalg.eig(a, left=True, **o)),
    "eig, broadened": (SQUARE, lambda a, **o: linalg.eig(a, left=True, broadening=1e-7, **o)),
    "eig_condition": (SQUARE, linalg.eig_condition),
    "eigh": (SQUARE, linalg.eigh),
    "eigh, broadened": (SQUARE, lambda a, **o: linalg.eigh(a, "U", broadening=1e-7, **o)),
    "eigh, pencil": (SQUARE, lambda a, **o: linalg.eigh(a * a, definite(a), **o)),
    "eigh, broadened pencil": (
        SQUARE,
        lambda a, **o: linalg.eigh(a * a, definite(a), "U", broadening=1e-7, **o),
    ),
    "eigvalsh": (SQUARE, linalg.eigvalsh),
    "solve_sylvester": (
        SQUARE,
        lambda a, **o: linalg.solve_sylvester(a, a[2:, :3], a[:, :3] ** 2, **o),
    ),
    "solve_continuous_lyapunov": (
        SQUARE,
        lambda a, **o: linalg.solve_continuous_lyapunov(definite(a), a * a, **o),
    ),
    "expm": (SQUARE, linalg.expm),
    "sqrtm": (SQUARE, lambda a, **o: linalg.sqrtm(definite(a), **o)),
}
QUICK = ["solve", "eig", "expm", "sqrtm", "eigh"]
# These repeat the rules of others, or have a test of their own, so CI leaves them out.
REPEATS = ["tiny solve", "lu_solve", "qr, r", "polar, wide", "eig, broadened", "eigh, broadened"]
REPEATS += [
    "schur, sorted",
    "schur, complex and sorted",
    "eigh, broadened pencil",
    "eigvalsh",
    "solve_continuous_lyapunov",
]


def variants():
    """The rules do not depend on the route, and the complex ones contain the real ones."""
    for name in FUNCTIONS:
        usual = (np.float64 if name in ("schur", "eig", "sqrtm") else np.complex128, "auto")
        for dtype in (np.float64, np.complex128):
            for method in ("auto", "portable"):
                marks = [] if name in QUICK else [pytest.mark.thorough]
                if (dtype, method) != usual or name in REPEATS:
                    marks = [pytest.mark.exhaustive]
                yield pytest.param(name, dtype, method, marks=marks)


def real_vector(tree):
    flat = ravel_pytree(tree)[0]
    return jnp.concatenate([flat.real, flat.imag])


@pytest.mark.thorough
@pytest.mark.parametrize("name, dtype, method", list(variants()))
def test_against_differences(name, dtype, method):
    shape, function = FUNCTIONS[name]
    random = np.random.default_rng(3)
    a, *directions = gaussian(random, (3, *shape), dtype)

    def values(p):
        moved = a + p[0] * directions[0] + p[1] * directions[1]
        return real_vector(function(moved, method=method, throw=False))

    weights = random.normal(size=jax.eval_shape(values, np.zeros(2)).shape)

    @jax.jit
    def derivatives(p):
        def along(p):
            value, slope = jax.jvp(values, (p,), (np.array([1.0, 0.0]),))
            return weights @ slope, (value, slope)

        # Reversing the forward rule takes in the transposes of both orders.
        curvature, (value, slope) = jax.grad(along, has_aux=True)(p)
        return value, slope, curvature, jax.grad(lambda p: weights @ values(p))(p)

    h = 1e-5
    _, slope, curvature, gradient = derivatives(np.zeros(2))
    for axis, step in enumerate(h * np.eye(2)):
        ahead, behind = derivatives(step), derivatives(-step)
        of_value, of_slope = ((ahead[k] - behind[k]) / (2 * h) for k in (0, 1))
        assert_allclose(gradient[axis], weights @ of_value, rtol=1e-5)
        assert_allclose(curvature[axis], weights @ of_slope, rtol=1e-5, atol=1e-8)
        if axis == 0:
            assert_allclose(slope, of_value, atol=1e-6 * np.abs(slope).max())


def top_pair(a, function=linalg.eig, **options):
    w, v = function(a, **options)
    return w[jnp.argmax(w.real)].real, v[:, jnp.argmax(w.real)].real


@pytest.mark.thorough
@mostly_auto
def test_a_simple_eigenvector_beside_a_repeated_eigenvalue(method):
    """Then with the repeated one made defective, where v = (5 - B)⁻¹ e to first order."""

    def ratio(a):
        _, v = top_pair(a, method=method)
        return v[1] / v[0]

    gradient, a, expected = jax.jit(jax.grad(ratio)), np.diag([5.0, 2, 2]), np.zeros((3, 3))
    expected[1, 0] = 1 / 3
    assert_allclose(gradient(a), expected, atol=1e-15)
    a[1, 2], expected[2, 0] = 1, 1 / 9
    assert_allclose(gradient(a), expected, atol=1e-15)


@pytest.mark.thorough
@mostly_auto
def test_the_second_derivative_of_an_eigenvalue(method):
    """Also beside a long Jordan chain: the eigenvalue is sqrt(p)."""

    def top(p, chain):
        a = jax.scipy.linalg.block_diag(chain * jnp.eye(6, k=1), jnp.array([[0, 1], [p, 0]]))
        a = a.at[:6, 6:].set(p)
        return jnp.max(linalg.eigvals(a, method=method).real)

    hessian = jax.jit(jax.hessian(top))
    assert_allclose([hessian(4.0, 0.0), hessian(4.0, 1.0)], -1 / 32, rtol=1e-13)


@pytest.mark.thorough
@pytest.mark.parametrize("function", [linalg.eig, linalg.eigh])
def test_the_second_derivative_of_a_simple_eigenvector_beside_repeated_values(function):
    random = np.random.default_rng(0)
    q, e = np.linalg.qr(gaussian(random, (4, 4))).Q, gaussian(random, (4, 4))
    a, e, h = q @ np.diag([5.0, 2, 2, 2]) @ q.T, e + e.T, 1e-4

    def reference(t):
        v = np.linalg.eigh(a + t * e).eigenvectors[:, -1]
        return v * np.sign(v[np.argmax(abs(v))])

    found = jax.jit(jax.jacfwd(jax.jacrev(lambda t: top_pair(a + t * e, function)[1])))(0.0)
    assert_allclose(found, (reference(h) - 2 * reference(0) + reference(-h)) / h**2, atol=1e-5)


@pytest.mark.thorough
def test_a_symmetric_function_of_repeated_eigenvalues():
    random = np.random.default_rng(0)
    bases = gaussian(random, (200, 5, 5)) + 5 * np.eye(5)
    spectra = np.tile([[5.0, 2, 2, 2, -1], [0, 0, 0, 1, 1]], (100, 1))
    columns, rows = random.integers(1, 4, (2, 50, 5, 1))
    a = np.concatenate([bases * spectra[:, None] @ np.linalg.inv(bases), columns * rows.mT])
    a[0], a[1] = np.eye(5), 1

    def total(a):
        w = linalg.eigvals(a)
        return jnp.sum(w**2 + w).real

    assert_allclose(jax.jit(jax.grad(total))(a), 2 * a.mT + np.eye(5), atol=1e-8)


def test_eigh_tells_a_repeated_zero_from_small_simple_eigenvalues():
    def of_lowest(a, count):
        v = linalg.eigh(a).eigenvectors
        return jnp.sum(jnp.where(jnp.arange(3) < count, v[0] * v[1], 0))

    gradient = jax.jit(jax.grad(of_lowest))
    # For a = x xᵀ the projector on the kernel is I - x xᵀ / |x|². A change of a[0, 0] moves x by
    # (e - x x₀ / |x|²) x₀ / |x|².
    x = np.array([1.0, 2, 3])
    moved = (np.eye(3)[0] - x / 14) / 14
    assert_allclose(gradient(np.outer(x, x), 2)[0, 0], -(moved[0] * x[1] + x[0] * moved[1]) / 14)
    assert_allclose(gradient(np.diag([1e-20, 3e-20, 1]), 1)[1, 0], -0.5e20)


@pytest.mark.parametrize("function", [linalg.eig, linalg.eigh])
def test_broadening_bounds_the_derivative_at_a_small_gap(function):
    gap, width = 1e-9, 1e-3
    a, e = np.diag([1 + gap, 1]), np.array([[0.0, 1], [1, 0]])
    _, (value, vector) = jax.jvp(lambda a: top_pair(a, function, broadening=width), (a,), (e,))
    assert value == 0
    assert_allclose(vector, [0, gap / (gap**2 + width**2)], rtol=1e-6)


@pytest.mark.thorough
def test_second_derivatives_through_a_scan_over_batches():
    a = gaussian(np.random.default_rng(0), (2, 3, 4, 4))
    a += a.mT

    def total(t, u, values):
        return jax.lax.scan(lambda s, a: (s + u * jnp.sum(values(t * a) ** 2), None), 0.0, a)[0]

    pure = jax.hessian(total)(1.0, 1.0, lambda a: linalg.eigh(a).eigenvalues)
    mixed = jax.grad(jax.grad(total, 1))(1.0, 1.0, lambda a: linalg.svd(a, compute_uv=False))
    assert_allclose([pure, mixed], 2 * np.sum(a**2))


@mostly_auto
def test_sqrtm_at_the_identity(method):
    gradient = jax.jit(jax.grad(lambda a: linalg.sqrtm(a, method=method).real.sum()))(np.eye(3))
    assert_allclose(gradient, 0.5, rtol=1e-15)


def test_expm_has_the_frechet_derivative_of_scipy():
    a, e = gaussian(np.random.default_rng(0), (2, 4, 4))
    a = 30 * (a - a.T) - np.diag([0, 1, 100, 1e4])
    gradient = jax.grad(lambda a: jnp.sum(e * linalg.expm(a)))(a)
    assert_allclose(gradient, scipy.linalg.expm_frechet(a.T, e)[1], atol=1e-12)


def test_the_determinant_of_a_singular_matrix_has_its_cofactors():
    a = np.random.default_rng(0).integers(-1, 2, (40, 3, 3)).astype(float)
    a[:4] = np.eye(3, k=1), np.diag([1e7, 1e-7, 0]), 1e-14 * np.eye(3), np.zeros((3, 3))
    cofactors = np.cross(np.roll(a, -1, 1), np.roll(a, -2, 1))
    gradient = jax.grad(lambda a: linalg.det(a).sum())(a.astype(np.float32))
    assert_allclose(gradient[:4], cofactors[:4], rtol=1e-6)
    assert_allclose(gradient[4:], cofactors[4:], atol=1e-6)


def test_a_least_squares_gradient_loses_one_condition_number_only():
    a, b = scipy.linalg.hilbert(7), np.ones(7)
    right = a @ b
    found = jax.grad(lambda a: linalg.lstsq(a, right)[0].sum())(a)
    assert_allclose(found, -np.outer(scipy.linalg.invhilbert(7) @ b, b), rtol=1e-5)


def test_polar_factors_are_smooth_at_an_orthogonal_matrix():
    e = gaussian(np.random.default_rng(0), (3, 3))
    _, (du, dp) = jax.jvp(linalg.polar, (np.eye(3),), (e,))
    assert_allclose([du, dp], [(e - adjoint(e)) / 2, (e + adjoint(e)) / 2], atol=1e-15)


def test_least_squares_with_a_dropped_singular_value():
    random, h = np.random.default_rng(0), 1e-6
    u, _, vh = np.linalg.svd(gaussian(random, (5, 3)), full_matrices=False)
    a, e, b = u * [1, 1, 0.4] @ vh, gaussian(random, (5, 3)), gaussian(random, (5,))
    _, found = jax.jvp(lambda a: linalg.lstsq(a, b, 0.5)[0], (a,), (e,))
    ahead, behind = (np.linalg.lstsq(a + t * e, b, 0.5)[0] for t in (h, -h))
    assert_allclose(found, (ahead - behind) / (2 * h), atol=1e-8)
