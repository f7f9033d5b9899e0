"""Seeded families of hard matrices, after those of LAPACK's tests, and scaled residuals."""

import numpy as np
import pytest

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
BOUND = 20  # on a residual over n ε

each_route = pytest.mark.parametrize("method", ["portable", "auto"])
each_method = pytest.mark.parametrize("method", ["portable", "native", "auto"])


def gaussian(random, shape, dtype=np.float64):
    real, imaginary = random.normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return np.conj(np.swapaxes(a, -1, -2))


def wide(a):
    return np.asarray(a).astype(np.complex128)


def families(n, dtype, seed=0):
    """Square matrices by name."""
    random, info = np.random.default_rng([seed, n]), np.finfo(dtype)
    eps, huge, tiny = float(info.eps), float(info.max), float(info.tiny)

    def dense():
        return gaussian(random, (n, n), np.result_type(dtype, np.float64))

    def rotated(a):
        q = np.linalg.qr(dense()).Q
        return q @ a @ adjoint(q)

    def skewed(a, condition):
        basis = rotated(np.diag(np.geomspace(1, condition, n))) @ np.linalg.qr(dense()).Q
        return basis @ a @ np.linalg.inv(basis)

    signs, eye, shift = random.choice([-1.0, 1.0], n), np.eye(n), np.eye(n, k=1)
    spectra = {
        "even": np.linspace(1, eps, n) * signs,
        "geometric": np.geomspace(1, eps, n) * signs,
        "clustered": np.where(np.arange(n) == 0, 1, eps) * signs,
        "nearly equal": 1 + eps * np.arange(n),
    }
    grading = np.geomspace(1, eps, n)
    rotations = np.kron(np.eye(n), [[0.0, 1.0], [-1.0, 0.0]])[:n, :n]
    swaps = np.abs(rotations) + eps**0.5 * np.roll(eye, 1, 0) * (np.arange(n) % 2)
    companion = shift.T + np.outer(np.arange(n) == 0, random.normal(size=n) * grading)
    matrices = {
        "zero": 0 * eye,
        "identity": eye,
        "ones": np.ones((n, n)),
        "Jordan": eye + shift.T,
        "nilpotent": shift,
        "rotated Jordan": rotated(eye + shift),
        "rotated nilpotent": rotated(shift),
        "Jordan with a corner": shift + eps * np.eye(n, k=1 - n),
        "cyclic": np.roll(eye, 1, 0),
        "permutation": random.permutation(eye),
        "repeated pairs": rotated(rotations),
        "coupled swaps": swaps,
        "skew": shift - shift.T,
        "companion": companion,
        "random": dense(),
        "sparse": dense() * (random.random((n, n)) < 0.25),
        "integers": random.integers(-1, 2, (n, n)),
        "Hessenberg": np.triu(dense(), -1),
        "triangular": np.triu(dense()),
        "zero borders": dense() * np.outer(np.arange(n) > 1, np.arange(n) < n - 1),
        "graded down": dense() * np.outer(grading, grading),
        "graded up": dense() * np.outer(grading, grading)[::-1, ::-1],
        "graded rows": dense() * grading[:, None],
        "badly scaled": dense() * grading[:, None] / grading,
        "wild": dense() * eps ** random.uniform(-1, 1, (n, n)),
        "nearly triangular": np.triu(dense()) + eps**2 * np.tril(dense(), -1),
    }
    for name, spectrum in spectra.items():
        matrices[f"diagonal, {name}"] = np.diag(spectrum)
        matrices[f"rotated, {name}"] = rotated(np.diag(spectrum) + np.triu(dense(), 1))
        matrices[f"normal, {name}"] = rotated(np.diag(spectrum))
        matrices[f"ill-conditioned, {name}"] = skewed(np.diag(spectrum), eps**-0.5)
    for name in ("random", "diagonal, even", "ill-conditioned, even"):
        unit = matrices[name] / np.abs(matrices[name]).max(initial=1e-300)
        matrices[f"{name}, near overflow"] = unit * (huge / (4 * n + 4))
        matrices[f"{name}, near underflow"] = unit * (tiny / eps)
    return {name: matrix.astype(dtype) for name, matrix in matrices.items()}


def norm(a):
    return np.abs(a).sum(axis=-2).max(axis=-1, initial=0)


def scale_of(a):
    """What to divide a batch by, so that NumPy's products neither overflow nor underflow."""
    largest = np.abs(wide(a)).max(axis=(-2, -1), keepdims=True, initial=0)
    return np.where(largest == 0, 1, largest)


def ratio(residual, a, dtype):
    """‖residual‖ / (n ‖a‖ ε) for each member."""
    return norm(residual) / (
        max(*a.shape[-2:], 1) * np.maximum(norm(wide(a)), 1e-280) * np.finfo(dtype).eps
    )


def orthogonality(q, dtype):
    eye = np.eye(q.shape[-1])
    return norm(adjoint(wide(q)) @ wide(q) - eye) / (max(q.shape[-2], 1) * np.finfo(dtype).eps)


def assert_bounded(names, **ratios):
    too_large = {
        (what, name): float(value)
        for what, values in ratios.items()
        for name, value in zip(names, values, strict=True)
        if not value < BOUND
    }
    assert too_large == {}


def assert_same_values(actual, expected, **tolerances):
    """Each expected eigenvalue has its own counterpart, in any order."""
    remaining = list(np.asarray(actual))
    assert len(remaining) == len(expected)
    for value in expected:
        nearest = remaining.pop(int(np.argmin(np.abs(np.array(remaining) - value))))
        np.testing.assert_allclose(nearest, value, **tolerances)
