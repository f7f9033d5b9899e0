"""Stochastic equations that are easy to get wrong in silence, and the mistakes that are named."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, decay, named, sliced, solve, solve_fixed

KEY, DEVIATIONS = jax.random.key(3), 4
DRIFT = iso.ODETerm(decay)


def tree(key=KEY, shape=(), tol=2**-10, t1=1.0, area=iso.BrownianIncrement):
    return iso.VirtualBrownianTree(0.0, t1, tol, shape, key, area)


def one(t, y, args):
    return jnp.ones_like(y)


def proportional(t, y, rate):
    return rate * y


def euler(terms, y0=0.0, t1=1.0, dt0=0.125, **options):
    return solve_fixed(terms, y0, 0.0, t1, dt0, **dict(solver=iso.Euler()) | options)


def over_paths(function, count):
    return jax.jit(jax.vmap(function))(jax.random.split(KEY, count))


def assert_mean(samples, expected):
    error = np.std(samples, axis=0) / np.sqrt(len(samples))
    assert np.all(abs(np.mean(samples, axis=0) - expected) <= DEVIATIONS * error)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [iso.ControlTerm, iso.DiagonalControlTerm])
def test_diagonal_noise_gives_a_diagonal_covariance(kind):
    sizes = np.array([1, 0.5])
    field = np.diag(sizes) if kind is iso.ControlTerm else sizes

    def end(key):
        return euler(kind(lambda t, y, args: field, tree(key, (2,), 1 / 8)), np.zeros(2)).ys[0]

    ends = over_paths(end, 10_000)
    assert_mean(ends[:, :, None] * ends[:, None], np.diag([1, 0.25]))


@pytest.mark.parametrize(
    "state, returned, control",
    [
        ((2,), (2,), (2,)),
        ((2,), (), (2,)),
        ((2,), (1, 2), (2,)),
        ((2,), (2, 1), (2,)),
        ((2,), (3, 2), (3,)),
        ((2,), (2, 2), ()),
        ((), (2, 2), (2,)),
    ],
)
def test_a_diffusion_of_the_wrong_shape_is_neither_contracted_nor_broadcast(
    state, returned, control
):
    term = iso.ControlTerm(lambda t, y, args: jnp.ones(returned), tree(shape=control))
    with pytest.raises(ValueError, match="returned shapes.*use `DiagonalControlTerm`"):
        euler(iso.MultiTerm(DRIFT, term), np.zeros(state))


def test_diagonal_noise_needs_a_control_for_each_component_and_no_matrix():
    with pytest.raises(ValueError, match="`control` of a `DiagonalControlTerm`"):
        euler(iso.DiagonalControlTerm(one, tree()), np.zeros(2))
    matrix = iso.DiagonalControlTerm(lambda t, y, args: jnp.eye(2), tree(shape=(2,)))
    with pytest.raises(ValueError, match=r"\(2, 2\)"):
        euler(matrix, np.zeros(2))


@pytest.mark.thorough
def test_a_tree_ten_steps_coarse_fails_and_a_fit_one_gives_white_noise():
    def solved(tol, **options):
        term = iso.ControlTerm(one, tree(tol=jnp.asarray(tol)))
        saveat = iso.SaveAt(t0=True, steps=True)
        return euler(term, dt0=1e-4, saveat=saveat, max_steps=10_000, **options)

    with pytest.raises(iso.SolverError, match="shorter than the `tol`"):
        solved(1e-3)
    steps = np.diff(solved(1e-4).ys)
    assert_mean(10_000 * steps**2, 1)
    assert_mean(steps[1:] * steps[:-1], 0)


ITO = "Euler ItoMilstein DriftImplicitEuler DriftImplicitMilstein".split()
STRATONOVICH = """Heun Midpoint Ralston EulerHeun StratonovichMilstein ReversibleHeun
LeapfrogMidpoint GeneralShARK SlowRK SPaRK""".split()


@sliced("name", ITO + STRATONOVICH, thorough=["ItoMilstein", "Heun"])
def test_each_calculus_gives_its_own_exponential_on_the_same_path(name):
    path, solver = tree(tol=2**-12, area=iso.SpaceTimeLevyArea), named(name)
    end = euler(iso.ControlTerm(proportional, path), 1.0, dt0=2**-12, args=0.8, solver=solver).ys
    assert isinstance(solver, iso.AbstractItoSolver) == (name in ITO)
    assert isinstance(solver, iso.AbstractStratonovichSolver) == (name not in ITO)
    is_rough = name in ("Euler", "DriftImplicitEuler", "LeapfrogMidpoint")
    exact = np.exp(0.8 * path.evaluate(1.0) - 0.32 * (name in ITO))
    close(end, exact, 0.03 if is_rough else 1e-3)


@sliced("name", ["ItoMilstein", "DriftImplicitMilstein"], thorough=["ItoMilstein"])
def test_a_signal_beside_noise_gets_no_ito_correction_and_one_alone_is_warned_of(name):
    line, options = iso.LinearInterpolation([0.0, 1.0], np.array([0.0, 2.0])), dict(args=0.5)
    signal, noise = (iso.ControlTerm(proportional, own) for own in (line, tree()))
    options |= dict(dt0=2**-10, solver=named(name))
    both = euler(iso.MultiTerm(signal, noise), 1.0, **options).ys
    close(both, np.exp(1 + tree().evaluate(1.0) / 2 - 1 / 8), 3e-3)
    with pytest.warns(UserWarning, match="takes a control for standard Brownian motion"):
        euler(signal, 1.0, **options)


@pytest.mark.exhaustive
def test_the_ito_correction_of_shared_complex_and_many_noises():
    def end(terms, y0=1.0):
        return euler(terms, y0, dt0=2**-10, args=0.4, solver=iso.ItoMilstein()).ys

    twice = iso.MultiTerm(*(iso.ControlTerm(proportional, tree()) for _ in range(2)))
    close(end(twice), np.exp(0.8 * tree().evaluate(1.0) - 0.32), 1e-3)
    path = tree(shape=jax.ShapeDtypeStruct((), "complex128"))
    close(end(iso.ControlTerm(proportional, path), 1 + 0j), np.exp(0.4 * path.evaluate(1.0)), 1e-3)
    path, sizes = tree(shape=(40,)), np.linspace(0, 0.2, 40)
    exact = np.exp(sizes @ path.evaluate(1.0) - sizes @ sizes / 2)
    close(end(iso.ControlTerm(lambda t, y, args: y * sizes, path)), exact, 1e-3)


@sliced("name", ["Heun", "SPaRK"], thorough=["Heun"])
def test_rejected_steps_do_not_bias_the_levy_area(name):
    def field(t, y, args):
        return jnp.array([[1, 0], [0, 1], [-y[1] / 2, y[0] / 2]])

    def area(key):
        levy_area = iso.SpaceTimeLevyArea if name == "SPaRK" else iso.BrownianIncrement
        term = iso.ControlTerm(field, tree(key, (2,), 2**-20, 2.0, levy_area))
        controller = iso.PIDController(0, 3e-3 if name == "SPaRK" else 1e-2)
        found = solve(term, np.zeros(3), 0, 2, solver=named(name), stepsize_controller=controller)
        return found.ys[0, 2], found.stats["num_rejected_steps"]

    areas, rejected = over_paths(area, 4000)
    assert rejected.mean() > 10
    assert_mean(areas, 0)
    assert_mean(areas**2, 2**2 / 4)


@sliced("name", ["StratonovichMilstein", "Heun", "SlowRK", "ItoMilstein"], thorough=["Heun"])
def test_real_noise_turns_a_complex_state(name):
    path = tree(area=iso.SpaceTimeLevyArea)
    term, saveat = iso.ControlTerm(proportional, path), iso.SaveAt(ts=[0.5, 1.0])
    found = euler(term, 1 + 0j, dt0=2**-10, args=0.8j, solver=named(name), saveat=saveat)
    exact = [np.exp(0.8j * path.evaluate(t) + 0.32 * t * (name in ITO)) for t in (0.5, 1.0)]
    close(found.ys, np.array(exact), 1e-3)


def fit_tree(key, t1):
    return tree(key, tol=1e-8, t1=t1)


def unsafe(key, t1=None):
    return iso.UnsafeBrownianPath((), key)


@pytest.mark.thorough
@pytest.mark.parametrize("path", [fit_tree, unsafe])
def test_tiny_steps_in_single_precision_keep_the_variance_and_an_end_past_the_grid_is_met(path):
    def end(key, t1):
        found = euler(iso.ControlTerm(one, path(key, t1)), t1=t1, dt0=1e-8, max_steps=1001)
        return found.ys[0], found.ts[0]

    with jax.enable_x64(False):
        ends = jax.jit(jax.vmap(end, (0, None)))
        for t1 in np.float32(1e-5), np.nextafter(np.float32(1e-5), np.float32(1)):
            ys, ts = ends(jax.random.split(KEY, 2000), t1)
            assert ys.dtype == np.float32 and np.all(ts == t1)
            assert_mean(ys**2, 1e-5)


def langevin(area):
    return iso.MultiTerm(
        iso.UnderdampedLangevinDriftTerm(1.0, 1.0, lambda x, args: x),
        iso.UnderdampedLangevinDiffusionTerm(1.0, 1.0, tree(area=area)),
    )


def additive(path):
    return iso.MultiTerm(DRIFT, iso.ControlTerm(one, path))


def multiplicative(path):
    return iso.MultiTerm(DRIFT, iso.ControlTerm(decay, path))


@pytest.mark.parametrize("name", "SEA SRA1 ShARK GeneralShARK SlowRK SPaRK ALIGN".split())
def test_a_missing_space_time_area_is_named(name):
    with pytest.raises(ValueError, match=f"{name}.*levy_area=isocline.SpaceTimeLevyArea"):
        euler(langevin(iso.BrownianIncrement), (0.0, 0.0), solver=named(name))


@pytest.mark.parametrize("name", ["ShOULD", "QUICSORT"])
def test_a_missing_space_time_time_area_is_named(name):
    with pytest.raises(ValueError, match=f"{name}.*levy_area=isocline.SpaceTimeTimeLevyArea"):
        euler(langevin(iso.SpaceTimeLevyArea), (0.0, 0.0), solver=iso.HalfSolver(named(name)))


def test_one_path_without_areas_among_several_is_named():
    terms = iso.MultiTerm(additive(tree(area=iso.SpaceTimeLevyArea)), additive(unsafe(KEY)))
    with pytest.raises(ValueError, match="needs Lévy areas"):
        euler(terms, solver=iso.ShARK())


def test_a_langevin_solver_refuses_other_terms():
    with pytest.raises(ValueError, match="takes only.*UnderdampedLangevinDriftTerm"):
        euler(additive(tree(area=iso.SpaceTimeLevyArea)), solver=iso.ALIGN())
    with pytest.raises(ValueError, match=r"`y0=\(x, v\)`"):
        euler(langevin(iso.SpaceTimeLevyArea), np.zeros(2), solver=iso.ALIGN())


def test_an_unsafe_path_refuses_adaptive_steps():
    pid = iso.PIDController(1e-2, 1e-2)
    for controller in pid, iso.ClipStepSizeController(pid, step_ts=[0.5]):
        with pytest.raises(ValueError, match="`UnsafeBrownianPath`.*Use a `VirtualBrownianTree`"):
            solve(additive(unsafe(KEY)), 0.0, solver=iso.Heun(), stepsize_controller=controller)


def test_a_tree_coarser_than_one_given_step_fails():
    controller = iso.StepTo([0, 0.5, 0.51, 1])
    with pytest.raises(iso.SolverError, match="shorter than the `tol`") as caught:
        solve(additive(tree(tol=0.1)), 0.0, solver=iso.Euler(), stepsize_controller=controller)
    assert caught.value.result == iso.RESULTS.invalid_input and "0.01" in str(caught.value)


@pytest.mark.thorough
def test_a_tree_coarser_than_the_tolerances_need_fails_unless_dtmin_accepts_that():
    def solved(dtmin):
        controller = iso.PIDController(1e-6, 1e-6, dtmin=jnp.asarray(dtmin))
        terms = multiplicative(tree(tol=0.01))
        return solve(terms, 1.0, solver=iso.Heun(), stepsize_controller=controller)

    with pytest.raises(iso.SolverError, match="tolerances need a step shorter than the `tol`"):
        solved(1e-9)
    close(solved(0.01).ys, np.exp(-1 - tree(tol=0.01).evaluate(1.0)), 0.05)


def test_a_tree_coarser_than_the_halves_of_fixed_steps_fails():
    with pytest.raises(iso.SolverError, match="shorter than the `tol`"):
        solver = iso.HalfSolver(iso.Euler())
        solve_fixed(additive(tree(tol=0.125)), 0.0, 0.03, 0.905, 0.125, solver=solver)


def test_a_solve_outside_its_tree_fails():
    for t0, t1 in (0.0, 1.5), (-0.5, 1.0), (1.0, -0.5):
        with pytest.raises(iso.SolverError, match="left the times of its `VirtualBrownianTree`"):
            solve_fixed(additive(tree()), 0.0, t0, t1, (t1 - t0) / 12, solver=iso.Euler())


@pytest.mark.parametrize("name", ["SEA", "SRA1", "ShARK"])
def test_a_solver_for_additive_noise_refuses_any_other(name):
    for solver in named(name), iso.HalfSolver(named(name)):
        with pytest.raises(ValueError, match=f"{name}.*needs additive noise"):
            euler(multiplicative(tree(area=iso.SpaceTimeLevyArea)), solver=solver)


@pytest.mark.parametrize("name", "Rodas5P Kvaerno3 Radau5 BDF Auto".split())
def test_a_stiff_solver_for_ordinary_equations_refuses_noise(name):
    with pytest.raises(ValueError, match="cannot take noise.*DriftImplicitEuler"):
        solve(additive(tree()), 1.0, solver=named(name))


@pytest.mark.parametrize(
    "solver",
    [iso.HalfSolver(iso.Euler()), iso.HalfSolver(iso.DriftImplicitEuler()), iso.ImplicitEuler()],
)
def test_adaptive_euler_refuses_multiplicative_noise(solver):
    with pytest.raises(ValueError, match="wrong solution.*ItoMilstein"):
        solve(multiplicative(tree()), 1.0, solver=solver)


def test_a_diffusion_that_is_not_finite_is_named():
    term = iso.ControlTerm(lambda t, y, args: jnp.sqrt(jnp.array([1.0, 0.4]) - t), tree())
    with pytest.raises(iso.SolverError, match="control term returned a non-finite") as caught:
        euler(iso.MultiTerm(DRIFT, term), np.ones(2))
    assert "y[1]" in str(caught.value) and "t = 0.5" in str(caught.value)


def test_a_control_that_is_not_finite_is_named():
    term = iso.ControlTerm(one, lambda t0, t1: jnp.where(t0 < 0.5, t1 - t0, jnp.nan))
    with pytest.raises(iso.SolverError, match="control of a `ControlTerm` is non-finite") as caught:
        euler(term)
    assert "t = 0.5" in str(caught.value)


@pytest.mark.parametrize("options", [{}, dict(rtol=1e-2), dict(atol=1e-2, dt0=0.1)])
def test_solve_has_no_default_tolerances_with_noise(options):
    with pytest.raises(TypeError, match="either `dt0` for fixed steps or both `rtol` and `atol`"):
        iso.solve(additive(tree()), 1.0, [0.0, 1.0], solver=iso.Heun(), **options)


def test_solve_has_no_default_solver_with_noise():
    with pytest.raises(ValueError, match="cannot take noise"):
        iso.solve(additive(tree()), 1.0, [0.0, 1.0], dt0=0.1)


@pytest.mark.parametrize(
    "analyse",
    [
        lambda term: iso.analysis.spectrum(term, 0.0, 1.0),
        lambda term: iso.analysis.steady_state(term, 1.0),
        lambda term: iso.analysis.continuation(term, 1.0, 0.0, 1.0, lambda p: p),
        lambda term: iso.analysis.periodic_orbit(term, 1.0, 1.0),
        lambda term: iso.analysis.lyapunov_exponents(term, 1.0, 1.0),
        lambda term: iso.find_sparsity(term, 0.0, 1.0),
    ],
)
def test_an_analysis_refuses_a_control_term(analyse):
    for term in iso.ControlTerm(one, tree()), additive(tree()):
        with pytest.raises(TypeError, match="only an ordinary differential equation"):
            analyse(term)
