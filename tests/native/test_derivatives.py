"""Which route the derivatives of a solve take, and that they are right on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, linear, named, sharded, sliced
from .fields import backwards_only

COMPILED, ON_XLA = "It ran on the compiled route.", "because it was differentiated."
TS = np.array([0.0, 0.5, 1.0])


def has_loops_on_xla(function, *arguments):
    return "stablehlo.while" in jax.jit(function).lower(*arguments).as_text()


def decay_in(operations):
    def field(t, y, rate):
        for _ in range(operations - 1):
            y = -y
        return rate * y

    return field


def last(rate, field=linear, **options):
    options = dict(solver=iso.Tsit5(), rtol=1e-9, atol=1e-12, native=True, throw=False) | options
    solution = iso.solve(field, 1.0, TS, rate, **options)
    return solution.ys[-1], solution


def test_the_gradient_of_an_adaptive_solve_is_compiled():
    gradient = jax.grad(lambda rate: last(rate, linear, native="auto")[0])
    close(gradient(-2.0), np.exp(-2))
    assert not has_loops_on_xla(gradient, -2.0)


@pytest.mark.thorough
@pytest.mark.parametrize("operations, route", [(24, ON_XLA), (25, COMPILED)])
def test_in_lockstep_the_length_of_the_field_chooses_the_route(operations, route):
    sign = (-1) ** (operations - 1)
    gradient = jax.grad(
        lambda rate: last(sign * rate, decay_in(operations), native="auto", lockstep=2),
        has_aux=True,
    )
    slope, solution = gradient(-2.0)
    close(slope, np.exp(-2))
    assert solution.explain().endswith(route)
    assert has_loops_on_xla(lambda rate: gradient(rate)[0], -2.0) == (route == ON_XLA)


@sliced("n, route", [(24, ON_XLA), (25, COMPILED)], thorough=[(24, ON_XLA), (25, COMPILED)])
def test_so_does_the_size_of_a_stiff_system(n, route):
    def total(rates):
        options = dict(solver=iso.Rodas3P(), rtol=1e-8, lockstep=2)
        solution = iso.solve(linear, np.ones(n), TS, rates, **options)
        return solution.ys[-1].sum(), solution

    rates = -np.linspace(0.5, 3, n)
    slope, solution = jax.grad(total, has_aux=True)(rates)
    close(slope, np.exp(rates), 1e-6)
    assert solution.explain().endswith(route)


@pytest.mark.thorough
def test_a_species_that_rests_under_a_root_spoils_no_other_gradient():
    def field(t, y, k):
        return jnp.stack([0.0, jnp.sqrt(y[0]) - k * y[1] ** 2])

    def final(k):
        options = dict(solver=iso.Rodas5P(), rtol=1e-8, native=True)
        return iso.solve(field, np.array([0.0, 1]), TS, k, **options).ys[-1, 1]

    close(jax.grad(final)(2.0), -1 / 9, 1e-7)


def logistic(t, y, args):
    rate, capacity = args
    return rate * jnp.cos(t) * y * (1 - y / capacity)


METHODS = ["Tsit5", "Dopri8", "Auto", "Rodas5P", "BDF", "Radau5", "Kvaerno5"]


@sliced(
    "method, mode",
    [(method, mode) for method in METHODS for mode in ("jacfwd", "jacrev")],
    quick=[("Tsit5", "jacrev"), ("Rodas5P", "jacfwd")],
    thorough=[("Auto", "jacrev"), ("Kvaerno5", "jacrev"), ("Radau5", "jacfwd")],
)
def test_in_the_start_the_times_and_the_parameters(method, mode):
    def solved(y0, ts, args):
        options = dict(solver=named(method), rtol=1e-10, atol=1e-12, native=True, throw=False)
        return iso.solve(logistic, y0, ts, args, **options).ys

    def exact(y0, ts, args):
        growth = jnp.exp(args[0] * (jnp.sin(ts) - jnp.sin(ts[0])))[:, None]
        return args[1] * y0 * growth / (args[1] + y0 * (growth - 1))

    point = np.array([0.3, 4.0]), np.array([0.2, 0.9, 2.0]), (1.5, np.array([2.0, 3.0]))
    own, expected = (jax.jit(getattr(jax, mode)(f, (0, 1, 2))) for f in (solved, exact))
    assert not has_loops_on_xla(own, *point)
    jax.tree.map(lambda x, y: close(x, y, 1e-5, 1e-6), own(*point), expected(*point))


@pytest.mark.thorough
def test_through_an_event():
    def halving_time(rate):
        event = iso.Event(lambda t, y, args: y - 0.5)
        return last(rate, event=event)[1].event_ts[0]

    assert not has_loops_on_xla(jax.grad(halving_time), -2.0)
    close(jax.grad(halving_time)(-2.0), np.log(2) / 4)


def test_batched_and_sharded():
    rates, gradient = -np.arange(1.0, 5.0), jax.grad(lambda rate: last(rate)[0])
    close(sharded(jax.vmap(gradient))(rates), np.exp(rates))
    total = jax.grad(lambda scale: jax.vmap(lambda rate: last(scale * rate)[0])(rates).sum())
    close(total(1.0), rates @ np.exp(rates))


@sliced(
    "method, modes",
    [(method, modes) for method in METHODS for modes in ("fr", "ff", "rr", "rf")]
    + [("Rodas5P", "ffr")],
    thorough=[("Tsit5", "rr"), ("Rodas5P", "fr"), ("BDF", "fr")],
)
def test_higher_derivatives_are_compiled(method, modes):
    def solved(x):
        options = dict(solver=named(method), rtol=1e-10, atol=1e-12, native=True)
        return iso.solve(logistic, x[0], TS, (x[1], x[2]), **options).ys[-1]

    def exact(x):
        growth = jnp.exp(x[1] * np.sin(1))
        return x[2] * x[0] * growth / (x[2] + x[0] * (growth - 1))

    for mode in modes[::-1]:
        solved, exact = map({"f": jax.jacfwd, "r": jax.jacrev}[mode], (solved, exact))
    x = np.array([0.3, 1.5, 2.0])
    program = jax.jit(solved).lower(x)
    assert "stablehlo.while" not in program.as_text()
    compiled = program.compile()
    close(compiled(x), exact(x), 1e-5, 1e-6)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20 * len(modes)


@sliced("steps", [(2**14 - 100,), (2**14 + 100,)], thorough=[(2**14 + 100,)])
def test_more_steps_than_checkpoints(steps):
    controller = iso.PIDController(rtol=1e-3, atol=1e-6, dtmax=1 / steps)

    def solved(rate):
        arguments = iso.ODETerm(linear), iso.Heun(), 0, 1, None, 1.0, rate
        return iso.diffeqsolve(*arguments, stepsize_controller=controller, max_steps=2**15).ys[0]

    close(jax.grad(solved)(-2.0), np.exp(-2))


@pytest.mark.thorough
def test_xla_sweeps_a_field_that_has_only_a_reverse_rule():
    def solved(rate):
        return last(rate, lambda t, y, rate: backwards_only(rate) * y)[0]

    close(jax.grad(solved)(-1.0), np.cos(1) * np.exp(-np.sin(1)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [dict(adjoint=iso.InterpolatingAdjoint()), dict(saveat=iso.SaveAt(t1=True, dense=True))],
    ids=["continuous adjoint", "dense output"],
)
def test_xla_takes_the_other_derivatives(options):
    def solved(rate):
        controller = iso.PIDController(rtol=1e-9, atol=1e-12)
        arguments = iso.ODETerm(linear), iso.Tsit5(), 0, 1, None, 1.0, rate
        solution = iso.diffeqsolve(
            *arguments, stepsize_controller=controller, native=True, **options
        )
        return solution.ys[-1], solution

    slope, solution = jax.grad(solved, has_aux=True)(-2.0)
    close(slope, np.exp(-2))
    assert solution.explain().endswith(ON_XLA)


def test_a_failed_member_that_the_loss_masks_adds_nothing():
    def loss(scale):
        ys, solution = jax.vmap(lambda rate: last(scale + rate))(np.array([-3.0, np.nan]))
        return jnp.sum(jnp.where(solution.result == iso.RESULTS.successful, ys, 0))

    close(jax.grad(loss)(1.0), np.exp(-2))
