"""Steps taken by hand, solves that go on from others, and solvers built from parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline.solvers.tableaux.load import read_method
from isocline.solvers.tableaux.order_conditions import trees

from ..support import close, decay, falling, height, linear, named, sliced, solve, solve_fixed

CLASSICAL = iso.ButcherTableau.from_matrix(np.diag([0.5, 0.5, 1], -1), np.array([1, 2, 2, 1]) / 6)
HAND_OVER = iso.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
TERM = iso.ODETerm(linear)


@sliced(
    "method",
    ["Tsit5", "Euler", "Rodas5P", "BDF", "Kvaerno3", "Radau5", "KenCarp3", "Auto"],
    quick=["Tsit5"],
    thorough=["BDF"],
)
def test_steps_by_hand_are_those_of_a_solve(method):
    solver = named(method)

    def by_hand(rate):
        def step(carry, t):
            y, _, _, state, result = solver.step(
                TERM, t, t + 0.125, *carry[:1], rate, carry[1], False
            )
            return (y, state), iso.is_successful(result)

        start = jnp.array(1.0), solver.init(TERM, 0.0, 0.125, 1.0, rate)
        (y, _), succeeded = jax.lax.scan(step, start, jnp.arange(8) / 8)
        return y, succeeded

    (y, succeeded), slope = jax.value_and_grad(by_hand, has_aux=True)(-1.0)
    whole = jax.jvp(
        lambda k: solve_fixed(linear, 1.0, 0, 1, 0.125, args=k, solver=solver).ys[0],
        (-1.0,),
        (1.0,),
    )
    close((y, slope), whole, 1e-9)
    assert np.all(succeeded)


def test_what_a_step_returns():
    solver, term, y0 = iso.Heun(), iso.ODETerm(decay), {"a": 1.0}
    y1, error, dense, _, result = solver.step(term, 0, 0.5, y0, None, None, False)
    close((y1["a"], abs(error["a"])), (0.625, 0.125))
    inside = solver.interpolation_cls(t0=0, t1=0.5, **dense)
    close((inside.evaluate(0.25)["a"], inside.derivative(0.0)["a"]), (0.78125, -1.0))
    assert result == iso.RESULTS.successful and solver.func(term, 0, y0, None) == {"a": -1}
    assert solver.step(term, 0, 0.5, {"a": np.nan}, None, None, False)[4] == iso.RESULTS.nonfinite


@sliced("method", ["Tsit5", "BDF", "Auto", "Kvaerno5"], quick=["Tsit5"], thorough=["BDF"])
def test_a_solve_in_parts_costs_little_more_than_one(method):
    def part(y, t0, t1, *handed):
        handed = dict(zip(["solver_state", "controller_state", "made_jump"], handed))
        return solve(linear, y, t0, t1, args=1j, solver=named(method), saveat=HAND_OVER, **handed)

    def going_on(sol, y=None):
        y = sol.ys[0] if y is None else y
        return part(y, sol.t1, sol.t1 + 2, sol.solver_state, sol.controller_state, sol.made_jump)

    parts = [part(1 + 0j, 0.0, 2.0)]
    for _ in range(4):
        parts.append(going_on(parts[-1]))
    close(parts[-1].ys[0], np.exp(10j), 1e-5)
    steps = sum(sol.stats["num_steps"] for sol in parts)
    assert steps <= part(1 + 0j, 0.0, 10.0).stats["num_steps"] + (25 if method == "BDF" else 10)
    # What was handed over does not belong to a state that has been changed since.
    close(going_on(parts[0], jnp.array(3 + 0j)).ys[0], 3 * np.exp(2j), 1e-6)


@pytest.mark.thorough
def test_derivatives_pass_through_the_past_of_a_multistep_method():
    def final(rate, split):
        options = dict(args=rate, solver=iso.BDF(), saveat=HAND_OVER)
        sol = solve_fixed(linear, 1.0, 0.0, split, 0.125, **options)
        return solve_fixed(
            linear, sol.ys[0], split, 2.0, 0.125, solver_state=sol.solver_state, **options
        ).ys[0]

    both = jax.jit(jax.value_and_grad(final))
    close(both(-1.0, 1.0), both(-1.0, 2.0), 1e-10)


def test_a_state_from_another_solver_is_refused():
    state = iso.BDF().init(TERM, 0.0, 0.1, jnp.ones(2), 1.0)
    with pytest.raises(ValueError, match="`solver_state` is from another"):
        solve(linear, jnp.ones(3), args=1.0, solver=iso.BDF(), solver_state=state)


def test_semi_implicit_euler_keeps_its_modified_energy():
    terms = iso.ODETerm(lambda t, p, args: p[0]), iso.ODETerm(lambda t, q, args: -q[None])
    options = dict(saveat=iso.SaveAt(steps=True), max_steps=1000)
    q, p = iso.diffeqsolve(
        terms, iso.SemiImplicitEuler(), 0, 100, 0.1, (1.0, jnp.zeros(1)), **options
    ).ys
    close((q[:2], p[:2, 0]), ([1, 0.99], [-0.1, -0.199]))
    close(q**2 + p[:, 0] ** 2 + 0.1 * q * p[:, 0], 1, 1e-12)
    with pytest.raises(TypeError, match=r"terms=\(ODETerm"):
        iso.diffeqsolve(TERM, iso.SemiImplicitEuler(), 0, 1, 0.1, (1.0, 0.0))


@sliced("method", ["Euler", "ImplicitEuler", "Rodas3P", "KenCarp3"], quick=["Euler"])
def test_half_solver_makes_a_method_adaptive(method):
    solver, ts = iso.HalfSolver(named(method)), np.linspace(0, 2, 7)
    solution = solve(decay, 1.0, 0.0, 2.0, solver=solver, tol=1e-6, saveat=iso.SaveAt(ts=ts))
    close(solution.ys, np.exp(-ts), atol=1e-3 if "Euler" in method else 1e-5)
    halved = solve_fixed(decay, 1.0, 0, 1, 0.25, solver=named(method)).ys
    close(solve_fixed(decay, 1.0, 0, 1, 0.5, solver=solver).ys, halved, 1e-9)


def test_the_number_of_order_conditions():
    assert [len(trees(order)) for order in range(1, 9)] == [1, 1, 2, 4, 9, 20, 48, 115]


@pytest.mark.parametrize(
    "name", ["bosh3", "tsit5", "dopri5", "dopri8", "vern7", "kvaerno4", "trbdf2"]
)
def test_the_orders_of_published_methods_are_recovered(name):
    data = read_method(name)
    b, stages = np.array(data["b"]), data["stages"]
    tableau = iso.ButcherTableau.from_matrix(
        np.array(data["A"])[:stages, :stages], b, b - data["e"]
    )
    assert tableau.order == data["order"]
    assert tableau.error_order == min(data["order"], data["embedded_order"]) + 1


def test_the_classical_method_from_its_tableau():
    solver = iso.runge_kutta(CLASSICAL, order=4)
    growth = 1 - 0.5 + 0.5**2 / 2 - 0.5**3 / 6 + 0.5**4 / 24
    close(solve_fixed(decay, 1.0, 0, 1, 0.5, solver=solver).ys, growth**2, 1e-14)
    options = dict(args=10.0, event=iso.Event(height), solver=iso.HalfSolver(solver))
    close(solve(falling, jnp.array([5.0, 0.0]), 0.0, 3.0, **options).ts, 1.0, 1e-12)
    with pytest.raises(ValueError, match="no error estimate"):
        solve(decay, 1.0, solver=solver)


def test_the_interpolant_of_an_own_method_has_the_best_order_that_its_stages_allow():
    data = read_method("dopri5")
    rows = [row[:i] for i, row in enumerate(data["A"])][1:]
    solver = iso.runge_kutta(iso.ButcherTableau(data["c"][1:], data["b"], data["e"], rows))

    def error(h):
        saveat = iso.SaveAt(ts=[0.3 * h])
        solution = solve_fixed(lambda t, y, _: 1 + y**2, 1.0, 0, h, h, solver=solver, saveat=saveat)
        return abs(solution.ys[0] - np.tan(np.pi / 4 + 0.3 * h))

    assert abs(np.log2(error(0.01) / error(0.005)) - 5) < 0.2


@pytest.mark.thorough
def test_an_own_implicit_method():
    """Alexander's two-stage SDIRK, with backward Euler to estimate its error."""
    gamma = 1 - 0.5**0.5
    a = np.array([[gamma, 0], [1 - gamma, gamma]])
    solver = iso.runge_kutta(iso.ButcherTableau.from_matrix(a, a[1], [1, 0]), order=2)
    growth = (1 - (1 - 2 * gamma) * 50) / (1 + gamma * 50) ** 2
    close(solve_fixed(linear, 1.0, 0, 1, 1.0, args=-50.0, solver=solver).ys, growth)
    stiff = solve(
        lambda t, y, _: -1e6 * (y - jnp.sin(t)) + jnp.cos(t), 0.0, solver=solver, tol=1e-6
    )
    close(stiff.ys, np.sin(1), 1e-5)


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: iso.ButcherTableau([0.4], [0, 1], None, [[0.5]]), "do not sum to `c`"),
        (lambda: iso.ButcherTableau([0.5], [0, 1], None, [[0.5, 0]]), r"`a_lower\[0\]`"),
        (lambda: iso.ButcherTableau.from_matrix(np.ones((2, 2)), [0.5, 0.5]), "lower triangular"),
        (lambda: iso.runge_kutta(CLASSICAL, order=5), "give order 4"),
        (lambda: iso.runge_kutta(iso.ButcherTableau.from_matrix([[0.5]], [1])), "last row"),
        (lambda: iso.HalfSolver(iso.BDF()), "one step"),
    ],
)
def test_bad_methods_are_explained(make, words):
    with pytest.raises(ValueError, match=words):
        make()
