"""`solve_banded`, and the sparse factorisations and GMRES behind the stiff solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

from isocline import RESULTS, Banded, linalg
from isocline.errors import causes
from isocline.linalg.sparse.gmres import gmres
from isocline.linalg.sparse.matrix import Sparse
from isocline.linalg.sparse.structure import structure_of

from ..support import close, sliced

SHAPES = [(2, 1, 9), (0, 2, 5), (3, 0, 6), (0, 0, 4), (4, 5, 3), (1, 1, 1), (7, 9, 60)]


@sliced("lower, upper, n", SHAPES, quick=SHAPES[:2], thorough=SHAPES[3:5])
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_solve_banded_agrees_with_scipy(lower, upper, n, dtype):
    rng = np.random.default_rng(n)
    ab = rng.normal(size=(3, lower + upper + 1, n, 2)) @ [1, 1j if dtype == np.complex64 else 0]
    if lower and upper and n > 1:
        ab[0, upper, ::3] = 0  # it cannot go without pivoting
    ab, b = ab.astype(dtype), rng.normal(size=(n, 2)).astype(dtype)
    expected = np.array([scipy.linalg.solve_banded((lower, upper), a + 0j, b + 0j) for a in ab])
    found = linalg.solve_banded((lower, upper), ab, b)
    assert found.dtype == dtype
    close(found, expected, 0, 1e4 * np.finfo(dtype).eps * np.abs(expected).max())


def dense(ab):
    return (
        jnp.diag(ab[0, 1:], 1)
        + jnp.diag(ab[1])
        + jnp.diag(ab[2, :-1], -1)
        + jnp.diag(ab[3, :-2], -2)
    )


@sliced("order", [(1,), (2,)], quick=[(1,)], thorough=[(2,)])
def test_the_derivatives_of_solve_banded(order):
    rng = np.random.default_rng(0)
    ab, b = rng.normal(size=(4, 5)), rng.normal(size=5)
    derivative = jax.grad if order == 1 else jax.hessian
    found, expected = (
        jax.jit(derivative(lambda ab, solve=solve: jnp.sum(solve(ab, b * ab[1]) ** 2)))(ab)
        for solve in (
            lambda ab, b: linalg.solve_banded((2, 1), ab, b),
            lambda ab, b: jnp.linalg.solve(dense(ab), b),
        )
    )
    close(found, expected, 1e-9, 1e-9)


def test_the_failures_of_solve_banded():
    neumann = np.array([[np.nan, -0.1, -0.7], [0.1, 0.8, 0.7], [-0.1, -0.7, np.nan]])
    with pytest.raises(linalg.LinAlgError, match="`ab` is singular") as caught:
        linalg.solve_banded((1, 1), neumann, np.ones(3))
    assert caught.value.result == RESULTS.singular
    close(linalg.solve_banded((1, 1), neumann + [[0], [1], [0]], np.ones(3)), np.ones(3))
    assert linalg.solve_banded((1, 1), np.ones((3, 0)), np.ones(0)).shape == (0,)
    with pytest.raises(ValueError, match="`ab` must have l . u . 1 = 4 rows"):
        linalg.solve_banded((2, 1), neumann, np.ones(3))
    with pytest.raises(TypeError, match="`l_and_u` must be"):
        linalg.solve_banded(1, neumann, np.ones(3))
    with pytest.raises(ValueError, match=r"`b` must have shape \(3,\)"):
        linalg.solve_banded((1, 1), neumann, np.ones(4))


@jax.jit
def solutions(matrix, right):
    linear_solver = matrix.linear_solver()
    return (
        linear_solver.solve(right),
        linear_solver.solve(right, transposed=True),
        linear_solver.failure,
    )


@pytest.mark.parametrize("lower, upper", [(2, 3), (70, 40)], ids=["by rows", "by blocks"])
def test_a_shuffled_band_is_found_and_solved(lower, upper):
    rng, n = np.random.default_rng(0), 301
    band = Banded(lower, upper).pattern(n).toarray() * rng.normal(size=(n, n)) + 9 * np.eye(n)
    order = rng.permutation(n)
    matrix, right = scipy.sparse.csr_array(band[order][:, order]), rng.normal(size=n)
    structure = structure_of(matrix)
    assert max(structure.band.lower, structure.band.upper) < 2 * max(lower, upper)
    assert np.all(np.eye(structure.width)[structure.colours].T @ (matrix != 0).T.toarray() <= 1)
    x, transposed, _ = solutions(Sparse.of(matrix, structure, np.float64), right)
    close((matrix @ x, matrix.T @ transposed), (right, right), atol=1e-9)


def test_blocks_notice_when_they_needed_pivoting():
    pattern, right = Banded(20, 20).pattern(40), np.ones(40)
    for diagonal, is_sound in [(3, True), (1e-13, False), (0, False)]:
        matrix = scipy.sparse.csr_array(np.roll(np.eye(40), 20, 0) * 0.7 + diagonal * np.eye(40))
        x, _, failure = solutions(Sparse.of(matrix, structure_of(pattern), np.float64), right)
        assert (failure != causes.NEEDS_PIVOTING) == is_sound
        close(matrix @ x, right if is_sound else np.nan * right)


def test_gmres_in_a_batch_with_restarts():
    rng = np.random.default_rng(0)
    spreads = np.array([0, 0.02, 0.08, 9])[:, None, None]
    matrices, right = np.eye(50) + spreads * rng.normal(size=(50, 50)), rng.normal(size=50)
    x, iterations = jax.vmap(
        lambda a: gmres(lambda v: a @ v, lambda v: 2 * v, right, 1e-10, 8, 80)
    )(matrices)
    close(x[:3], np.linalg.solve(matrices[:3], right), atol=1e-9)
    assert np.isnan(x[3]).all()
    assert 1 == iterations[0] < iterations[1] < iterations[2] < iterations[3] == 80
