"""The linear solve of a stiff step, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isocline.linalg.systems.stepping import LARGEST_INVERTED, factorise


def solve(matrix, right):
    return factorise(matrix).solve(right)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 2, 7, LARGEST_INVERTED, LARGEST_INVERTED + 1])
def test_error_is_bounded_by_the_condition_number(n, dtype):
    random = np.random.default_rng(n)
    matrices = random.normal(size=(30, n, n))
    matrices[:10] *= 1 - np.eye(n) * (n > 1)  # no pivot on the diagonal
    matrices[10:20] *= np.logspace(0, 3, n)[:, None]
    matrices, rights = matrices.astype(dtype), random.normal(size=(30, n)).astype(dtype)
    expected = np.linalg.solve(matrices.astype(float), rights[..., None].astype(float))[..., 0]
    errors = np.linalg.norm(jax.jit(jax.vmap(solve))(matrices, rights) - expected, axis=1)
    bounds = np.finfo(dtype).eps * np.linalg.cond(matrices) * np.linalg.norm(expected, axis=1)
    assert np.all(errors <= 4 * bounds)


@pytest.mark.parametrize("n", [3, LARGEST_INVERTED + 1])
def test_a_singular_matrix_has_a_zero_pivot(n):
    factors = factorise(jnp.eye(n).at[1, 1].set(0))
    assert np.any(factors.pivots == 0)
    assert not np.all(np.isfinite(factors.solve(jnp.ones(n))))


@pytest.mark.parametrize("n", [3, LARGEST_INVERTED + 1])
def test_derivatives_come_from_the_equation(n):
    random = np.random.default_rng(n)
    matrix, (right, weights) = random.normal(size=(n, n)), random.normal(size=(2, n))
    gradients = jax.jit(jax.grad(lambda a, b: weights @ solve(a, b), (0, 1)))(matrix, right)
    adjoint = np.linalg.solve(matrix.T, weights)
    np.testing.assert_allclose(gradients[1], adjoint, rtol=1e-9)
    np.testing.assert_allclose(
        gradients[0], -np.outer(adjoint, np.linalg.solve(matrix, right)), 1e-9
    )
