"""The solvers that iterate: accuracy, work, derivatives and their Newton iteration."""

import itertools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from scipy.linalg import expm

import isocline as iso
from benchmarks.problems import PROBLEMS, REFERENCES, reference_error

from ..support import (
    IMEX,
    IMPLICIT,
    close,
    each_direction,
    linear,
    named,
    reference_gradient,
    run,
    sharded,
    sliced,
    solve,
    solve_fixed,
)

KINDS = ["Kvaerno5", "Radau5", "BDF", "KenCarp4"]
each_kind = sliced("method", KINDS, quick=["Radau5", "BDF"], thorough=["Kvaerno5"])
STIFF = ["robertson", "hires", "pollution", "robertson_long", "vanderpol", "orego"]


@sliced("name", STIFF, quick=["robertson", "hires"])
def test_radau_reaches_ten_digits(name):
    solution = run(name, iso.Radau5(), 1e-11)
    bound = 1e-10 if name in ("robertson", "hires") else 1e-8
    assert reference_error(PROBLEMS[name], solution.ys) < bound


@sliced(
    "method, name",
    list(itertools.product(["Radau5", "BDF"], ["hires", "pollution"])),
    thorough=[("Radau5", "hires"), ("BDF", "hires")],
)
def test_works_no_harder_than_scipy(method, name):
    problem, tolerances = PROBLEMS[name], np.logspace(-4, -8, 9)
    matrices = 2 if method == "Radau5" else 1  # SciPy counts the real and the complex one
    field, jacobian = jax.jit(problem.f), jax.jit(jax.jacfwd(problem.f, 1))

    def ours(rtol):
        solution = run(name, named(method), float(rtol))
        stats = solution.stats
        counts = stats["num_field_evaluations"], matrices * stats["num_factorisations"]
        return reference_error(problem, solution.ys), *counts

    def theirs(rtol):
        result = scipy.integrate.solve_ivp(
            lambda t, y: np.asarray(field(t, y, problem.args)),
            (problem.t0, problem.t1),
            problem.y0,
            method.removesuffix("5"),
            REFERENCES[name]["ts"],
            rtol=rtol,
            atol=rtol * problem.atol_scale,
            jac=lambda t, y: np.asarray(jacobian(t, y, problem.args)),
        )
        return reference_error(problem, result.y.T), result.nfev, result.nlu

    def work_at_an_error_of_1e_6(library):
        errors, *work = np.log10([library(rtol) for rtol in tolerances]).T
        return 10 ** np.polyfit(errors + 6, np.transpose(work), 1)[1]

    assert np.all(work_at_an_error_of_1e_6(ours) < 1.3 * work_at_an_error_of_1e_6(theirs))


@sliced(
    "method",
    ["TRBDF2", "Kvaerno3", "Kvaerno4", "Kvaerno5", "Radau5", "BDF", "Auto", *IMEX],
    quick=["Kvaerno5", "Radau5", "BDF"],
    thorough=["TRBDF2", "KenCarp4"],
)
def test_few_steps_are_rejected(method):
    """On Robertson's kinetics."""
    solution = run("robertson", getattr(iso, method)(), 1e-6)
    assert reference_error(PROBLEMS["robertson"], solution.ys) < (
        1e-4 if method in ("TRBDF2", "Sil3") else 1e-5
    )
    assert solution.stats["num_rejected_steps"] < 0.15 * solution.stats["num_steps"]
    assert solution.stats["num_jacobians"] < solution.stats["num_accepted_steps"]


@sliced(
    "method",
    [*IMPLICIT[1:], *IMEX, "BDF", "Auto"],
    quick=["Kvaerno5", "Radau5", "BDF"],
    thorough=["Auto"],
)
@each_direction
def test_saved_values_meet_the_tolerance(method, sign):
    """Prothero and Robinson's stiff problem, and the same without stiffness."""
    ts = np.linspace(0, 10, 201)
    for rate in (1e6, 0.0):
        options = dict(
            solver=named(method), tol=1e-6, saveat=iso.SaveAt(ts=sign * ts), max_steps=50_000
        )
        solution = solve(attracted, 0.0, 0.0, sign * 10, args=np.array(sign * rate), **options)
        # Without stiffness, the errors of several hundred steps of order 2 add up.
        is_summed = method in ("TRBDF2", "Sil3") and rate == 0
        close(solution.ys, np.sin(sign * ts), atol=1e-4 if is_summed else 1e-5)


def attracted(t, y, rate):
    return -rate * (y - jnp.sin(t)) + jnp.cos(t)


@each_kind
def test_a_saturating_rate_beside_a_component_that_converges(method):
    def field(t, y, args):
        half_saturation, inflow, ramp = args
        return jnp.stack(
            [inflow + ramp * t - y[0] / (half_saturation + jnp.abs(y[0])), -(y[1] ** 2)]
        )

    for args, dt0, expected in [([1e-9, 0, 0.2], 1.0, 2.5), ([1e-9, 2, 0], 0.1, 10)]:
        options = dict(dt0=dt0, args=np.array(args), solver=named(method), tol=1e-6)
        close(
            solve(field, np.array([0.0, 1]), 0.0, 10.0, **options).ys[0],
            np.array([expected, 1 / 11]),
            1e-3,
        )


@each_kind
def test_a_mode_that_stops_being_stiff_behind_one_that_stays_so(method):
    def field(t, y, rates):
        u, v = (y[0] + y[1]) / 2, (y[0] - y[1]) / 2
        du, dv = 1 - rates[0] * jnp.exp(-10 * t) * (u - 1), -rates[1] * (v - jnp.cos(t))
        return jnp.stack([du + dv, du - dv])

    for rates, tol in [
        ([1e6, 1e4], 1e-4),
        ([1e9, 1e4], 1e-4),
        ([1e9, 1e8], 1e-6),
        ([1e6, 1e8], 1e-4),
    ]:
        solution = solve(
            field,
            np.array([2.0, 0]),
            0.0,
            10.0,
            args=np.array(rates),
            solver=named(method),
            tol=tol,
        )
        # u - 1 is the integral of exp(-k exp(-10 t) / 10), an exponential integral.
        close(solution.ys.mean(), 11 - (np.log(rates[0] / 10) + np.euler_gamma) / 10, 2e-3)


@pytest.mark.thorough
@each_kind
def test_a_fast_exchange_in_float32(method):
    """It holds y[0] to y[1], which decays, until it is switched off."""

    def field(t, y, args):
        exchange = jnp.where(t < args[1], args[0], 0) * (y[0] - y[1])
        return jnp.stack([-exchange, exchange - y[1]])

    for rate, end in [(1e5, 1), (1e7, 1), (1e7, 10)]:
        options = dict(args=np.float32([rate, end]), solver=named(method), tol=1e-4, max_steps=500)
        close(
            solve(field, np.ones(2, np.float32), 0.0, 10.0, **options).ys[0, 0],
            np.exp(-end / 2),
            1e-2,
            1e-4,
        )


@sliced("method", KINDS, thorough=["BDF"])
def test_a_system_too_large_to_invert(method):
    laplacian = 40**2 * (np.eye(40, k=1) + np.eye(40, k=-1) - 2 * np.eye(40))
    y0 = np.random.default_rng(0).uniform(size=40)
    solution = solve(lambda t, y, a: a @ y, y0, 0.0, 0.1, args=laplacian, solver=named(method))
    close(solution.ys[0], expm(0.1 * laplacian) @ y0, atol=1e-7)
    assert solution.stats["num_jacobians"] == 1


@sliced("method", [*KINDS, "Auto"], thorough=["BDF", "Kvaerno5"])
@pytest.mark.parametrize(
    "adjoint",
    [
        iso.RecursiveCheckpointAdjoint(),
        pytest.param(iso.ForwardSensitivity(), marks=pytest.mark.exhaustive),
        pytest.param(iso.InterpolatingAdjoint(), marks=pytest.mark.exhaustive),
    ],
    ids=lambda adjoint: type(adjoint).__name__,
)
def test_the_reference_gradient(method, adjoint):
    close(
        *map(np.array, reference_gradient("robertson", jax.grad, adjoint, named(method))), rtol=1e-5
    )


@sliced("method", KINDS, thorough=["BDF"])
def test_second_derivatives(method):
    def end(k):
        return solve(lambda t, y, k: -k * y**2, 1.0, args=k, solver=named(method)).ys[0]

    close(jax.hessian(end)(1.0), 1 / 4)  # of 1 / (1 + k)


@sliced("method", KINDS, thorough=["Radau5"])
def test_a_sharded_batch_with_its_own_ends_and_few_checkpoints(method):
    def member(rate, t1):
        adjoint, saveat = iso.RecursiveCheckpointAdjoint(4), iso.SaveAt(steps=True)
        options = dict(
            args=rate, solver=named(method), adjoint=adjoint, saveat=saveat, max_steps=200
        )
        solution = solve(linear, 1.0, 0.0, t1, **options)
        return solution.ys[solution.stats["num_accepted_steps"] - 1]

    rates, ends = np.array([-1.0, -3, 0.5, -2]), np.array([1.0, 0.3, 2, 0.01])
    found = sharded(jax.vmap(jax.grad(member, (0, 1))))(rates, ends)
    close(found, (ends * np.exp(rates * ends), rates * np.exp(rates * ends)), 1e-5)


def test_fixed_steps_solve_their_equations_to_rounding():
    """y' = -y² with implicit Euler has y₁ = (√(1 + 4 h y₀) - 1) / 2h."""
    solution = solve_fixed(lambda t, y, _: -(y**2), 1e6, 0.0, 1.0, 1.0, solver=iso.ImplicitEuler())
    close(solution.ys[0], (np.sqrt(1 + 4e6) - 1) / 2, 1e-12)


@pytest.mark.parametrize(
    "solver", [iso.ImplicitEuler(), iso.Radau5()], ids=["ImplicitEuler", "Radau5"]
)
def test_long_fixed_steps_on_robertson(solver):
    problem = PROBLEMS["robertson"]
    solution = solve_fixed(problem.f, problem.y0, 0.0, 40.0, 0.1, args=problem.args, solver=solver)
    close(solution.ys[0], np.array([0.7158270687, 9.185534765e-6, 0.2841637457]), 3e-3)


def test_fixed_steps_find_hard_roots():
    def field(t, y, _):
        return jnp.stack([-100 * jnp.tanh(y[0]), -100 * jnp.log(y[1])])

    options = dict(solver=iso.ImplicitEuler())
    close(
        solve_fixed(field, np.array([3.0, 10]), 0.0, 1.0, 0.1, **options).ys[0],
        np.array([0, 1]),
        atol=1e-8,
    )
    # Near zero this field is all rounding error.
    close(
        solve_fixed(lambda t, y, _: 1 - jnp.exp(y), 1.0, 0.0, 40.0, 0.1, **options).ys[0],
        0,
        atol=1e-13,
    )


def test_fixed_steps_of_a_method_with_an_unweighted_stage():
    def field(t, y, args):
        return jnp.where((t > args[1]) & (t < args[1] + 0.02), jnp.nan, -args[0] * y)

    options = dict(solver=iso.Kvaerno5(), throw=False)
    assert (
        solve_fixed(field, 1.0, 0.0, 1.0, 0.1, args=np.array([1, 0.54]), **options).result
        == iso.RESULTS.nonfinite
    )
    close(
        solve_fixed(field, 1.0, 0.0, 1.0, 0.1, args=np.array([1e12, 9]), **options).check().ys,
        0,
        atol=1e-9,
    )


def test_a_fixed_step_with_no_solution_is_named():
    with pytest.raises(iso.SolverError, match="Newton iteration.*size 2") as caught:
        solve_fixed(lambda t, y, _: y**2, 1.0, 0.0, 2.0, 2.0, solver=iso.ImplicitEuler())
    assert caught.value.result == iso.RESULTS.nonlinear_divergence


def test_a_newton_failure_only_shortens_an_adaptive_step():
    solution = solve(lambda t, y, _: y**2, 1.0, 0.0, 0.9, dt0=0.9, solver=iso.Kvaerno3(), tol=1e-7)
    close(solution.ys[0], 10, 1e-3)


def test_root_finders_give_their_tolerances():
    def evaluations(root_finder):
        solver = iso.Kvaerno3(root_finder=root_finder)
        return solve(lambda t, y, _: -(y**3), 2.0, solver=solver, tol=1e-4).stats[
            "num_field_evaluations"
        ]

    inherited = evaluations(iso.with_stepsize_controller_tols(iso.VeryChord)())
    assert (
        evaluations(iso.VeryChord(1e-4, 1e-4)) == inherited < evaluations(iso.VeryChord(1e-9, 1e-9))
    )
    like_optimistix = types.SimpleNamespace(rtol=1e-4, atol=1e-4, norm=max)
    assert evaluations(like_optimistix) == inherited
    tightened = eqx.tree_at(lambda s: s.root_finder.rtol, iso.Kvaerno3(), 1e-9)
    tightened = eqx.tree_at(lambda s: s.root_finder.atol, tightened, 1e-9)
    assert eqx.tree_equal(tightened, iso.Kvaerno3(root_finder=iso.VeryChord(1e-9, 1e-9)))
    assert not jax.tree.leaves(iso.Kvaerno3())  # so that it passes through `jax.jit`
    with pytest.raises(ValueError, match="`rtol` of a root finder"):
        iso.VeryChord(-1.0, 1.0)
    with pytest.raises(TypeError, match="`root_finder` must have tolerances"):
        iso.Kvaerno5(root_finder="newton")
    with pytest.raises(ValueError, match="`root_find_max_steps` must be an integer of at least 2"):
        iso.Radau5(root_find_max_steps=1)
