"""Each method and each interpolant converges at its stated order."""

import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline.solvers import stages

from ..support import EXPLICIT, IMEX, IMPLICIT, ROSENBROCK, named, sliced, solve, solve_fixed

# Of each method and of its interpolant.
BOTH_ORDERS = {
    "Euler": (1, 1),
    "Heun": (2, 2),
    "Midpoint": (2, 2),
    "Ralston": (2, 2),
    "Bosh3": (3, 3),
    "Tsit5": (5, 4),
    "Dopri5": (5, 4),
    "Dopri8": (8, 5),
    "Vern7": (7, 6),
    "Vern9": (9, 9),
    "Rodas3P": (3, 3),
    "Rodas4P": (4, 3),
    "Rodas5P": (5, 4),
    "ImplicitEuler": (1, 1),
    "TRBDF2": (2, 2),
    "Kvaerno3": (3, 3),
    "Kvaerno4": (4, 3),
    "Kvaerno5": (5, 3),
    "Radau5": (5, 3),
    "Sil3": (2, 2),
    "KenCarp3": (3, 2),
    "KenCarp4": (4, 3),
    "KenCarp5": (5, 3),
}
NAMES = EXPLICIT + ROSENBROCK + IMPLICIT + IMEX
ORDERS, DENSE_ORDERS = ({name: BOTH_ORDERS[name][i] for name in NAMES} for i in (0, 1))


def exact(t, xp=np):
    return xp.stack([xp.exp(xp.sin(2 * t)), xp.cos(3 * t) + 2], axis=-1)


def field(t, y, args):
    """Nonlinear, coupled and time-dependent, and forced so that `exact` solves it."""

    def coupling(y):
        return jnp.stack([jnp.sin(y[0] * y[1]) / 4, -(y[0] ** 2) / 4 + jnp.cos(t) * y[1] / 2])

    rate = jnp.stack([2 * jnp.cos(2 * t) * jnp.exp(jnp.sin(2 * t)), -3 * jnp.sin(3 * t)])
    return rate + coupling(y) - coupling(exact(t, jnp))


def mirrored(t, y, sign):
    return sign * field(sign * t, y, None)


def stiff_part(t, y, sign):
    return sign * jnp.stack([-y[0] * y[1] / 2, jnp.sin(y[0] + sign * t)])


def other_part(t, y, sign):
    return mirrored(t, y, sign) - stiff_part(t, y, sign)


def run(name, t0, t1, h, sign=1.0):
    """With a negative sign, the same solve in reverse time."""
    options = dict(solver=getattr(iso, name)(), saveat=iso.SaveAt(dense=True), args=np.array(sign))
    split = iso.MultiTerm(iso.ODETerm(other_part), iso.ODETerm(stiff_part))
    term = split if name in IMEX else mirrored
    return solve_fixed(term, exact(t0), sign * t0, sign * t1, sign * h, **options)


def observed_order(steps, errors, floor):
    """The slope over the three shortest steps whose errors stand clear of rounding."""
    clear = np.flatnonzero(np.array(errors) > floor)[-3:]
    assert len(clear) == 3
    return np.polyfit(np.log(np.array(steps)[clear]), np.log(np.array(errors)[clear]), 1)[0]


@pytest.mark.parametrize("name", ORDERS)
def test_method_and_interpolant_show_their_orders(name):
    assert getattr(iso, name)().order(iso.ODETerm(field)) == ORDERS[name]
    steps = [2 / n for n in (3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)]
    for sign in (1.0, -1.0):
        errors = []
        for h in steps:
            # The largest over all step ends, since the error at one time may pass through zero.
            ends = np.minimum(h * np.arange(257), 2)
            solution = run(name, 0.0, 2.0, h, sign)
            errors.append(np.max(np.abs(solution.evaluate(sign * ends) - exact(ends))))
        assert observed_order(steps, errors, 1e-12) > ORDERS[name] - 0.3

    # One step from exact data errs by O(h^(q + 1)) inside.
    steps, value_errors, slope_errors = 0.8 / 1.5 ** np.arange(11), [], []
    for h in steps:
        solution, ts = run(name, 0.3, 0.3 + float(h), float(h)), 0.3 + h * np.linspace(0, 1, 9)
        value_errors.append(np.max(np.abs(solution.evaluate(ts) - exact(ts))))
        slopes = exact(ts + 1e-30j).imag / 1e-30
        slope_errors.append(np.max(np.abs(solution.derivative(ts) - slopes)))
    assert observed_order(steps, value_errors, 2e-12) - 1 > DENSE_ORDERS[name] - 0.3
    assert observed_order(steps, slope_errors, 1e-10) > DENSE_ORDERS[name] - 0.3


@sliced("order", [(k,) for k in range(1, 6)], thorough=[(5,), *[(k,) for k in range(1, 5)]])
def test_each_backward_differentiation_formula_shows_its_order(order):
    """The steps grow from almost nothing, so that the low orders at the start do not count."""
    steps, errors, inside = [2 / n for n in (64, 96, 128, 192, 256)], [], np.linspace(1, 2, 301)
    for h in steps:
        ts = np.cumsum([0, *(h * 1.1 ** np.arange(-100, 0)), *np.full(round(2 / h), h)])
        ts = np.append(np.linspace(0, ts[1], 258 - round(2 / h))[:-1], ts[1:])
        options = dict(stepsize_controller=iso.StepTo(ts), saveat=iso.SaveAt(dense=True))
        solution = solve(field, exact(0.0), 0.0, ts[-1], solver=iso.BDF(order), **options)
        errors.append(np.max(np.abs(solution.evaluate(inside) - exact(inside))))
    # The solver lowers the order now and then, at a cost that falls faster than the error.
    assert order - 0.3 < observed_order(steps, errors, 1e-12) < order + 0.8


@sliced("name", [*ROSENBROCK, "Radau5"], thorough=["Rodas5P", "Radau5"])
def test_the_order_holds_with_a_singular_mass_matrix(name):
    mass = np.array([[1.0, 2], [0.5, 1]])

    def constrained(t, y, args):
        off = y - exact(t, jnp)
        rate = mass @ field(t, exact(t, jnp), None)
        return rate + jnp.stack(
            [jnp.sin(off[0]) * y[1] / 4, -off[1] - off[1] ** 2 * y[0] / 4 + off[0]]
        )

    term, steps, errors = iso.ODETerm(constrained, mass_matrix=mass), 2 / 2.0 ** np.arange(3, 9), []
    for h in steps:
        options = dict(solver=named(name), saveat=iso.SaveAt(ts=np.arange(9) / 4))
        solution = solve_fixed(term, exact(0.0), 0.0, 2.0, float(h), **options)
        errors.append(np.max(np.abs(solution.ys - exact(solution.ts))))
    assert observed_order(steps, errors, 1e-11) > ORDERS[name] - 0.3


@sliced("name", ["Vern7", "Rodas3P", "Rodas5P"], thorough=["Rodas3P"])
def test_rolled_stages_agree_with_written_out_ones(name, monkeypatch):
    def values(most_operations):
        monkeypatch.setattr(stages, "_MOST_OPERATIONS_WRITTEN_OUT", most_operations)
        options = dict(solver=getattr(iso, name)(), saveat=iso.SaveAt(ts=[0.3, 1.0]))
        return solve_fixed(lambda *a: field(*a), exact(0.0), 0.0, 1.0, 0.25, **options).ys

    np.testing.assert_allclose(values(0), values(10**6), rtol=1e-12)
