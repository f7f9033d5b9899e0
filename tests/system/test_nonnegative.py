"""`nonnegative=`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from benchmarks.problems import PROBLEMS

from ..support import close, decay, named, sliced, solve

METHODS = ["Tsit5", "Rodas5P", "Radau5", "BDF", "Kvaerno5", "KenCarp4", "Auto"]
TS = np.linspace(0, 2, 41)


def draining(t, y, args):
    """Uptake that saturates, a tank that empties, and a debt that is refused until t = 1.5."""
    uptake, tank, debt = args
    rate = uptake * y / (1e-6 + y) + tank * 2 * jnp.sqrt(jnp.where(tank > 0, y, 1))
    return -rate + debt * 8 * (t - 1.5)


@sliced("method", METHODS, quick=["Rodas5P", "BDF"], thorough=["Tsit5", "Radau5"])
def test_components_come_to_rest_at_zero(method, request):
    """The first is Michaelis–Menten uptake with a tiny constant."""
    expected = [
        np.maximum(1 - TS, 0),
        np.maximum(1 - TS, 0) ** 2,
        np.where(TS < 1.5, np.maximum(4 * (TS - 1.5) ** 2 - 8, 0), 4 * (TS - 1.5) ** 2),
    ]
    steps = []
    for (args, ys), atol in itertools.product(zip(np.eye(3), expected), [1e-3, 1e-6, 1e-9]):
        if method == "Tsit5" and args[0]:
            continue  # it ends up stiff
        solution = solve(
            draining,
            1.0,
            0.0,
            2.0,
            args=args,
            solver=named(method),
            stepsize_controller=iso.PIDController(1e-3 if args[0] else 1e-5, atol),
            saveat=iso.SaveAt(ts=TS, dense=True),
            nonnegative=True,
        )
        close(solution.ys, ys, atol=2e-2)
        assert solution.evaluate(np.linspace(0, 2, 999)).min() >= 0 and solution.ys.min() >= 0
        assert args[2] or solution.ys[-1] <= atol
        steps.append(solution.stats["num_steps"])
    if method == "KenCarp4":
        reason = "Newton's 2-cycle on the root happens to be as wide as its stopping threshold"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert max(steps) < 500


@sliced("method", METHODS[1:], thorough=["Rodas5P"])
def test_robertson_at_a_tolerance_that_lets_it_go_negative(method):
    problem = PROBLEMS["robertson_long"]
    options = dict(args=problem.args, solver=named(method), tol=1e-3, nonnegative=True)
    solution = solve(problem.f, problem.y0, 0.0, 1e11, **options)
    close(solution.ys[0], np.array([0, 0, 1]), atol=3e-3)


@pytest.mark.thorough
def test_a_mask_and_the_gradient():
    def end(rates):
        mask = {"free": False, "held": np.array([True, True])}
        y0 = {"free": 1.0, "held": np.ones(2)}
        field = iso.ODETerm(lambda t, y, _: {"free": -rates[0], "held": -rates[1:]})
        ys = solve(field, y0, nonnegative=mask).ys
        return ys["free"][0] + ys["held"].sum()

    value, gradient = jax.value_and_grad(end)(np.array([3.0, 2, 0.5]))
    close((value, gradient), (-2 + 0 + 0.5, np.array([-1, 0, -1])))


def test_in_reverse_time():
    options = dict(nonnegative=True, saveat=iso.SaveAt(ts=[-0.5, -2]))
    solution = solve(lambda t, y, _: np.array([-1, 1]), np.array([0.0, 1]), 0.0, -2.0, **options)
    close(solution.ys, np.array([[0.5, 0.5], [2, 0]]))


@sliced(
    "method",
    ["Rodas5P", "Radau5", "Auto", "BDF", "TRBDF2", "Kvaerno5"],
    thorough=["Rodas5P"],
)
def test_the_gradient_follows_what_drains(method):
    def field(t, y, rate):
        uptake, outflow = rate * y[0] / (1e-12 + y[0]), rate * jnp.sqrt(y[2])
        return jnp.stack([-uptake, uptake - y[1], -2 * outflow, y[2]])

    def ends(rate):
        options = dict(args=rate, solver=named(method), tol=1e-7, nonnegative=True)
        ys = solve(field, np.array([1.0, 0, 1, 0]), 0.0, 2.0, **options).ys[0]
        return ys[1] + ys[3]

    close(
        jax.grad(ends)(1.3),
        jax.grad(lambda k: k * jnp.expm1(1 / k) / np.e**2 + 1 / (3 * k))(1.3),
        1e-4,
    )


@sliced("method", ["Euler", "Tsit5", "Rodas5P", "Radau5"], thorough=["Euler"])
def test_components_that_run_out_in_one_step_each_drain_their_own_way(method):
    def field(t, y, args):
        rates = jnp.where(y[:3] > 0, 1.0, 0.0)
        return jnp.concatenate([-rates, rates * np.array([1, 2, 3])])

    def ends(y0):
        fixed = (
            dict(stepsize_controller=iso.ConstantStepSize(), dt0=0.1) if method == "Euler" else {}
        )
        return solve(field, y0, 0.0, 2.0, solver=named(method), nonnegative=True, **fixed).ys[0, 3:]

    for jacobian in jax.jacfwd, jax.jacrev:
        found = jacobian(ends)(np.array([1.05, 1.05, 1.05, 0, 0, 0]))
        close(found, np.hstack([np.diag([1.0, 2, 3]), np.eye(3)]), atol=1e-6)


def with_fixed_steps(field, y0, solver=iso.Euler(), dt0=0.125, **options):
    fixed = dict(solver=solver, stepsize_controller=iso.ConstantStepSize(), dt0=dt0)
    return solve(field, y0, nonnegative=True, **fixed, **options)


def network(t, y, args):
    """Saturating flows, at `rates[i, j]` from j to i."""
    rates, saturation = args
    flows = rates * y / (saturation + y)
    return flows.sum(axis=1) - flows.sum(axis=0)


@sliced(
    "method, saturation",
    [("Euler", 0.02), ("Heun", 0.1), ("Tsit5", 0.1)],
    thorough=[("Euler", 0.02)],
)
def test_fixed_steps_keep_the_total_as_chains_and_rings_run_out(method, saturation):
    """All ends up in the last component, whatever the rates."""

    def end(y0, rates, sign):
        options = dict(t1=sign * 12, args=(sign * rates, saturation), throw=False)
        solution = with_fixed_steps(network, y0, named(method), sign * 0.125, **options)
        return solution.ys[0, -1], (solution.ys[0], iso.is_successful(solution.result))

    random = np.random.default_rng(0)
    onward, back = (np.eye(5, k=k) * random.uniform(1, 2, (24, 1, 5)) for k in (-1, 1))
    rates = onward + back * np.array([0, 0.2, 0, 0.2, 0]) * (random.random((24, 1, 1)) < 0.5)
    y0, signs = random.uniform(0.05, 0.5, (24, 5)), random.choice([-1.0, 1], 24)
    for jacobian in jax.jacfwd, jax.jacrev:
        found, (ys, solved) = jax.vmap(jacobian(end, has_aux=True))(y0, rates, signs)
        assert solved.all()
        close(ys.sum(axis=1), y0.sum(axis=1), 1e-6)
        close(found, np.ones_like(y0), 1e-6)


def chains(t, y, size):
    """A to B to C in each column, with amounts of about that `size`."""
    first, second = size * y[:2] / (0.02 * size + y[:2])
    return jnp.stack([-first, first - 2 * second, 2 * second])


@pytest.mark.thorough
def test_many_chains_run_out_at_once_in_any_units():
    def products(y0, size):
        return with_fixed_steps(chains, size * y0, iso.Heun(), args=size).ys[0, 2] / size

    y0 = np.outer([1, 0, 0], np.linspace(0.2, 0.21, 21)).astype(np.float32)
    found = jax.vmap(products, (None, 0))(y0, np.float32([1, 1e-6, 1e-12]))
    close(found, np.tile(y0[0], (3, 1)), 1e-5)


def test_a_grid_that_runs_out_at_once_costs_no_evaluation_for_each_cell():
    solution = with_fixed_steps(chains, np.outer([0.05, 0.05, 0], np.ones(500)), args=1.0)
    assert solution.stats["num_field_evaluations"] <= 3 * solution.stats["num_steps"]


@pytest.mark.thorough
def test_an_implicit_step_does_not_settle_on_the_negative_root_of_autocatalysis():
    def field(t, y, args):
        growth, loss = 1e3 * y[0] * y[1], 10 * y[1]
        return jnp.stack([-growth, growth - loss, loss])

    y0, options = np.array([0.4, 0.1, 0]), dict(solver=iso.ImplicitEuler(), dt0=0.01, throw=False)
    solution = with_fixed_steps(field, y0, **options)
    # From so far off, Newton's method may miss the positive root, but then it must say so.
    if iso.is_successful(solution.result):
        assert abs(solution.ys[0, 2] - 0.5) < 1e-3
    else:
        assert solution.result == iso.RESULTS.nonlinear_divergence
    shorter = with_fixed_steps(field, y0, **options | dict(dt0=5e-4))
    assert iso.is_successful(shorter.result) and abs(shorter.ys[0, 2] - 0.5) < 1e-3


def test_a_fixed_step_takes_nothing_back_through_a_drain_that_has_stopped():
    def field(t, y, args):
        return jnp.stack([jnp.where(t < 0.1, -1.0, 0.0) - 1e-9 * y[0], y[0]])

    close(with_fixed_steps(field, np.array([0.1, 1])).ys[0], np.array([0, 1 + 0.1 * 0.125]))


@pytest.mark.thorough
def test_the_gradient_passes_through_an_intermediate_that_runs_out_with_its_source():
    def product(y0, saturation):
        args = np.diag([1.0, 2], k=-1), saturation
        options = dict(stepsize_controller=iso.PIDController(1e-4, 1e-6), nonnegative=True)
        return solve(network, y0, 0.0, 3.0, args=args, solver=iso.Rodas5P(), **options).ys[0, 2]

    gradients = jax.vmap(jax.grad(product), (None, 0))
    close(gradients(np.array([1.05, 0, 0]), np.array([1e-3, 1e-7, 1e-9])), np.ones((3, 3)), 1e-5)


@pytest.mark.thorough
def test_the_derivative_of_bdf_stays_put_once_all_has_drained():
    def product(start, saturation):
        field = lambda t, y, k: y[0] / (k + y[0]) * np.array([-1, 1])  # noqa: E731
        options = dict(solver=iso.BDF(), nonnegative=True)
        return iso.solve(field, jnp.array([start, 0]), [0, 2.0], saturation, **options).ys[-1, 1]

    starts, saturations = np.meshgrid(np.linspace(0.1, 0.9, 161), [1e-5, 1e-6, 1e-7])
    found = jax.vmap(jax.jacfwd(product))(starts.ravel(), saturations.ravel())
    close(found, np.ones(starts.size), 1e-4)


@pytest.mark.exhaustive
def test_with_two_terms():
    terms = iso.MultiTerm(iso.ODETerm(lambda t, y, _: -1.0), iso.ODETerm(decay))
    options = dict(solver=iso.KenCarp3(), saveat=iso.SaveAt(ts=TS), tol=1e-6, nonnegative=True)
    close(solve(terms, 1.0, 0.0, 2.0, **options).ys, np.maximum(2 * np.exp(-TS) - 1, 0), atol=1e-4)


def test_mistakes_are_named():
    with pytest.raises(iso.SolverError, match=r"`y0` is negative.*y0\[1\] is -2"):
        solve(decay, np.array([1.0, -2]), nonnegative=True)
    with pytest.raises(TypeError, match="`nonnegative` must be True, False, or booleans"):
        solve(decay, np.ones(2), nonnegative=[0, 1])
    with pytest.raises(ValueError, match="`nonnegative` does not fit the state"):
        solve(decay, np.ones(2), nonnegative=np.ones(3, bool))
    with pytest.raises(ValueError, match="`nonnegative` needs a real state"):
        solve(decay, 1j, nonnegative=True)
    with pytest.raises(ValueError, match="cannot be combined with `nonnegative`"):
        solve(decay, 1.0, nonnegative=True, adjoint=iso.ForwardSensitivity())
