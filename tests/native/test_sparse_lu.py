"""The general sparse LU of the compiled route, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from benchmarks.problems.reactions import reaction_network
from isocline._plumbing.kernels import closure_of
from isocline._plumbing.routes import routed
from isocline.integrate.route import RouteChoice
from isocline.linalg.sparse import supernodes
from isocline.linalg.sparse.entries import Entries
from isocline.linalg.sparse.ordering import Pattern

from ..support import close, sliced
from .support import compiled


def solver_for(pattern):
    """Gives both solutions, a product, the size of the determinant, and if the pivots held."""

    def compute(values, right):
        matrix = Entries(values, pattern)
        factors = matrix.factorised()
        linear_solver = factors.linear_solver
        return (
            *(linear_solver.solve(right, transposed) for transposed in (False, True)),
            matrix.matvec(right),
            jnp.sum(jnp.log(jnp.abs(factors.pivots))),
            getattr(linear_solver, "is_sound", jnp.array(False)),
        )

    @jax.jit
    def solved(values, right):
        program, operands, rebuild = closure_of(lambda: compute(values, right))
        return rebuild(routed(program, operands, RouteChoice(True), None)[0])

    def check(matrix, rng):
        dtype = matrix.dtype
        right = random(rng, len(matrix), dtype)
        x, transposed, product, size, is_sound = solved(
            matrix[pattern.rows, pattern.columns], right
        )
        eps, wide = np.finfo(dtype).eps, matrix.astype(complex)
        for own, found in (wide, x), (wide.T, transposed):
            expected = np.linalg.solve(own, right)
            bound = 20 * eps * np.linalg.cond(own) * np.abs(expected).max()
            np.testing.assert_allclose(found, expected, 0, bound)
        np.testing.assert_allclose(product, wide @ right, 0, 50 * eps * np.abs(product).max())
        np.testing.assert_allclose(size, np.linalg.slogdet(wide)[1], eps**0.5, eps**0.5)
        return bool(is_sound)

    return check


def random(rng, shape, dtype):
    values = rng.normal(size=shape)
    return (values + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else values).astype(
        dtype
    )


def with_a_hub(rng, n):
    is_entry = (rng.uniform(size=(n, n)) < 2 / n) | np.eye(n, dtype=bool)
    is_entry[0], is_entry[:, 0] = True, True
    return is_entry


DTYPES = ["float64", "complex128", "float32", "complex64"]


# The larger size is past the limits up to which the loops are unrolled.
@sliced(
    "n, dtype",
    [(n, dtype) for n in (2, 9, 200) for dtype in DTYPES],
    thorough=[
        (9, "complex128"),
        (200, "float64"),
        (2, "float64"),
        (9, "float32"),
        (200, "complex64"),
    ],
)
def test_fixed_pivots_serve_until_one_is_tiny_or_zero(n, dtype):
    rng = np.random.default_rng(n)
    is_entry = with_a_hub(rng, n)
    pattern = Pattern(scipy.sparse.csr_array(is_entry))
    check, first = solver_for(pattern), pattern.elimination.rows[0]
    matrix = is_entry * random(rng, (n, n), dtype)
    matrix[np.diag_indices(n)] = 1 + np.abs(matrix).sum(axis=1)
    assert check(matrix, rng)
    for pivot in np.finfo(dtype).eps ** 1.5, 0:
        matrix[first, first] = pivot
        assert not check(matrix, rng)


def test_a_zero_diagonal_is_matched_away_and_needs_no_pivoting():
    rng, n = np.random.default_rng(0), 40
    is_entry = with_a_hub(rng, n)
    matrix = is_entry * rng.normal(size=(n, n))
    matrix[np.diag_indices(n)] = 1 + np.abs(matrix).sum(axis=1)
    # Two algebraic equations, each of which fixes the other's variable.
    matrix[-2:], matrix[-2, -1], matrix[-1, -2] = 0, 3, 2
    matrix[-2:, 3] = 1
    entries = scipy.sparse.csr_array(matrix != 0)
    fillers = scipy.sparse.csr_array(np.diag(np.diag(matrix) == 0))
    assert solver_for(Pattern(entries, fillers))(matrix, rng)
    assert not solver_for(Pattern(entries))(matrix, rng)


def test_a_full_matrix_is_always_pivoted():
    rng, pattern = (
        np.random.default_rng(0),
        Pattern(scipy.sparse.csr_array(np.ones((37, 37), bool))),
    )
    assert pattern.elimination is None
    assert not solver_for(pattern)(rng.normal(size=(37, 37)), rng)


def test_the_order_leaves_hubs_for_last():
    arrow = np.eye(500, dtype=bool)
    arrow[0], arrow[:, 0] = True, True
    assert len(Pattern(scipy.sparse.csr_array(arrow)).elimination.places) == arrow.sum()

    pattern = Pattern(scipy.sparse.csr_array(reaction_network(300).sparsity))
    assert len(pattern.elimination.places) < 2 * len(pattern.rows)


@sliced(
    "n, dtype",
    [(n, dtype) for n in (5, 200) for dtype in DTYPES[:2]],
    quick=[(5, "float64")],
    thorough=[(200, "complex128")],
)
def test_the_product_has_derivatives_of_any_order(n, dtype):
    rng = np.random.default_rng(n)
    pattern = Pattern(scipy.sparse.csr_array(with_a_hub(rng, n)))
    point = random(rng, len(pattern.rows), dtype), random(rng, n, dtype)

    def derivatives(times, *point):
        def size(function):
            return lambda *x: sum(jnp.sum(jnp.abs(y) ** 2) for y in jax.tree.leaves(function(*x)))

        first = jax.grad(size(lambda *x: times(Entries(x[0], pattern), x[1])), (0, 1))
        return first(*point), jax.grad(size(first), (0, 1))(*point)

    found = compiled(functools.partial(derivatives, Entries.matvec), *point)
    close(found, derivatives(lambda matrix, vector: matrix.dense() @ vector, *point), 1e-9)


def grid(*shape):
    lines = [scipy.sparse.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(m, m)) for m in shape]
    return scipy.sparse.csr_array(functools.reduce(scipy.sparse.kronsum, lines)).astype(bool)


@sliced(
    "shape, is_symmetric, dtype",
    [
        (shape, is_symmetric, dtype)
        for shape in [(12, 12), (7, 7, 7)]
        for is_symmetric in (True, False)
        for dtype in DTYPES
    ],
    thorough=[((7, 7, 7), False, "float64"), ((7, 7, 7), True, "complex64")],
)
def test_rows_that_end_alike_are_subtracted_together(shape, is_symmetric, dtype):
    rng, is_entry = np.random.default_rng(0), grid(*shape).toarray()
    is_entry &= is_symmetric | (rng.uniform(size=is_entry.shape) < 0.8)
    pattern = Pattern(scipy.sparse.csr_array(is_entry))
    plan = pattern.elimination
    assert (plan.operations >= supernodes._LEAST_OPERATIONS * len(plan.places)) == (len(shape) == 3)
    matrix = is_entry * random(rng, is_entry.shape, dtype)
    matrix[np.diag_indices(len(matrix))] = 1 + np.abs(matrix).sum(axis=1)
    assert solver_for(pattern)(matrix, rng)


def test_a_band_is_eliminated_from_both_ends_with_no_fill():
    plan = Pattern(grid(100)).elimination
    assert plan.rows[:4].tolist() == [0, 99, 1, 98] and len(plan.places) == 298
