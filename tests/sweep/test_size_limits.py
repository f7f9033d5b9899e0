"""Values and gradients on both sides of each size at which the code takes another way.

The sizes come from the constants themselves, so the cases follow a limit that moves. Where the
rest of the suite keeps to one side, CI runs only the other.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import isocline as iso
from isocline import analysis, linalg
from isocline._plumbing import fences, precision, row, rows, set_row
from isocline.analysis import lyapunov, spectra, time_scales
from isocline.integrate.adjoints import checkpoints
from isocline.integrate.adjoints import step_hints as trail
from isocline.integrate.ensembles import call
from isocline.integrate.events import root_finding as search
from isocline.integrate.events import simultaneous as ties
from isocline.integrate.setup import lockstep
from isocline.linalg.sparse import blocks
from isocline.linalg.sparse import matrix as sparse
from isocline.linalg.sparse.structure import structure_of
from isocline.linalg.systems import inversion, stepping, written_out
from isocline.paths import piecewise
from isocline.solvers import auto, stages
from isocline.solvers.implicit import jacobian_reuse as reuse
from isocline.system import layout, sparse_mass
from isocline.system import projection as cut

from ..support import close, linear, named, sliced, solve, solve_fixed


@pytest.fixture(autouse=True)
def through_xla(monkeypatch):
    """The switches belong to the programs that XLA compiles."""
    monkeypatch.setenv("ISOCLINE_NATIVE", "0")


def around(*limits):
    """The last size on one side of each limit, and the first on the other."""
    return sorted({limit + beyond for limit in limits for beyond in (0, 1)})


def above_in_ci(name, limit):
    return sliced(name, [(size,) for size in around(limit)], thorough=[(limit + 1,)])


def with_gradient(function, *arguments):
    """The value, then the gradient in each argument."""
    every = tuple(range(len(arguments)))
    value, gradients = jax.jit(jax.value_and_grad(function, every))(*arguments)
    return value, *gradients


def product(t, y, matrix):
    return matrix @ y


def linear_system(n):
    """A stable matrix that is not symmetric, a start, and the weights of a loss."""
    random = np.random.default_rng(n)
    matrix = random.normal(size=(n, n)) / np.sqrt(n) - np.diag(np.geomspace(1, 30, n))
    return matrix, *random.normal(size=(2, n))


def exact_loss(matrix, y0, weights):
    """`weights @ y(1)`, and its gradients in the matrix and the start."""
    flow, in_matrix = scipy.linalg.expm_frechet(matrix.T, np.outer(weights, y0))
    return y0 @ flow @ weights, in_matrix, flow @ weights


def lengthened(x, operations):
    """`x` again, after at least that many operations."""
    for _ in range(-(-operations // 2)):
        x = jax.lax.neg(jax.lax.neg(x))
    return x


STAGED = ["Heun", "Tsit5", "Vern7", "Rodas3P", "Rodas5P", "Kvaerno5", "KenCarp4", "Radau5"]


@sliced("method", STAGED, thorough=["Vern7", "Radau5"])
def test_saved_values_of_a_field_too_long_for_any_copy(method):
    """y' = −k y², with the stages of the step, its estimate and its interpolant in loops."""
    ts, most = np.array([0.3, 0.7, 1.0]), stages._MOST_OPERATIONS_WRITTEN_OUT

    def field(t, y, k):
        return -k * lengthened(y, most // 2) ** 2

    def total(k):
        options = dict(solver=named(method), saveat=iso.SaveAt(ts=ts), max_steps=2**15)
        return solve(field, 1.0, args=k, **options).ys.sum()

    ys = 1 / (1 + 2 * ts)
    close(with_gradient(total, 2.0), (ys.sum(), -ts @ ys**2), 1e-5)


@pytest.mark.thorough
def test_an_event_whose_condition_is_too_long_for_any_copy():
    def condition(t, y, k):
        return lengthened(y, search._MOST_OPERATIONS_WRITTEN_OUT // 2) - 0.5

    def halved(k):
        return solve(linear, 1.0, 0.0, 5.0, args=-k, event=iso.Event(condition)).ts[0]

    close(with_gradient(halved, 2.0), (np.log(2) / 2, -np.log(2) / 4))


DENSE_LIMITS = (
    stepping._LARGEST_FUSED_PRODUCT,
    inversion._LARGEST_IN_PLACE,
    stepping.LARGEST_INVERTED,
)


@pytest.mark.thorough
@pytest.mark.parametrize("n", around(*DENSE_LIMITS))
def test_the_linear_solve_of_a_step(n):
    matrix, right, weights = linear_system(n)
    matrix = np.roll(matrix, 1, axis=0)  # so that it needs pivots
    x, adjoint = np.linalg.solve(matrix, right), np.linalg.solve(matrix.T, weights)
    found = with_gradient(lambda a, b: weights @ stepping.factorise(a).solve(b), matrix, right)
    close(found, (weights @ x, -np.outer(adjoint, x), adjoint), 1e-9)


@sliced(
    "method, n",
    itertools.product(
        ["Rodas5P", "Radau5", "BDF", "Kvaerno5"], around(*DENSE_LIMITS, reuse._CHEAP_JACOBIAN)
    ),
    thorough=[("Radau5", stepping.LARGEST_INVERTED + 1), ("BDF", reuse._CHEAP_JACOBIAN + 1)],
)
def test_a_dense_stiff_system(method, n):
    matrix, y0, weights = linear_system(n)

    def loss(matrix, y0):
        return weights @ solve(product, y0, args=matrix, solver=named(method), tol=1e-9).ys[0]

    close(with_gradient(loss, matrix, y0), exact_loss(matrix, y0, weights), 0, 1e-6)


BANDS = [
    *((12, width - 12) for width in around(sparse._WIDEST_BY_ROWS)),
    *((size, 3) for size in around(blocks._LARGEST_PIVOTED)),
]


def banded_system(lower, upper):
    matrix, right, weights = linear_system(150)
    return matrix * iso.Banded(lower, upper).pattern(150).toarray(), right, weights


@sliced("lower, upper", BANDS, thorough=BANDS)
def test_the_linear_solve_of_a_banded_step(lower, upper):
    matrix, right, weights = banded_system(lower, upper)
    structure = structure_of(scipy.sparse.csr_array(matrix))
    assert sorted([structure.band.lower, structure.band.upper]) == sorted([lower, upper])
    stored = sparse.Sparse.of(scipy.sparse.csr_array(matrix), structure, np.float64)

    def loss(scale, right):
        scaled = sparse.Sparse(scale * stored.values, structure, stored.violates_sparsity)
        return weights @ stepping.factorise(scaled).solve(right)

    adjoint = np.linalg.solve(matrix.T, weights)
    close(with_gradient(loss, 1.0, right), (adjoint @ right, -adjoint @ right, adjoint), 1e-9)


@sliced("lower, upper", BANDS)
@pytest.mark.parametrize("method", ["Rodas5P", "Radau5"])
def test_a_banded_stiff_system(method, lower, upper):
    matrix, y0, weights = banded_system(lower, upper)
    term = iso.ODETerm(product, jac_sparsity=iso.Banded(lower, upper))

    def loss(scale, y0):
        return weights @ solve(term, y0, args=scale * matrix, solver=named(method)).ys[0]

    value, in_matrix, in_start = exact_loss(matrix, y0, weights)
    close(with_gradient(loss, 1.0, y0), (value, np.sum(in_matrix * matrix), in_start), 0, 1e-6)


def chain_of_capacitors(n, is_grounded):
    """M y' = −k y, whose M is one connected block, and singular unless it `is_grounded`."""
    steps = np.diff(np.eye(n), axis=0)
    mass = steps.T @ steps + is_grounded * np.eye(n)
    term = iso.ODETerm(
        lambda t, y, k: -k * y,
        mass_matrix=scipy.sparse.csr_array(mass),
        jac_sparsity=iso.Banded(1, 1),
    )
    y0 = np.cos(np.pi * (n - 3) * (np.arange(n) + 0.5) / n)  # an eigenvector
    return term, y0, y0 @ mass @ y0 / (y0 @ y0)


@sliced(
    "n, is_grounded",
    [(sparse_mass._LARGEST_BLOCK, False), *((n, True) for n in around(sparse_mass._LARGEST_BLOCK))],
    thorough=[(sparse_mass._LARGEST_BLOCK, False), (sparse_mass._LARGEST_BLOCK + 1, True)],
)
def test_a_connected_sparse_mass_matrix(n, is_grounded):
    term, y0, capacity = chain_of_capacitors(n, is_grounded)
    found = with_gradient(lambda k: solve(term, y0, args=k, solver=iso.Rodas3P()).ys[0, 5], 2.0)
    end = y0[5] * np.exp(-2 / capacity)
    close(found, (end, -end / capacity), 1e-5)


@above_in_ci("n", auto._LARGEST_SWITCHED)
def test_auto_on_a_system_that_may_be_too_large_for_a_jacobian(n):
    rates = np.linspace(-2, 1, n)

    def total(rates):
        return solve(linear, np.ones(n), args=rates, solver=iso.Auto()).ys.sum()

    close(with_gradient(total, rates), (np.exp(rates).sum(), np.exp(rates)))


@above_in_ci("n", int(cut._MOST_ENTRIES**0.5))
def test_all_components_but_one_run_out_in_one_step(n):
    """Each drains into the last with a yield of its own."""
    yields, y0 = np.linspace(1, 2, n - 1), np.append(np.full(n - 1, 0.55), 0)

    def field(t, y, args):
        flows = jnp.where(y[:-1] > 0, 1.0, 0.0)
        return jnp.append(-flows, yields @ flows)

    def made(y0):
        return solve(field, y0, nonnegative=True, solver=iso.Bosh3()).ys[0, -1]

    close(with_gradient(made, y0), (yields @ y0[:-1], np.append(yields, 1)), 1e-5)


@above_in_ci("n", int(ties._MOST_NUMBERS**0.5))
def test_very_many_cells_that_fire_together(n):
    """With one drive they never part, so both ways give the whole derivative."""
    event = iso.Event(lambda t, v, _: v - 1, affect=lambda t, v, _, fired: jnp.where(fired, 0, v))

    def final(drive):
        options = dict(args=drive, event=event, solver=iso.Heun(), max_steps=16)
        return solve_fixed(lambda t, v, i: i + 0 * v, np.zeros(n), 0.0, 1.0, 0.25, **options).ys[
            0, -1
        ]

    close(with_gradient(final, 1.6), (0.6, 1.0), 1e-10)


USUAL_BYTES, (FEWEST_USUAL, MOST_USUAL) = checkpoints._USUAL_BYTES, checkpoints._USUAL_COUNTS


@sliced(
    "n, steps",
    [
        *((1, steps) for steps in around(MOST_USUAL)),
        *((USUAL_BYTES // FEWEST_USUAL, steps) for steps in around(FEWEST_USUAL)),
        (checkpoints._MOST_BYTES // checkpoints._FEWEST // 8, 20),
    ],
    thorough=[
        (1, MOST_USUAL),
        (1, MOST_USUAL + 1),
        (USUAL_BYTES // FEWEST_USUAL, FEWEST_USUAL + 1),
    ],
)
def test_as_many_steps_as_there_are_checkpoints_or_more(n, steps):
    """Euler's steps of y' = −k t y multiply the state by known factors."""

    def total(k):
        options = dict(args=k, solver=iso.Euler(), max_steps=steps)
        field = lambda t, y, k: -k * t * y  # noqa: E731
        return solve_fixed(field, jnp.ones(n), 0.0, 1.0, 1 / steps, **options).ys.mean()

    shares = np.arange(steps) / steps**2
    end = np.prod(1 - 2 * shares)
    close(with_gradient(total, 2.0), (end, -end * np.sum(shares / (1 - 2 * shares))), 1e-9)


@pytest.mark.thorough
def test_a_backward_solve_over_more_steps_than_it_has_marks():
    def final(k, longest):
        controller = iso.PIDController(1e-8, 1e-8, dtmax=longest)
        options = dict(stepsize_controller=controller, adjoint=iso.BacksolveAdjoint())
        solution = solve(linear, 1.0, args=k, **options)
        return solution.ys[0], solution.stats["num_accepted_steps"]

    run = jax.jit(jax.value_and_grad(final, has_aux=True))
    for share in 0.5, 1.5, 5:
        (value, steps), gradient = run(-1.0, 1 / (share * trail._HINTS))
        assert (steps > trail._HINTS) == (share > 1)
        close((value, gradient), (1 / np.e, 1 / np.e))


BATCHES = [
    *(("Rodas3P", n) for n in around(int(lockstep._TINY_STEP**0.5))),
    *(("Bosh3", n) for n in around(int(precision._LEAST_ENTRIES**0.5) - 1)),
    *(("Bosh3", n) for n in around(int(lockstep._LARGE_MATRIX**0.5) - 1)),
]


@sliced("method, n", BATCHES, thorough=[BATCHES[0], *BATCHES[-2:]])
def test_a_batch_that_fills_no_whole_number_of_chunks(method, n):
    matrix, _, weights = linear_system(n)
    starts = np.random.default_rng(0).normal(size=(lockstep._MOST_MEMBERS + 3, n))
    shares = np.linspace(1, 2, len(starts))

    def loss(matrix, starts):
        ends = jax.vmap(lambda y0: solve(product, y0, args=matrix, solver=named(method)).ys[0])
        return shares @ ends(starts) @ weights / len(starts)

    value, in_matrix, in_start = exact_loss(matrix, shares @ starts / len(starts), weights)
    right = value, in_matrix, np.outer(shares, in_start) / len(starts)
    close(with_gradient(loss, matrix, starts), right, 0, 1e-6)


@above_in_ci("size", call._CPU_CHUNK)
def test_an_ensemble_of_one_chunk_or_more(size):
    def ends(rates):
        return iso.ensemble(lambda k: solve(linear, 1.0, args=k, solver=iso.Bosh3()).ys[0], rates)

    rates = np.linspace(-1, 1, size)
    close(ends(rates), np.exp(rates), 1e-5)  # outside a transformation, the cores share it
    close(with_gradient(lambda k: ends(k).sum(), rates), (np.exp(rates).sum(), np.exp(rates)), 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("count", around(piecewise._MOST_COMPARED))
def test_a_path_finds_each_of_its_pieces(count):
    random = np.random.default_rng(count)
    ts, ys = np.cumsum(random.uniform(0.5, 1, count)), random.normal(size=count)
    between, weights = ts[:-1] + 0.3 * np.diff(ts), random.normal(size=count - 1)

    def loss(ys, times):
        return weights @ jax.vmap(iso.LinearInterpolation(ts, ys).evaluate)(times)

    hats = np.array([np.interp(between, ts, unit) for unit in np.eye(count)])
    right = ys @ hats @ weights, hats @ weights, weights * np.diff(ys) / np.diff(ts)
    close(with_gradient(loss, ys, between), right, 1e-10)


@pytest.mark.parametrize("length", around(rows._MOST_MASKED))
def test_a_batch_of_rows_on_a_tpu(length, as_on_tpu):
    arrays, weights = np.random.default_rng(0).normal(size=(2, 2, length))
    members, sources, targets = np.arange(2), np.array([0, length - 1]), np.array([length - 1, 7])

    def loss(arrays):
        moved = jax.vmap(lambda array, i, j: set_row(array, j, row(array, i)))
        return jnp.sum(weights * moved(arrays, sources, targets))

    gradient = weights.copy()
    gradient[members, sources] += weights[members, targets]
    gradient[members, targets] = 0
    close(with_gradient(loss, arrays), (np.sum(gradient * arrays), gradient), 1e-9)


# Each is an operation of `linalg`, and the same in NumPy or SciPy.
SMALL_SYSTEMS = {
    "solve": (lambda a: linalg.solve(a[::-1], a[0]), lambda a: np.linalg.solve(a[::-1], a[0])),
    "det": (lambda a: linalg.det(a[::-1]), lambda a: np.linalg.det(a[::-1])),
    "cholesky": (lambda a: linalg.cholesky(a @ a.T), lambda a: np.linalg.cholesky(a @ a.T)),
    "solve_triangular": (
        lambda a: linalg.solve_triangular(a, a[0]),
        lambda a: scipy.linalg.solve_triangular(a, a[0]),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("n", around(written_out.LARGEST))
@pytest.mark.parametrize("name", SMALL_SYSTEMS)
def test_a_matrix_small_enough_to_be_written_out(name, n):
    (ours, theirs), matrix = SMALL_SYSTEMS[name], linear_system(n)[0] / 5
    weights = np.random.default_rng(0).normal(size=np.shape(theirs(matrix)))
    nudges = 1e-6 * np.eye(n * n).reshape(-1, n, n)
    changes = [np.sum(weights * (theirs(matrix + e) - theirs(matrix - e))) for e in nudges]
    right = np.sum(weights * theirs(matrix)), np.reshape(changes, (n, n)) / 2e-6
    close(with_gradient(lambda a: jnp.sum(weights * ours(a)), matrix), right, 1e-6, 1e-7)


def triangular(n):
    """Its eigenvalues are its diagonal, of which the first stands out."""
    matrix = np.tril(linear_system(n)[0], -1) / 4 - np.diag(np.linspace(1, 2, n))
    matrix[0, 0] = 0.5
    return matrix


@above_in_ci("n", lyapunov._LARGEST_FUSED)
def test_the_largest_lyapunov_exponent(n):
    def largest(scale):
        options = dict(count=1, transient=20.0, solver=iso.Bosh3(), rtol=1e-7)
        matrix = scale * triangular(n)
        return analysis.lyapunov_exponents(product, np.zeros(n), 5.0, matrix, **options).exponents[
            0
        ]

    close(with_gradient(largest, 1.0), (0.5, 0.5), 1e-4)


@sliced("n", [(n,) for n in around(spectra._LEAST_BASIS)], thorough=[(spectra._LEAST_BASIS,)])
def test_one_eigenvalue_of_a_system_about_as_large_as_the_basis(n):
    def rightmost(scale):
        found = analysis.spectrum(product, 0, np.zeros(n), scale * triangular(n), count=1)
        return found.eigenvalues[0].real

    close(with_gradient(rightmost, 2.0), (1.0, 0.5), 1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "n, advice", list(zip(around(time_scales._LARGE_SIZE), ["Rodas5P()", "BDF()"]))
)
def test_the_solver_that_is_recommended_for_a_stiff_system(n, advice):
    rates = -np.geomspace(0.1, 1e6, n)
    options = dict(args=rates, solver=iso.Rodas3P(), saveat=iso.SaveAt(ts=np.linspace(0, 1, 21)))
    solution = solve(linear, np.ones(n), tol=1e-3, **options)
    assert analysis.stiffness(linear, solution, rates).recommendation == advice


@sliced("n", [(n,) for n in around(layout._FEW_LEAVES)])
def test_a_state_of_many_leaves(n):
    matrix, y0, weights = linear_system(n)

    def loss(y0):
        def field(t, y, args):
            return list(matrix @ jnp.stack(y))

        return weights @ jnp.stack(solve(field, list(y0), saveat=iso.SaveAt(ts=[0.5, 1])).ys)[:, 1]

    in_start = weights @ scipy.linalg.expm(matrix)
    close(with_gradient(loss, y0), (in_start @ y0, in_start), 1e-5, 1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize("n", [fences._MOST_UNFENCED // 2, fences._MOST_UNFENCED // 2 + 1])
def test_a_grid_whose_sums_are_fenced_or_not(n):
    rates = np.linspace(-2, 1, 2 * n).reshape(n, 2)

    def total(k):
        return solve(linear, jnp.ones_like(rates), args=k * rates).ys.sum()

    close(with_gradient(total, 1.0), (np.exp(rates).sum(), (rates * np.exp(rates)).sum()))
