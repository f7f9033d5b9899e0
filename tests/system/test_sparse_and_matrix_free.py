"""Sparse Jacobians and GMRES: accuracy, derivatives, memory and failures."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.linalg import expm

import isocline as iso
from benchmarks.problems import PROBLEMS, reference_error
from benchmarks.problems.large import diffusion_preconditioner, resized
from isocline._plumbing import equations
from isocline.linalg import GMRES

from ..support import close, decay, named, sharded, sliced, solve, solve_fixed

ITERATING = ["BDF", "Kvaerno3", "KenCarp4", "TRBDF2", "Sil3"]


@sliced(
    "name, route",
    [
        *itertools.product(
            ["brusselator_1d", "brusselator_2d"], ["BDF", "Rodas5P", "Radau5", "Auto"]
        ),
        ("brusselator_2d", "GMRES"),
        ("brusselator_2d", "plain GMRES"),
    ],
    quick=[("brusselator_1d", "Rodas5P")],
    thorough=[("brusselator_2d", "GMRES")],
)
def test_the_brusselators_reach_one_in_a_million(name, route):
    problem = PROBLEMS[name]
    if route.endswith("GMRES"):
        gmres = GMRES(diffusion_preconditioner if route == "GMRES" else None)
        solver, pattern = iso.BDF(linear_solver=gmres), None
    else:
        solver, pattern = named(route), iso.find_sparsity(problem.f, 0, problem.y0, problem.args)
    options = dict(args=problem.args, solver=solver, tol=2e-8 if "BDF" in str(solver) else 1e-7)
    solution = solve(
        iso.ODETerm(problem.f, jac_sparsity=pattern), problem.y0, 0, problem.t1, **options
    )
    assert reference_error(problem, solution.ys) < 1e-6
    stats = solution.stats
    assert stats["num_steps"] < 1200
    assert stats["num_factorisations"] < (0.15 if route == "BDF" else 1.01) * stats["num_steps"]
    if route == "GMRES":
        assert 0 < stats["num_linear_iterations"] < 5 * stats["num_steps"]


def ring(t, y, args):
    """Periodic, nonlinear, forced and not symmetric."""
    spread = args[0] * (jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1))
    return spread + args[1] * (jnp.roll(y, 1) * jnp.cos(t) - y * jnp.roll(y, -1))


RING = np.linspace(0.5, 1.5, 7), np.array([30.0, 2])
RING_PATTERN = sum(np.roll(np.eye(7), k, 0) for k in (-1, 0, 1))


def ring_loss(y0, args, solver, pattern=None, **options):
    term = iso.ODETerm(ring, jac_sparsity=pattern)
    solution = solve(term, y0, args=args, solver=solver, saveat=iso.SaveAt(ts=[0.01, 1]), **options)
    return jnp.sum(solution.ys**2 * np.arange(7.0)[None])


@pytest.fixture(scope="module")
def dense_gradient():
    return jax.jit(jax.grad(lambda *x: ring_loss(*x, iso.Tsit5(), tol=1e-11), (0, 1)))(*RING)


def jacobi(v, t, y, args, h_gamma):
    return (v + 0.1 * jnp.roll(v, 1)) / (1 + 2 * h_gamma * args[0])


ADJOINTS = ["RecursiveCheckpointAdjoint", "ForwardSensitivity", "InterpolatingAdjoint"]


@sliced(
    "method, route, adjoint",
    [
        *itertools.product(["Rodas5P", "Radau5", "Auto", *ITERATING[:3]], ["sparse"], ADJOINTS),
        *itertools.product(ITERATING[:3], ["GMRES"], ADJOINTS),
    ],
    thorough=[("BDF", "sparse", ADJOINTS[0]), ("BDF", "GMRES", ADJOINTS[0])],
)
def test_gradients_agree_with_the_dense_route(method, route, adjoint, dense_gradient):
    solver = (
        getattr(iso, method)(linear_solver=GMRES(jacobi)) if route == "GMRES" else named(method)
    )
    options = dict(pattern=RING_PATTERN if route == "sparse" else None, adjoint=named(adjoint))
    found = jax.jit(jax.grad(lambda *x: ring_loss(*x, solver, tol=1e-9, **options), (0, 1)))(*RING)
    close(found, dense_gradient, 1e-5)


@sliced("method", ["Rodas5P", "Radau5", "BDF"], thorough=["Rodas5P"])
def test_a_gradient_by_blocks_on_a_small_grid(method):
    problem = resized("brusselator_2d", 8)

    def loss(args, pattern):
        term = iso.ODETerm(problem.f, jac_sparsity=pattern)
        return solve(term, problem.y0, args=args, solver=named(method)).ys[0, 5]

    pattern = iso.find_sparsity(problem.f, 0, problem.y0, problem.args)
    close(*(jax.grad(loss)(problem.args, each) for each in (pattern, None)), 1e-5)


@sliced("route", ["sparse", "GMRES"])
def test_second_derivatives_of_a_sharded_batch(route):
    def second(solver, **options):
        def loss(rate):
            return ring_loss(RING[0], jnp.stack([30, rate]), solver, tol=1e-9, **options)

        return jax.vmap(jax.jacfwd(jax.grad(loss)))

    own = (
        second(iso.BDF(), pattern=RING_PATTERN)
        if route == "sparse"
        else second(iso.BDF(linear_solver=GMRES()))
    )
    rates = np.linspace(1, 2, 4)
    close(sharded(own)(rates), second(iso.Tsit5())(rates), 1e-4)


@sliced(
    "method",
    ["Rodas3P", "Radau5", "ImplicitEuler", *ITERATING],
    thorough=["Radau5"],
)
def test_fixed_steps_are_those_of_the_dense_route(method):
    def end(solver, pattern=None):
        term = iso.ODETerm(ring, jac_sparsity=pattern)
        return solve_fixed(term, RING[0], 0.0, 1.0, 0.1, args=RING[1], solver=solver).ys

    expected = end(named(method))
    close(end(named(method), scipy.sparse.coo_matrix(RING_PATTERN)), expected, 1e-9)
    if method not in ("Rodas3P", "Radau5"):
        close(end(getattr(iso, method)(linear_solver=GMRES())), expected, 1e-8)


def stiffness_and_mass(n):
    """Linear finite elements for the heat equation."""
    beside = np.eye(n, k=1) + np.eye(n, k=-1)
    return (n + 1) * (beside - 2 * np.eye(n)), (beside + 4 * np.eye(n)) / (6 * (n + 1))


def mass_case(kind):
    stiffness, mass = stiffness_and_mass(12)
    if kind == "diagonal":
        mass = np.diag(mass.sum(axis=1) * (np.arange(12) % 3 != 1))
    elif kind == "floating":  # singular, with no zero row
        mass = np.kron(np.eye(6), [[1, -1], [-1, 1]]) / 50
    elif kind == "dirichlet":
        mass[[0, -1]] = 0
    return stiffness, mass


@sliced(
    "kind, route",
    [
        *itertools.product(
            ["elements", "diagonal", "floating", "dirichlet"], ["Rodas5P", "Radau5", "BDF"]
        ),
        *itertools.product(["elements", "diagonal", "dirichlet"], ["GMRES"]),
    ],
    thorough=[("floating", "BDF"), ("elements", "GMRES"), ("diagonal", "Rodas5P")],
)
def test_sparse_and_diagonal_mass_matrices(kind, route):
    (stiffness, mass), y0 = mass_case(kind), np.linspace(1, 2, 12)
    given = np.diag(mass) if kind == "diagonal" else scipy.sparse.csr_array(mass)
    term = iso.ODETerm(lambda t, y, a: a @ y, mass_matrix=given, jac_sparsity=iso.Banded(1, 1))
    solver = iso.BDF(linear_solver=GMRES()) if route == "GMRES" else named(route)
    found = solve(term, y0, 0.0, 0.05, args=stiffness, solver=solver, tol=1e-9).ys[0]
    # Modes of the pencil, of which the infinitely fast ones are gone at once.
    times, modes = np.linalg.eig(np.linalg.solve(stiffness, mass))
    is_slow = np.abs(times) > 1e-12
    decays = np.where(is_slow, np.exp(0.05 / np.where(is_slow, times, -1)), 0)
    close(found, (modes @ (decays * np.linalg.solve(modes, y0))).real, atol=1e-7)


@pytest.mark.thorough
def test_a_complex_pytree_in_float32_and_reverse_time():
    stiffness = stiffness_and_mass(6)[0].astype(np.float32)

    def field(t, y, args):
        return {"a": -(1 + 1j) * (stiffness + 0j) @ y["a"], "b": y["a"][-1].real}

    y0 = {"a": np.ones(6, np.complex64), "b": np.float32(0)}
    term = iso.ODETerm(field, jac_sparsity=iso.find_sparsity(field, 0, y0))
    ys = solve(term, y0, 0.0, -1.0, solver=iso.Rodas4P(), tol=1e-5).ys
    close(ys["a"][0], expm((1 + 1j) * stiffness).sum(axis=1), atol=1e-4)


@sliced("route", ["sparse", "GMRES"], thorough=["sparse", "GMRES"])
def test_a_root_at_zero_and_a_field_with_no_forward_mode(route):
    root = jax.custom_vjp(jnp.sqrt)
    root.defvjp(lambda y: (jnp.sqrt(y), y), lambda y, c: (c / (2 * jnp.sqrt(y)),))

    def field(t, y, args):
        return 1 + jnp.pad(root(y[:-1]), (1, 0)) - jnp.where(np.arange(5) > 0, 1e3 * y, 0)

    solver = iso.BDF(linear_solver=GMRES() if route == "GMRES" else None)
    found = solve(iso.ODETerm(field, jac_sparsity=iso.Banded(1, 0)), np.zeros(5), solver=solver)
    close(found.ys, solve(field, np.zeros(5)).ys, 1e-5)


@sliced(
    "method", ["Rodas5P", "Radau5", "BDF", "Kvaerno3", "Auto"], quick=["Rodas5P"], thorough=["BDF"]
)
def test_a_wrong_pattern_is_named(method):
    term = iso.ODETerm(ring, jac_sparsity=iso.Banded(1, 1))  # it lacks the corners
    with pytest.raises(
        iso.SolverError, match=r"outside `jac_sparsity`.*row of y\[[06]\]"
    ) as caught:
        solve(term, RING[0], args=RING[1] * [100, 1], solver=named(method))
    assert caught.value.result == iso.RESULTS.wrong_sparsity
    assert caught.value.solution.stats["num_steps"] < (200 if method == "Auto" else 2)


@pytest.mark.thorough
def test_a_right_pattern_is_not_refused_for_rounding():
    def field(t, y, _):
        uptake = y / (1e-3 + y)  # its derivative is a difference of nearly equal terms
        return jnp.pad(uptake[:-1], (1, 0)) - uptake + 30 * (jnp.pad(y[:-1], (1, 0)) - y)

    y0 = np.float32(np.arange(200) < 9)  # and the front underflows
    term, options = (
        iso.ODETerm(field, jac_sparsity=iso.Banded(1, 0)),
        dict(solver=iso.Rodas5P(), tol=1e-5),
    )
    close(solve(term, y0, **options).ys, solve(field, np.float64(y0)).ys, atol=1e-4)


@pytest.mark.thorough
def test_gmres_resolves_the_derivative_of_a_trace_species():
    stiffness = 21 * stiffness_and_mass(20)[0]

    def end(rate):
        def field(t, y, _):
            return {"main": -y["main"] * rate, "trace": rate * stiffness @ y["trace"]}

        options = dict(
            solver=iso.BDF(linear_solver=GMRES()), rtol=1e-7, atol={"main": 1e-7, "trace": 1e-22}
        )
        ys = iso.solve(field, {"main": 1.0, "trace": np.full(20, 1e-15)}, [0, 0.1], **options).ys
        return 1e15 * ys["trace"][1]

    close(jax.jacfwd(end)(1.0), 0.1 * stiffness @ expm(0.1 * stiffness).sum(axis=1), 1e-4)


@pytest.mark.thorough
def test_a_weak_entry_that_appears_later_spoils_no_gradient_silently():
    def end(coupling, throw=False):
        def field(t, y, _):
            return -y + jnp.where(t > 0.5, coupling, 0) * y[::-1]

        term = iso.ODETerm(field, jac_sparsity=iso.Banded(0, 0))
        return solve(term, np.array([1.0, 2]), solver=iso.BDF(), throw=throw).ys[0, 0]

    value, gradient = jax.value_and_grad(end)(1e-3)
    close(value, (np.cosh(5e-4) + 2 * np.sinh(5e-4)) / np.e, 1e-5)
    assert np.isnan(gradient)
    with pytest.raises(Exception, match="derivative is NaN.*lack an entry"):
        jax.jvp(lambda coupling: end(coupling, throw=True), (1e-3,), (1.0,))[1].block_until_ready()


@pytest.mark.thorough
def test_gmres_that_does_not_converge():
    stiffness = 41 * stiffness_and_mass(40)[0]

    def attempt(poison, max_steps):
        gmres = GMRES(lambda v, t, y, args, h_gamma: args * v, restart=2, max_iterations=4)
        options = dict(solver=iso.BDF(linear_solver=gmres), max_steps=max_steps, throw=False)
        return solve(
            lambda t, y, _: stiffness @ y, np.ones(40), args=np.array(poison), tol=1e-4, **options
        )

    solution = attempt(1.0, 9999).check()
    close(solution.ys[0], expm(stiffness).sum(axis=1), atol=1e-3)
    assert solution.stats["num_rejected_steps"] < 0.1 * solution.stats["num_steps"]
    assert "because GMRES did not converge in longer steps" in attempt(1.0, 150).explain()
    assert attempt(np.nan, 9999).result in (iso.RESULTS.stagnation, iso.RESULTS.max_steps_reached)
    assert "GMRES did not converge" in attempt(np.nan, 9999).explain()


@sliced("route", ["BDF", "Rodas5P", "Radau5", "GMRES"], quick=["BDF"], thorough=["GMRES"])
def test_nothing_of_size_n_squared_is_formed(route):
    problem = resized("brusselator_1d", 50_000)
    solver = iso.BDF(linear_solver=GMRES()) if route == "GMRES" else named(route)
    term = iso.ODETerm(problem.f, jac_sparsity=iso.Banded(2, 2), mass_matrix=np.ones(100_000))

    def loss(args):
        return solve(term, problem.y0, args=args, solver=solver, throw=False).ys.sum()

    for equation in equations(jax.make_jaxpr(jax.grad(loss))(problem.args).jaxpr):
        assert all(np.prod(getattr(v.aval, "shape", ())) < 100 * 100_000 for v in equation.outvars)


def test_a_dense_jacobian_that_would_not_fit_is_refused():
    with pytest.raises(ValueError, match="11585 unknowns.*`jac_sparsity`.*GMRES"):
        solve(decay, np.ones(20_000), solver=iso.Rodas5P())
    hub = scipy.sparse.eye_array(20_000, format="lil")
    hub[0, :] = 1
    with pytest.raises(ValueError, match="Even reordered.*GMRES"):
        solve(iso.ODETerm(decay, jac_sparsity=hub), np.ones(20_000), solver=iso.BDF())


def test_mistakes_are_named():
    def attempt(solver=iso.BDF(), **of_term):
        solve(iso.ODETerm(decay, **of_term), np.ones(3), solver=solver)

    with pytest.raises(ValueError, match=r"`jac_sparsity` has shape \(2, 2\), but the state has 3"):
        attempt(jac_sparsity=np.eye(2))
    with pytest.raises(TypeError, match="`jac_sparsity` must be a boolean matrix"):
        attempt(jac_sparsity=(1, 1))
    with pytest.raises(TypeError, match="`jac_sparsity` must be known while tracing"):
        jax.jit(lambda pattern: attempt(jac_sparsity=pattern))(np.eye(3))
    with pytest.raises(TypeError, match="traced must be given as its diagonal"):
        jax.jit(lambda m: attempt(jac_sparsity=np.eye(3), mass_matrix=m))(np.eye(3))
    with pytest.raises(ValueError, match="cannot be combined with `jac_sparsity`"):
        attempt(jac_sparsity=np.eye(3), jac=decay)
    with pytest.raises(ValueError, match="`lower` must be an integer of at least 0"):
        iso.Banded(-1, 0)
    with pytest.raises(ValueError, match="`linear_solver` must be None.*`BDF`"):
        iso.Rodas5P(linear_solver=GMRES())
    with pytest.raises(TypeError, match="`linear_solver` must be None or"):
        iso.BDF(linear_solver=GMRES)
    with pytest.raises(ValueError, match="`preconditioner` must return a pytree like"):
        attempt(iso.BDF(linear_solver=GMRES(lambda v, *_: v[1:])))
    with pytest.raises(TypeError, match=r"`preconditioner` has the signature \(v\)"):
        GMRES(lambda v: v)
