"""Mass matrices and index-1 DAEs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from scipy.linalg import expm

import isocline as iso
from isocline.system.row_reduction import reduce_rows

from ..support import close, decay, named, sharded, sliced, solve

METHODS = ["Rodas5P", "Radau5", "BDF"]
ADJOINTS = ["RecursiveCheckpointAdjoint", "ForwardSensitivity", "InterpolatingAdjoint"]
reduced = jax.jit(reduce_rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_rank_is_found_whatever_the_units(dtype):
    rng, n = np.random.default_rng(0), 7
    for rank in list(range(n + 1)) * 8:
        matrix = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, n))
        matrix = (10 ** rng.uniform(-9, 3, (n, 1)) * matrix).astype(dtype)
        stiffness = np.abs(matrix).max(axis=1) * 10 ** rng.uniform(-6, 6, n).astype(dtype)
        rows, (reduced_mass, is_algebraic, *_) = reduced(matrix, stiffness)
        assert is_algebraic.sum() == n - rank
        close(np.diag(reduced_mass), ~is_algebraic)
        assert np.all(
            np.abs(rows @ matrix - reduced_mass)
            <= 300 * np.finfo(dtype).eps * (abs(rows) @ abs(matrix))
        )


def test_the_rank_of_a_floating_chain_of_unlike_capacitors():
    incidence = np.diff(np.eye(7), axis=0)
    for seed in range(20):
        capacitances = 10 ** np.random.default_rng(seed).uniform(-12, -3, 6)
        assert reduced(incidence.T * capacitances @ incidence)[1].is_algebraic.sum() == 1


def circuit(p, method, adjoint=ADJOINTS[0], sign=1.0, **options):
    """(a u + b v)' = -k (a u + b v) and u = c v + sin t, mixed so that no row is zero."""
    a, b, k, c, u0, t0, t1 = p

    def field(t, y, _):
        leak, gap = -k * (a * y["u"] + b * y["v"]), jnp.sinh(y["u"] - c * y["v"] - jnp.sin(t))
        return {"u": leak + gap, "v": 2 * leak - gap}

    term = iso.ODETerm(field, mass_matrix=[[a, b], [2 * a, 2 * b]])
    saveat = iso.SaveAt(t0=True, ts=[sign * 0.5], t1=True)
    options |= dict(solver=named(method), adjoint=named(adjoint), saveat=saveat, tol=1e-9)
    return solve(term, {"u": u0, "v": 1.0}, sign * t0, sign * t1, **options).ys["v"]


def circuit_exactly(p, sign=1.0):
    a, b, k, c, u0, t0, t1 = p
    ts = sign * jnp.array([t0, 0.5, t1])
    return ((a * u0 + b) * jnp.exp(-k * (ts - ts[0])) - a * jnp.sin(ts)) / (a * c + b)


CIRCUIT = np.array([0.7, 1.3, 0.9, 0.4, 3.0, 0.1, 1.2])


@sliced("method", METHODS, quick=["BDF"], thorough=["Radau5"])
def test_an_inconsistent_start_is_corrected_in_both_directions(method):
    run = jax.jit(jax.vmap(lambda sign: circuit(CIRCUIT, method, sign=sign)))
    close(run(np.array([1.0, -1])), np.stack([circuit_exactly(CIRCUIT, s) for s in (1, -1)]))


@sliced(
    "method, adjoint",
    list(itertools.product(METHODS, ADJOINTS)),
    thorough=[("Rodas5P", ADJOINTS[0]), ("BDF", ADJOINTS[2])],
)
def test_derivatives_in_the_matrix_the_constraint_the_start_and_the_times(method, adjoint):
    weights = np.array([1.0, -2, 3])
    found = jax.jit(jax.grad(lambda p: weights @ circuit(p, method, adjoint)))(CIRCUIT)
    close(found, weights @ jax.jacfwd(circuit_exactly)(CIRCUIT), 1e-5)


@sliced("method", METHODS)
def test_second_derivatives_of_a_sharded_batch(method):
    def second(function):
        return jax.vmap(
            jax.jacfwd(jax.grad(lambda k: function(jnp.array(CIRCUIT).at[3].set(k))[2]))
        )

    slopes = np.array([0.4, 0.5, 0.6, 0.7])
    found = sharded(second(lambda p: circuit(p, method)))(slopes)
    close(found, second(circuit_exactly)(slopes), 1e-5)


@pytest.mark.thorough
def test_a_regular_complex_matrix_with_a_jacobian():
    mass, matrix = np.array([[2, 1j], [0, 1e-9]]), np.array([[-1, 1], [1e-9j, -1e-7]])
    term = iso.ODETerm(lambda t, y, _: matrix @ y, mass_matrix=mass, jac=lambda *_: matrix)
    solution = solve(term, np.ones(2, complex), solver=iso.Rodas4P())
    close(solution.ys[0], expm(np.linalg.solve(mass, matrix)).sum(axis=1))


def algebraic(t, y, args):
    """0 = g(z) for whichever `g` the weights pick."""
    x, z = y
    diode = 1e-12 * jnp.expm1(z * args[3] / 0.026) + z - 1
    return jnp.stack([z - x, args[0] * (z**2 + 1) + args[1] * (x - jnp.cos(t)) + args[2] * diode])


def test_a_start_that_cannot_be_corrected_is_named():
    def start(args, z, weight=1.0):
        term = iso.ODETerm(algebraic, mass_matrix=np.array([weight, 0]))
        options = dict(solver=iso.Rodas3P(), saveat=iso.SaveAt(t0=True), tol=1e-4, throw=False)
        return solve(term, np.array([1, z]), args=np.array(args, float), **options)

    assert start([1, 0, 0, 0], 0.7).result == iso.RESULTS.inconsistent_start
    assert "index is above 1" in start([0, 1, 0, 0], 1.0).explain()
    assert "`mass_matrix` is non-finite" in start([0, 0, 1, 1], 1.0, np.nan).explain()
    assert "y0[1] is NaN" in start([0, 0, 1, 1], np.nan).explain()
    for guess in (-5.0, 0.0, 3.0):
        ((x, z),) = start([0, 0, 1, 1], guess).check().ys
        close((x, 1e-12 * np.expm1(z / 0.026) + z), (1, 1), 1e-12)


@pytest.mark.exhaustive
def test_a_member_with_no_consistent_start_spoils_no_gradient():
    def loss(k):
        def member(c):
            def field(t, y, _):
                return jnp.stack([-k * y[1] * y[0], y[1] ** 2 - k * c])

            term = iso.ODETerm(field, mass_matrix=[1, 0])
            solution = solve(term, np.ones(2), solver=iso.Rodas5P(), throw=False)
            return jnp.where(iso.is_successful(solution.result), solution.ys[0, 0], 0)

        return jax.vmap(member)(np.array([1.0, -1])).sum()

    close(jax.grad(loss)(1.0), -1.5 / np.e)  # of exp(-k^1.5)


@sliced("method", METHODS, thorough=["BDF"])
def test_a_square_wave_and_an_ideal_diode(method):
    def field(t, y, args):
        steepness, is_square = args
        source = jnp.where(is_square, jnp.sign(jnp.cos(t)), jnp.cos(t))
        return jnp.stack([y[1], source - jnp.where(y[1] > 0, steepness, 1) * y[1]])

    term = iso.ODETerm(field, mass_matrix=[1, 0])
    for args, tol in itertools.product([(1, 1), (1e6, 0), (1e10, 0)], [1e-4, 1e-8]):
        options = dict(args=np.array(args, float), solver=named(method), throw=False)
        controller = iso.PIDController(tol, tol, jump_ts=[])  # it has to find the jump itself
        solution = solve(term, np.zeros(2), 0.0, 3.0, stepsize_controller=controller, **options)
        if method == "Rodas5P" and not args[1] and solution.result != iso.RESULTS.successful:
            close(
                solution.ts, np.pi / 2, 1e-3
            )  # it may stop at the kink, but never pass it wrongly
            continue
        expected = [np.pi - 3, -1] if args[1] else [np.sin(3) - 1 + 1 / args[0], np.cos(3)]
        close(solution.ys[0], np.array(expected), atol=50 * tol)


@pytest.mark.thorough
def test_a_high_pass_behind_a_stiff_source_in_float32():
    """Its first row is far stiffer than its second, which must therefore stay differential."""

    def field(t, y, source_resistance):
        return jnp.stack([(5 - y[0]) / source_resistance, -y[1] / 1e6])

    term = iso.ODETerm(field, mass_matrix=np.array([[1e-9, -1e-9], [-1e-9, 1e-9]]))
    for resistance in np.float32([[1], [1e-2]]):
        options = dict(args=resistance.reshape(()), solver=iso.Rodas5P(), tol=1e-4)
        close(solve(term, np.zeros(2, np.float32), 0.0, 1e-3, **options).ys[0, 1], 5 / np.e, 1e-3)


@sliced("method", METHODS, thorough=["Rodas5P"])
def test_a_titration_beside_a_large_component(method):
    """Its start lies far below the other component, and its equation has a negative root too."""

    def field(t, y, args):
        return jnp.stack([0 * y[0], y[1] - 1e-14 / y[1] - (1e-6 - 1e-3 * t)])

    options = dict(rtol=1e-6, atol=1e-18, solver=named(method), nonnegative=True)
    ys = iso.solve(field, np.array([300, 1e-9]), [0, 1], mass_matrix=[1, 0], **options).ys
    close(ys[:, 1], np.array([np.roots([1, -c, -1e-14]).max() for c in (1e-6, 1e-6 - 1e-3)]), 1e-5)


def test_mistakes_are_named():
    def attempt(mass_matrix, solver=iso.Rodas5P(), **options):
        solve(iso.ODETerm(decay, mass_matrix=mass_matrix), np.ones(2), solver=solver, **options)

    for solver in (iso.Tsit5(), iso.Kvaerno5()):
        with pytest.raises(ValueError, match="cannot take a `mass_matrix`. Use `Rodas5P.*BDF"):
            attempt(np.eye(2), solver)
    with pytest.raises(ValueError, match=r"`mass_matrix` has shape \(3, 3\), but the state has 2"):
        attempt(np.eye(3))
    with pytest.raises(TypeError, match="`mass_matrix` must be a constant"):
        attempt(lambda t: np.eye(2))
    with pytest.raises(ValueError, match="`mass_matrix` is complex, but `y0` is not"):
        attempt(1j)
    with pytest.raises(ValueError, match="`nonnegative` works by shortening steps"):
        attempt(1.0, nonnegative=True, dt0=0.1, stepsize_controller=iso.ConstantStepSize())
    with pytest.raises(ValueError, match="`BacksolveAdjoint` cannot take a `mass_matrix`"):
        attempt(1.0, adjoint=iso.BacksolveAdjoint())


def discharge(t, y, args):
    """Of 1 µF through 1 kΩ and a diode, whose voltage is the second entry."""
    current = (y[0] - y[1]) / 1e3
    return jnp.stack([-current, current - 1e-14 * jnp.expm1(y[1] / 0.026)])


@sliced("method", METHODS, quick=["Rodas5P"])
def test_a_diode_is_started_from_any_guess_at_which_it_is_finite(method):
    def run(y0):
        options = dict(mass_matrix=[1e-6, 0], solver=named(method), throw=False)
        return iso.solve(discharge, np.array(y0), [0, 2e-3], **options)

    for guess in (12.0, 18.0, 0.0, -12.0, -1e6):
        ys = run([12, guess]).check().ys
        close((ys[0, 1], ys[1, 0]), (0.721535, 2.218554), 2e-5)
    assert "-inf for y[1]" in run([24.0, 24.0]).explain()


@sliced("form", ["dense", "sparse"], thorough=["dense"])
def test_the_row_that_overflows_is_named_although_rows_are_combined(form):
    def field(t, y, args):
        return jnp.stack([-y[0], jnp.exp(y[1]) - y[0]])

    matrix, options = np.array([[1.0, 1], [2, 2]]), {}
    if form == "sparse":
        matrix, options = scipy.sparse.csr_array(matrix), dict(jac_sparsity=np.ones((2, 2), bool))
    with pytest.raises(iso.SolverError, match=r"Guess the algebraic.* inf for y\[1\]"):
        iso.solve(field, np.array([1, 1e3]), [0, 1], mass_matrix=matrix, **options)


@pytest.mark.thorough
def test_a_start_is_found_from_guesses_at_which_newton_is_lost():
    """Where the equation is flat, saturated, or next to a minimum that misses zero."""
    cases = [
        (lambda z: z**3 - 8, 0.0, 2.0),
        (lambda z: jnp.tanh(z) - 0.5, 50.0, np.arctanh(0.5)),
        (lambda z: z**3 - 3 * z + 8.125, 1.0, -2.5),
        (lambda z: 1e-3 - 1e-14 * jnp.expm1(z / 0.026), -24.0, 0.026 * np.log1p(1e11)),
        (lambda z: jnp.exp(30 * (12 - z)) - 1, 0.0, 12.0),
    ]
    _, guesses, roots = zip(*cases)

    def start(which, guess):
        def field(t, y, args):
            return jnp.stack([-y[0], lax.switch(which, [case[0] for case in cases], y[1])])

        return iso.solve(field, jnp.stack([3.0, guess]), [0.0], mass_matrix=[1, 0]).ys[0]

    found = jax.vmap(start)(np.arange(len(cases)), np.array(guesses))
    close((found[:, 0], found[:, 1]), (3, np.array(roots)), 1e-9)
