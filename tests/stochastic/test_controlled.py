"""Equations that are driven by a signal, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg

import isocline as iso

from ..support import EXPLICIT, IMEX, IMPLICIT, ROSENBROCK, close, named, sliced
from .equations import adaptive, last, tree

TS = np.array([0, 0.1, 0.102, 0.104, 0.45, 0.8, 1.0])  # with a spike that a step could pass over
XS = np.array([[0, 0], [0.2, 0.1], [1.5, -0.5], [0.3, 0.6], [0.5, 1.0], [-0.4, 0.2], [0.1, 0.9]])
MATRICES, Y0 = np.array([[[0, 1], [-1, 0.0]], [[-0.5, 0], [0.3, 0.2]]]), jnp.array([1.0, 0.5])


def field(t, y, _):
    return jnp.einsum("kij,j->ik", MATRICES, y)


def along_lines(xs):
    y = Y0
    for dx in jnp.diff(xs, axis=0):
        y = jax.scipy.linalg.expm(jnp.tensordot(dx, MATRICES, 1)) @ y
    return y


def by_scipy(rate, ts):
    y = np.asarray(Y0)
    for span in zip(ts, ts[1:]):
        y = scipy.integrate.solve_ivp(
            lambda t, y: np.tensordot(rate(t), MATRICES, 1) @ y, span, y, rtol=1e-12, atol=1e-12
        ).y[:, -1]
    return y


@sliced(
    "method",
    [*EXPLICIT[1:], *ROSENBROCK, *IMPLICIT[1:], *IMEX, "BDF", "Auto"],
    quick=["Tsit5"],
    thorough=["Rodas5P"],
)
def test_adaptive_steps_follow_a_cubic_path_to_the_tolerance(method):
    spline = scipy.interpolate.CubicSpline(TS, XS / 20)
    term = iso.ControlTerm(field, iso.CubicInterpolation(TS, spline.c))
    tol, error = (
        (1e-6, 1e-3) if method in "Heun Midpoint Ralston TRBDF2 Sil3".split() else (1e-8, 2e-5)
    )
    close(
        last(term, named(method), Y0, **adaptive(tol)), by_scipy(spline.derivative(), TS), 0, error
    )


@sliced("method", ["Auto", "Kvaerno5", "BDF"], quick=["Auto"])
def test_the_gradient_in_the_samples_of_a_linear_path_is_that_of_the_exponentials(method):
    def loss(xs):
        term = iso.ControlTerm(field, iso.LinearInterpolation(TS, xs))
        return iso.solve(term, Y0, [0.0, 1.0], solver=named(method), rtol=1e-9).ys[-1].prod()

    xs = jnp.asarray(XS)
    expected = jax.value_and_grad(lambda xs: along_lines(xs).prod())(xs)
    close(jax.value_and_grad(loss)(xs), expected, 0, 1e-6)


@sliced("method", [*EXPLICIT, "ReversibleHeun"], quick=["Tsit5"])
def test_fixed_steps_take_the_increments_and_keep_their_order_along_a_line(method):
    ts, xs, solver = np.linspace(0, 1, 5), jnp.asarray(XS[2:]), named(method)

    def loss(xs, dt0):
        term = iso.ControlTerm(field, iso.LinearInterpolation(ts, xs))
        return last(term, solver, Y0, dt0=dt0).prod()

    exact, order = jax.grad(lambda xs: along_lines(xs).prod())(xs), solver.order(None)
    steps = (1 / 4, 1 / 8) if order > 5 else (1 / 64, 1 / 128)
    coarse, fine = (np.abs(jax.grad(loss)(xs, h) - exact).max() for h in steps)
    assert np.log2(coarse / fine) > order - 0.4


@sliced("method", ["Tsit5", "Rodas5P"], quick=["Rodas5P"])
def test_a_function_of_two_times_is_differentiated_if_it_is_smooth(method):
    def circle(t0, t1):
        return jnp.stack([jnp.sin(5 * t1) - jnp.sin(5 * t0), jnp.cos(5 * t1) - jnp.cos(5 * t0)])

    found = last(iso.ControlTerm(field, circle), named(method), Y0, **adaptive(1e-9))
    close(found, by_scipy(lambda t: [5 * np.cos(5 * t), -5 * np.sin(5 * t)], [0, 1]), 1e-7)


def stairs(t0, t1):
    return t1 + jnp.floor(3 * t1) / 4 - t0 - jnp.floor(3 * t0) / 4


def test_a_control_that_jumps_loses_no_jump_under_adaptive_steps():
    term = iso.ControlTerm(lambda t, y, _: y, stairs)
    close(last(term, iso.Tsit5(), 1.0, t1=0.9, **adaptive(1e-5)), np.exp(0.9 + 0.5), 1e-4)
    with pytest.raises(ValueError, match="to_ode"):
        last(term, iso.Rodas5P(), 1.0, **adaptive(1e-5))


def test_a_jump_in_an_interpolation_is_not_lost_with_its_derivative():
    def end(ys, **options):
        term = iso.ControlTerm(lambda t, y, _: 1.0, iso.LinearInterpolation([0, 0.5, 0.5, 1], ys))
        return last(term, iso.Heun(), 0.0, dt0=0.3, **options)

    close(end(np.array([0.0, 1, 3, 4])), 4)
    close(end(np.array([0.0, 1, 1, 4]), **adaptive(1e-6)), 4)
    with pytest.raises(iso.SolverError, match="(?s)jumps.*t = 0.5"):
        end(np.array([0.0, 1, 3, 4]), **adaptive(1e-6))


@sliced("method", ["ItoMilstein", "ShARK", "Heun"], quick=["ItoMilstein"])
def test_a_signal_beside_noise_is_not_taken_for_noise(method):
    path, signal = tree(), iso.LinearInterpolation([0, 0.3, 1], jnp.array([0, 1, 0.5]))
    terms = iso.MultiTerm(
        iso.ControlTerm(lambda t, y, _: y * jnp.array([1, 0]), signal),
        iso.ControlTerm(lambda t, y, _: jnp.array([0, 1.0]), path),
    )
    found = last(terms, named(method), jnp.ones(2), dt0=2.0**-11)
    close(found, np.array([np.exp(0.5), 1 + path.evaluate(1.0)]), 2e-3)


def test_two_terms_on_one_path_are_one_noise_in_the_ito_correction():
    @jax.jit
    def end(first, second):
        terms = (iso.ControlTerm(lambda t, y, _: y / 2, own) for own in (first, second))
        return jnp.log(last(iso.MultiTerm(*terms), iso.ItoMilstein(), 1.0, dt0=2.0**-11))

    one, other = tree(), tree(jax.random.key(1))
    w, v = one.evaluate(1.0), other.evaluate(1.0)
    close(end(one, one), w - 1 / 2, 0, 2e-3)
    close(end(one, other), (w + v) / 2 - 1 / 4, 0, 2e-3)


@pytest.mark.parametrize("n", [3, 40], ids=["one group of columns", "two"])
def test_the_ito_correction_of_a_diagonal_that_reads_other_components_is_exact(n):
    path, y0 = tree(shape=(n,), tol=1.0, levy_area=iso.BrownianIncrement), jnp.arange(1.0, n + 1)
    w = path.evaluate(1.0)

    def end(y0):
        term = iso.DiagonalControlTerm(lambda t, y, _: y * jnp.roll(y, 1), path)
        return last(term, iso.ItoMilstein(), y0, dt0=1.0).sum()

    def by_formula(y):
        before, g = jnp.roll(y, 1), y * jnp.roll(y, 1)
        return jnp.sum(y + g * w + (before * g * (w * w - 1) + y * jnp.roll(g * w, 1) * w) / 2)

    close(jax.value_and_grad(end)(y0), jax.value_and_grad(by_formula)(y0), 1e-11)


@pytest.mark.parametrize("diffusion", [jnp.sin, lambda y: jnp.where(y > 0, y**2, 1)])
def test_diagonal_noise_makes_no_array_with_two_long_axes(diffusion):
    n = 1001

    def end(y0):
        term = iso.DiagonalControlTerm(lambda t, y, _: diffusion(y), tree(shape=(n,)))
        return last(term, iso.ItoMilstein(), y0, dt0=0.1, native=False, throw=False)

    text = jax.jit(end).lower(jnp.ones(n)).as_text()
    assert f"{n}xf64" in text and f"{n}x{n}" not in text and f"32x{n}" not in text


def test_a_steep_rise_of_a_smooth_function_is_not_passed_over():
    def rise(t0, t1):
        return jax.nn.sigmoid(200 * (t1 - 2.7)) - jax.nn.sigmoid(200 * (t0 - 2.7))

    term = iso.ControlTerm(lambda t, y, _: y, rise)
    close(last(term, iso.Tsit5(), 1.0, dt0=0.1, t1=4.0, **adaptive(1e-7)), np.e, 1e-5)


def test_a_small_jump_on_a_large_level_is_found_in_float32():
    path = iso.LinearInterpolation(np.float32([0, 0.5, 0.5, 1]), np.float32([0, 0, 3, 3]) + 1e4)
    with pytest.raises(iso.SolverError, match="jumps"):
        last(
            iso.ControlTerm(lambda t, y, _: 1.0, path), iso.Heun(), np.float32(0), **adaptive(1e-3)
        )


def test_milstein_takes_a_jump_beside_the_noise_in_the_sense_of_ito():
    path, jumps = tree(), lambda t0, t1: 1.0 * ((t0 < 0.5) & (t1 >= 0.5))
    terms = (iso.ControlTerm(lambda t, y, _: y / 2, own) for own in (path, jumps))
    found = last(iso.MultiTerm(*terms), iso.ItoMilstein(), 1.0, dt0=2.0**-12)
    close(found, 1.5 * np.exp(path.evaluate(1.0) / 2 - 1 / 8), 1e-2)


def test_a_path_inside_a_function_is_still_known_for_noise():
    path, unsafe = tree(), iso.UnsafeBrownianPath((), jax.random.key(0))

    def end(control, solver, **options):
        return last(iso.ControlTerm(lambda t, y, _: y, control), solver, 1.0, dt0=0.1, **options)

    close(end(lambda s, t: path.evaluate(s, t), iso.ItoMilstein()), end(path, iso.ItoMilstein()))
    with pytest.raises(ValueError, match="covariance"):
        end(lambda s, t: 2 * path.evaluate(s, t), iso.ItoMilstein())
    with pytest.raises(ValueError, match="UnsafeBrownianPath"):
        end(lambda s, t: unsafe.evaluate(s, t), iso.Heun(), **adaptive(1e-2))
    with pytest.raises(ValueError, match="Itô"):
        end(lambda s, t: 2 * path.evaluate(s, t), iso.Euler(), adjoint=iso.BacksolveAdjoint())


@pytest.mark.parametrize("t0, t1", [(100.1, 100.2), (1.7e9, 1.7e9 + 10)])
def test_in_float32_a_tree_covers_the_same_python_times_as_its_solve(t0, t1):
    with jax.enable_x64(False):
        path = iso.VirtualBrownianTree(t0, t1, 1e-4, (), jax.random.key(0))
        term, options = iso.ControlTerm(lambda t, y, _: 1.0, path), iso.SaveAt(t0=True, steps=True)
        ys = iso.diffeqsolve(term, iso.Euler(), t0, t1, (t1 - t0) / 500, 0.0, saveat=options).ys
        close(np.sum(np.diff(ys[:501]) ** 2), t1 - t0, 0.2)
        close(ys[500], path.evaluate(t1), 1e-4)


def test_milstein_warns_that_it_takes_a_lone_signal_for_brownian_motion():
    term = iso.ControlTerm(lambda t, y, _: y, iso.LinearInterpolation([0, 1], np.array([0, 1.0])))
    with pytest.warns(UserWarning, match="standard Brownian"):
        close(last(term, iso.ItoMilstein(), 1.0, dt0=1e-3), np.exp(1 - 1 / 2), 1e-3)
