"""Models of real size on the compiled route: seeded networks, written one reaction at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import isocline as iso
from benchmarks.problems.reactions import TS, reaction_network

from ..support import close, named, sharded, sliced

network_of = functools.cache(reaction_network)
COMPILED = "compiled route"


@functools.cache
def reference_of(species):
    return network_of(species).reference()


def error_of(ys, expected):
    """Relative to each species' peak."""
    return np.max(np.abs(ys - expected) / (np.abs(expected).max(axis=0) + 1e-6))


METHODS = ["Auto", "Rodas5P", "BDF", "Radau5", "Kvaerno5", "KenCarp4"]


@sliced(
    "species, method",
    [(species, method) for species in (30, 100, 300) for method in METHODS],
    thorough=[
        (100, "Radau5"),
        (100, "Auto"),
        (100, "Kvaerno5"),
        (100, "BDF"),
    ],
)
def test_a_network_meets_scipy(species, method):
    network = network_of(species)
    solution = iso.solve(network.f, network.y0, TS, network.k, solver=named(method), rtol=1e-7)
    assert COMPILED in solution.explain()
    assert error_of(solution.ys, reference_of(species)) < 2e-5
    assert solution.stats["num_steps"] < 3000


@sliced("species", [(30,), (300,)], quick=[(30,)], thorough=[(300,)])
def test_the_pattern_of_a_network_is_exact(species):
    network = network_of(species)
    found = iso.find_sparsity(network.f, 0, np.zeros(species), np.zeros_like(network.k))
    assert (found != network.sparsity).nnz == 0


def squares_of(network, **options):
    def loss(k, y0, rtol=1e-7):
        solution = iso.solve(network.f, y0, TS, k, rtol=rtol, **options)
        return jnp.sum(solution.ys**2), solution

    return loss


@pytest.mark.thorough
def test_both_routes_take_the_same_steps_and_give_the_same_gradient():
    network = network_of(30)

    def on(native):
        loss = squares_of(network, solver=iso.Rodas5P(), native=native)
        slope, solution = jax.grad(loss, has_aux=True)(network.k, network.y0)
        assert (COMPILED in solution.explain()) == native
        return solution, slope * network.k

    (compiled, slope), (on_xla, slope_on_xla) = on(True), on(False)
    assert abs(int(compiled.stats["num_steps"]) - int(on_xla.stats["num_steps"])) <= 1
    assert error_of(compiled.ys, on_xla.ys) < 1e-7
    close(slope, slope_on_xla, 0, 1e-6 * np.linalg.norm(slope))


@sliced(
    "species, method",
    [(species, method) for species in (30, 100, 300) for method in METHODS],
    thorough=[(100, "Auto")],
)
def test_the_gradient_of_a_network_meets_differences(species, method):
    network, rng = network_of(species), np.random.default_rng(0)
    point, loss = (network.k, network.y0), squares_of(network, solver=named(method))
    slopes, solution = jax.grad(loss, (0, 1), has_aux=True)(*point)
    assert COMPILED in solution.explain()
    for i, (x, slope) in enumerate(zip(point, slopes)):
        step = 1e-4 * x * rng.normal(size=len(x))
        ends = [loss(*point[:i], x + own, *point[i + 1 :], 1e-11)[0] for own in (step, -step)]
        close(slope @ step, (ends[0] - ends[1]) / 2, 0, 1e-8 * np.linalg.norm(x * slope))


@pytest.mark.thorough
def test_float32_and_nonnegative():
    network = network_of(30)
    y0, k = network.y0.astype(np.float32), network.k.astype(np.float32)
    with jax.enable_x64(False):
        solution = iso.solve(network.f, y0, TS, k, nonnegative=True)
    assert COMPILED in solution.explain() and solution.ys.min() >= 0
    assert error_of(solution.ys, reference_of(30)) < 5e-3


def chain_matrix(n):
    return np.eye(n, k=-1) - np.eye(n)


def chain(t, y, k):
    """Rates one by one, times a stoichiometric matrix. The last rate is used by no species."""
    rates = [k[i] * y[i] for i in range(len(y))]
    return np.pad(chain_matrix(len(y)), ((0, 0), (0, 1))) @ jnp.stack([*rates, k[-1]])


@pytest.mark.thorough
def test_a_constant_matrix_stays_sparse_under_shard_map():
    n = 140  # a dense one of this size would go to XLA
    ks = np.random.default_rng(0).uniform(1, 1e3, (2, n + 1))
    solution = sharded(jax.vmap(lambda k: iso.solve(chain, np.ones(n), [0, 0.5], k)))(ks)
    assert COMPILED in solution.explain()
    expected = [scipy.linalg.expm(0.5 * chain_matrix(n) * k[:-1]).sum(axis=1) for k in ks]
    close(solution.ys[:, -1], np.stack(expected), 1e-4, 1e-8)


@pytest.mark.parametrize("rate", [5, 12], ids=["used", "unused"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_rate_that_is_not_finite_ends_the_solve_by_name(rate, value):
    k = np.ones(13)
    k[rate] = value
    solution = iso.solve(chain, np.ones(12), [0, 1], k, throw=False, native=True)
    assert solution.result == iso.RESULTS.nonfinite_input
    assert f"args[{rate}]" in solution.explain()


@sliced(
    "method, form",
    [(m, form) for m in ("Rodas5P", "BDF", "Radau5") for form in ("diagonal", "traced", "sparse")],
    quick=[("Rodas5P", "diagonal")],
    thorough=[("BDF", "traced"), ("Radau5", "sparse")],
)
def test_algebraic_rows_with_a_zero_diagonal(method, form):
    """x' = −k u, where 0 = v − x stands in the row of u, and 0 = u − v² in that of v."""
    n, rates = 40, np.logspace(-1, 3, 40)

    def field(t, y, args):
        x, u, v = y.reshape(3, n)
        return jnp.concatenate([-rates * u, v - x, u - v**2])

    def solved(diagonal):
        y0 = np.concatenate([np.ones(n), np.full(2 * n, 0.9)])
        options = dict(mass_matrix=diagonal)
        if form == "sparse":
            pattern = iso.find_sparsity(field, 0, y0)
            options = dict(mass_matrix=scipy.sparse.diags_array(diagonal), jac_sparsity=pattern)
        return iso.solve(field, y0, [0, 1], solver=named(method), rtol=1e-8, **options)

    solution = (jax.jit(solved) if form == "traced" else solved)(np.repeat([1.0, 0, 0], n))
    assert COMPILED in solution.explain()
    x = 1 / (1 + rates)
    close(solution.ys[-1], np.concatenate([x, x**2, x]), 1e-5)


def test_an_infinite_entry_is_repaired_by_one_quotient():
    n = 40

    def field(t, y, args):
        return jnp.concatenate([1 - 1e3 * jnp.sqrt(y[:1]), y[:-1] - y[1:]])

    solution = iso.solve(field, np.zeros(n), [0, 1], solver=iso.Rodas5P(), atol=1e-14)
    assert COMPILED in solution.explain()
    close(solution.ys[-1, :2], 1e-6 * np.array([1, 1 - np.exp(-1)]), 1e-4)
    # Nine evaluations for each step and two to start, and not one for each column.
    assert solution.stats["num_field_evaluations"] - 9 * solution.stats["num_steps"] < n


def test_a_field_that_cannot_be_read_gets_a_dense_jacobian():
    def root(x):
        return jax.lax.while_loop(lambda r: abs(r * r - x) > 1e-14, lambda r: (r + x / r) / 2, x)

    solution = iso.solve(lambda t, y, _: -1e4 * (root(y) - 2), 1.0, [0, 1], solver=iso.Rodas5P())
    assert COMPILED in solution.explain() and solution.stats["num_steps"] < 100
    close(solution.ys[-1], 4)


@sliced("n", [(4096,), (4097,)], thorough=[(4096,), (4097,)])
def test_beyond_the_stated_size_a_stiff_solve_falls_back(n):
    rates, options = np.logspace(-1, 4, n), dict(jac_sparsity=iso.Banded(0, 0), solver=iso.BDF())
    solution = iso.solve(lambda t, y, _: -rates * y, np.ones(n), [0, 1], **options)
    assert (COMPILED if n == 4096 else "more than 4,096 states") in solution.explain()
    close(solution.ys[-1], np.exp(-rates), 1e-3, 1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_mass", [False, True])
def test_a_cube_takes_the_sparse_lu_unless_dense_factors_would_be_kept(has_mass):
    def heat(t, y, rate):
        padded = jnp.pad(y, 1)
        around = sum(jnp.roll(padded, shift, axis) for shift in (-1, 1) for axis in range(3))
        return rate * (around[1:-1, 1:-1, 1:-1] - 6 * y)

    wave = np.sin(np.pi * np.arange(1, 11) / 11)
    y0, decay = np.einsum("i,j,k", wave, wave, wave), 6 * (1 - np.cos(np.pi / 11))
    pattern, mass = iso.find_sparsity(heat, 0, y0, 1.0), np.ones(1000) if has_mass else None

    def end(rate):
        options = dict(solver=iso.BDF(), jac_sparsity=pattern, mass_matrix=mass, rtol=1e-7)
        solution = iso.solve(heat, y0, [0, 1], rate, **options)
        return jnp.sum(solution.ys[-1]) / y0.sum(), solution

    (value, solution), slope = jax.value_and_grad(end, has_aux=True)(2.0)
    assert (COMPILED in solution.explain()) != has_mass
    close((value, slope), (np.exp(-2 * decay), -decay * np.exp(-2 * decay)), 1e-4)
