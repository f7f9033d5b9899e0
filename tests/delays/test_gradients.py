"""Derivatives of delay equations in their parameters, histories and delays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, named, sliced
from .equations import by_series, negative_feedback

MODES = {"reverse": jax.jacrev, "forward": jax.jacfwd}


def feedback(ts, p, **options):
    delay, rate, history, y0 = p
    options = dict(delays=[delay], y0=y0, rtol=1e-8) | options
    return iso.solve_dde(negative_feedback, history, ts, rate, **options).ys[1:]


@sliced(
    "mode, method, native",
    [(m, s, n) for m in MODES for s in ("Tsit5", "Auto", "Kvaerno5", "BDF") for n in (True, False)],
    quick=[("reverse", "Auto", True)],
    thorough=[("forward", "Tsit5", True), ("reverse", "Tsit5", False)],
)
def test_derivatives_in_the_delay_the_rate_the_history_and_the_start(mode, method, native):
    """With a ring so short that it is overwritten many times."""
    ts = jnp.array([0, 1.5, 2.2, 7.3])
    options = dict(
        solver=named(method),
        native=native,
        history_steps=200 if method in ("BDF", "Kvaerno5") else 30,
    )
    derivative = jax.jit(MODES[mode](lambda p: feedback(ts, p, dtmax=0.1, **options)))
    for p in jnp.array([[1.0, 1, 1, 1], [1, 1, 0, 1], [0.7, 1.3, 0.4, -1]]):
        close(derivative(p), jax.jacfwd(lambda p: by_series(ts[1:], *p))(p), 0, 2e-6)
    close(derivative(jnp.array([1.0, 1, 1, 1]))[0, 0], -0.5)
    close(derivative(jnp.array([1.0, 1, 0, 1]))[0, 0], 1)


@sliced("mode", list(MODES), quick=["reverse"])
def test_the_derivative_in_the_rate_where_the_end_is_a_breaking_point(mode):
    def end(rate):
        return iso.solve_dde(negative_feedback, 1.0, [0, 2.0], rate, delays=1.0).ys[-1]

    close(MODES[mode](end)(1.0), -1)


@pytest.mark.exhaustive
def test_second_derivatives_follow_the_breaking_points():
    ts, p = jnp.array([0, 2.5]), jnp.array([0.7, 1.3, 0.4, -1])
    found = jax.hessian(lambda p: feedback(ts, p, solver=iso.Tsit5())[0])(p)
    close(found, jax.hessian(lambda p: by_series(ts[1], *p))(p), 0, 1e-6)


@sliced("mode", list(MODES), thorough=["reverse"])
def test_the_derivative_is_controlled_where_the_state_is_at_rest(mode):
    def end(amplitude):
        def field(t, y, past, _):
            return -past[0] / 2 + amplitude * (jnp.cos(t) + jnp.sin(t - 1) / 2)

        options = dict(delays=1.0, solver=iso.Tsit5())
        return iso.solve_dde(field, lambda t, _: amplitude * jnp.sin(t), [0, 40.0], **options).ys[
            -1
        ]

    close(MODES[mode](end)(0.0), np.sin(40), 1e-4)


@sliced("mode", list(MODES), thorough=["reverse"])
def test_a_delay_that_reads_the_state_is_differentiated_through_its_breaking_point(mode):
    """y'(t) = y(y(t)) from y0 at t = 2, on a constant history, until y passes its own start."""

    def exact(history, y0):
        arrival = 2 + (2 - y0) / history
        return 2 + y0 / history * jnp.expm1(history * (5 - arrival))

    def end(history, y0):
        options = dict(delays=[lambda t, y, _: t - y], y0=y0, solver=iso.Tsit5(), rtol=1e-8)
        return iso.solve_dde(negative_feedback, history, [2, 5.0], -1.0, **options).ys[-1]

    close(MODES[mode](end, (0, 1))(0.5, 1.0), jax.grad(exact, (0, 1))(0.5, 1.0), 1e-6)


@sliced("mode", list(MODES), thorough=["forward"])
def test_equal_delays_each_get_their_own_derivative(mode):
    def end(delays):
        def field(t, y, past, _):
            return past[0] + 3 * past[1]

        return iso.solve_dde(field, 0.0, [0, 1.5], delays=delays, y0=1.0, solver=iso.Tsit5()).ys[-1]

    close(MODES[mode](end)(jnp.ones(2)), np.array([-1, -3]))


@sliced("delay", [(1e-3,), (0.1,)], thorough=[(1e-3,)])
def test_the_derivative_in_a_delay_that_is_shorter_than_the_steps(delay):
    def end(delay):
        def field(t, y, past, _):
            return -jnp.exp(-delay) * past[0]

        options = dict(delays=delay, solver=iso.Tsit5())
        return iso.solve_dde(field, lambda t, _: jnp.exp(-t), [0, 3.0], **options).ys[-1]

    close(jax.grad(end)(delay), 0, 0, 1e-5)  # where each of its two effects is 0.15


@pytest.mark.exhaustive
def test_the_time_of_a_dose_and_that_of_an_event_are_differentiated():
    def end(p):
        events = [iso.doses(p[:1], 1.0), iso.Event(lambda t, y, _: y + 0.3)]
        options = dict(delays=p[1], event=events, rtol=1e-9, saveat=iso.SaveAt(t1=True))
        return iso.solve_dde(negative_feedback, 1.0, [0, 9.0], 1.0, **options).ts[0]

    def exact(t, p):
        return by_series(t, p[1], 1, 1, 1) + by_series(t - p[0], p[1], 1, 0, 1)

    p = jnp.array([0.4, 1.0])
    in_time, in_p = jax.grad(exact, (0, 1))(end(p), p)
    close(jax.grad(end)(p), -in_p / in_time, 1e-6)


@pytest.mark.exhaustive
def test_a_gradient_of_more_steps_than_it_can_keep_says_so():
    def end(p):
        options = dict(adjoint=iso.RecursiveCheckpointAdjoint(4), solver=iso.Tsit5())
        return feedback(jnp.array([0, 9.0]), p, **options)[0]

    with pytest.raises(Exception, match="`checkpoints`"):
        jax.grad(end)(jnp.ones(4))


@pytest.mark.exhaustive
def test_a_dose_in_a_dense_history_keeps_its_part_in_the_derivative():
    def end(delay):
        options = dict(delays=delay, solver=iso.Tsit5(), rtol=1e-8)
        dosed = dict(event=iso.doses([2.5], 1.0), saveat=iso.SaveAt(dense=True), max_steps=500)
        first = iso.solve_dde(negative_feedback, 1.0, [0, 3.0], 1.0, **options | dosed)
        return iso.solve_dde(negative_feedback, first, [3, 5.0], 1.0, **options).ys[-1]

    exact = jax.grad(lambda d: by_series(5, d, 1, 1, 1) + by_series(2.5, d, 1, 0, 1))(1.1)
    close(jax.jacfwd(end)(1.1), exact, 1e-4)
