"""Delay equations against closed forms and a method of steps on SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import isocline as iso

from ..support import EXPLICIT, IMEX, IMPLICIT, ROSENBROCK, close, named, sliced
from .equations import by_series, decaying, exponential, negative_feedback, steps_of

ONE_STEP = [*EXPLICIT, *ROSENBROCK, *IMPLICIT, *IMEX]


@sliced("method", ["Auto", "BDF", "Kvaerno5", "Radau5", "Vern9"], quick=["Auto"], thorough=["BDF"])
def test_a_jump_between_the_history_and_the_start_is_passed_on(method):
    options = dict(delays=[1.0], y0=1.0, solver=named(method), rtol=1e-8)
    solution = iso.solve_dde(negative_feedback, 0.0, [0, 1, 2, 3.0], 1.0, **options)
    close(solution.ys, np.array([1, 1, 0, -0.5]), 0, 1e-7)


def test_a_history_that_jumps_at_the_start_by_itself_is_read_before_that():
    def history(t, _):
        return jnp.where(t < 0, 0.0, 1.0)

    solution = iso.solve_dde(negative_feedback, history, [0, 1, 2, 3.0], 1.0, delays=1.0)
    close(solution.ys, np.array([1, 1, 0, -0.5]), 0, 1e-12)


@sliced("method", ["Auto", "Rodas5P", "BDF", "Vern7"], quick=["Auto"], thorough=["Rodas5P"])
def test_a_short_delay_does_not_force_short_steps(method):
    def solve(delay):
        options = dict(delays=delay, solver=named(method))
        return iso.solve_dde(decaying, exponential, [0, 5.0], np.array([delay]), **options)

    solutions = list(map(solve, [0, 1e-16, 1e-6, 1e-3, 0.03, 0.1]))
    close([own.ys[-1] for own in solutions], [np.exp(-5)] * 6, 5e-5)
    # The extrapolation has degree 4, so a method of higher order takes the steps of one of order 5.
    assert max(map(steps_of, solutions)) < 3 * max(steps_of(solutions[0]), 20)


def test_a_stiff_term_with_a_vanishing_delay_is_treated_implicitly():
    def field(t, y, past, _):
        return -1e5 * (past[0] - jnp.sin(t)) + jnp.cos(t)

    solution = iso.solve_dde(field, 0.0, [0, 3.0], delays=[1e-12], solver=iso.Rodas5P())
    close(solution.ys[-1], np.sin(3), 1e-5)
    assert steps_of(solution) < 100


@sliced("count", [(3,), (50,)], quick=[(3,)], thorough=[(50,)])
def test_many_delays_make_few_breaking_points(count):
    delays = np.array([0.1, 0.2, 0.3]) if count == 3 else np.random.default_rng(0).uniform(0, 2, 50)
    solution = iso.solve_dde(decaying, exponential, [0, 5.0], delays, delays=delays)
    close(solution.ys[-1], np.exp(-5), 0, 1e-6)
    assert steps_of(solution) < 40 + 2 * count


@sliced("method", ["Auto", "Rodas5P", "Radau5"], quick=["Auto"])
def test_a_delay_that_reads_the_state_meets_its_breaking_points(method):
    """y'(t) = y(y(t)), of Feldstein & Neves (1984)."""
    options = dict(delays=[lambda t, y, _: t - y], y0=1.0, solver=named(method), rtol=1e-9)
    solution = iso.solve_dde(negative_feedback, 0.5, [2, 4, 5, 5.5], -1.0, **options)
    last = 4 - 2 * np.log(1 + 4 + 2 * np.log(2) - 5.5)
    close(solution.ys, np.array([1, 2, 2 * np.exp(0.5), last]), 2e-8)


def test_a_delay_that_vanishes_at_the_start_gives_the_pantograph_series():
    delays = [lambda t, y, _: t / 2]
    solution = iso.solve_dde(negative_feedback, 1.0, [0, 6.0], 1.0, delays=delays, rtol=1e-9)
    terms = np.cumprod([1.0, *(-6 / 2**k / (k + 1) for k in range(30))])
    close(solution.ys[-1], terms.sum(), 1e-7)


def test_a_delayed_time_may_turn_back_into_the_history():
    """It is 0.5 sin 3t − 0.2, so the slope is 1 exactly while that is positive."""

    def field(t, y, past, _):
        return jnp.stack([0.0, past[0][0]])

    delays = [lambda t, y, _: t - (0.5 * jnp.sin(3 * t) - 0.2)]
    options = dict(delays=delays, y0=jnp.array([1.0, 0]), dtmax=0.5)
    solution = iso.solve_dde(field, jnp.zeros(2), [0, 2 * np.pi], **options)
    close(solution.ys[-1, 1], np.pi - 2 * np.arcsin(0.4), 1e-9)


@sliced("method", ONE_STEP, quick=["Tsit5"], thorough=["Rodas4P", "Kvaerno3"])
def test_fixed_steps_keep_their_order_across_breaking_points_that_they_do_not_divide(method):
    """The order is at most one more than that of the interpolant, which the delay reads."""
    solver, delay = named(method), 0.7183

    def field(t, y, past, _):
        return -y * past[0] + jnp.sin(t)

    exact, curve = 1.5, lambda t: [0.5]
    for start in delay * np.arange(4):
        own = scipy.integrate.solve_ivp(
            lambda t, y, curve=curve: -y * curve(t - delay)[0] + np.sin(t),
            *((start, start + delay), [exact], "DOP853"),
            **dict(dense_output=True, rtol=3e-14, atol=1e-15, max_step=0.01),
        )
        exact, curve = own.y[0, -1], own.sol

    def error(dt0):
        options = dict(stepsize_controller=iso.ConstantStepSize(), dt0=dt0, solver=solver)
        ys = iso.solve_dde(field, 0.5, [0, 3.7 * delay], delays=delay, y0=1.5, **options).ys
        return abs(ys[-1] - curve(3.7 * delay)[0])

    order = min(solver.order(None), solver.interpolant_degree + 1, 6)
    steps = delay / (
        np.array([2, 3, 4, 6]) * (0.5 if solver.order(None) > 8 else 1 if order > 5 else 4) + 0.5
    )
    assert np.polyfit(np.log(steps), np.log(list(map(error, steps))), 1)[0] > order - 0.5


def test_a_pytree_state_has_a_tuple_for_its_past_and_may_be_complex_or_float32():
    def field(t, y, past, _):
        early, late = past
        return {"a": -early["a"], "b": 1j * late["b"]}

    history = {"a": np.float32([1, 2]), "b": np.complex64(1)}
    ys = iso.solve_dde(field, history, np.float32([0, 1.5]), delays=[1, lambda t, y, _: 0.6]).ys
    assert (ys["a"].dtype, ys["b"].dtype) == (np.float32, np.complex64)
    close(ys["a"][-1], by_series(1.5, 1, 1, 1, 1) * np.array([1, 2]), 1e-4)
    close(ys["b"][-1], by_series(1.5, 0.6, -1j, 1, 1), 1e-4)


def test_a_dose_makes_breaking_points_of_its_own():
    ts, doses = jnp.linspace(0, 4, 9), iso.doses([0.7, 1.7], jnp.array([1.0, 2.0]))
    solution = iso.solve_dde(negative_feedback, 1.0, ts, 1.0, delays=1.0, event=doses, rtol=1e-9)
    exact = by_series(ts, 1, 1, 1, 1)
    for time, amount in (0.7, 1), (1.7, 2):
        exact += jnp.where(ts > time, by_series(ts - time, 1, 1, 0, amount), 0)
    close(solution.ys, exact, 0, 1e-9)
    assert solution.stats["num_rejected_steps"] < 3


def test_a_dense_solution_is_the_history_of_the_next_and_an_event_ends_that():
    options = dict(delays=1.0, rtol=1e-9)
    saveat = iso.SaveAt(dense=True, steps=True)
    first = iso.solve_dde(negative_feedback, 1.0, [0, 2.5], 1.0, saveat=saveat, **options)
    close(first.evaluate(1.7), by_series(1.7, 1, 1, 1, 1), 1e-9)
    event = iso.Event(lambda t, y, _: y)
    second = iso.solve_dde(negative_feedback, first, [2.5, 9], 1.0, event=event, **options)
    assert iso.is_event(second.result)
    close(by_series(second.event_ts[0], 1, 1, 1, 1), 0, 0, 1e-7)


def test_the_past_is_kept_in_a_ring_that_need_only_span_the_delay():
    def solve(t1, **options):
        options |= dict(delays=np.pi / 2, rtol=1e-8, atol=1e-8, throw=False)
        return iso.solve_dde(negative_feedback, lambda t, _: jnp.sin(t), [0, t1], 1.0, **options)

    long = solve(500.0, history_steps=40)
    assert steps_of(long) > 2000
    close(long.ys[-1], np.sin(500), 1e-5)
    short = solve(500.0, history_steps=4)
    assert short.result == iso.RESULTS.max_steps_reached and "history_steps" in short.explain()


@pytest.mark.thorough
def test_a_batch_on_xla_takes_the_steps_of_the_compiled_route():
    def end(delay, native):
        delays = [delay, lambda t, y, _: delay + y**2]
        options = dict(delays=delays, y0=0.5, native=native, solver=iso.Tsit5())
        return iso.solve_dde(lambda t, y, past, _: -past.prod(), 1.0, [0, 4.0], **options).ys[-1]

    delays = jnp.linspace(0.01, 1, 40)
    close(*(jax.vmap(lambda x, own=own: end(x, own))(delays) for own in (True, False)), 1e-6)


@pytest.mark.parametrize(
    "delay, ts, words",
    [
        (-0.1, [0, 1.0], r"delays\[0\] is -0.1"),
        (np.nan, [0, 1.0], "not finite"),
        (1.0, [1.0, 0], "forwards"),
        (lambda t, y, _: 0.5 - t, [0, 1.0], "turned negative.*t = 0.5"),
    ],
)
def test_a_delay_that_looks_ahead_is_a_named_failure(delay, ts, words):
    with pytest.raises(iso.SolverError, match=words):
        iso.solve_dde(negative_feedback, 1.0, ts, 1.0, delays=[delay])


@pytest.mark.parametrize(
    "changes, words",
    [
        (dict(delays=[]), "`delays`"),
        (dict(delays=[[1.0]]), "`delays`"),
        (dict(delays=[lambda t: 1.0]), "`delays`"),
        (dict(delays=[lambda t, y, _: jnp.ones(2)]), "one real number"),
        (dict(history=None), "`history`"),
        (dict(history=lambda t: 1.0), "`history`"),
        (dict(history=jnp.ones(2), y0=jnp.ones(3)), "`history` has shapes"),
        (dict(f=lambda t, y, args: y), "`f`"),
        (dict(args=1j), "complex"),
        (dict(mass_matrix=np.eye(1)), "neutral"),
        (dict(history_steps=0), "`history_steps`"),
        (dict(adjoint=iso.BacksolveAdjoint()), "default adjoint"),
    ],
)
def test_a_bad_argument_is_named(changes, words):
    usual = dict(f=negative_feedback, history=1.0, ts=[0, 1.0], args=1.0, delays=[1.0])
    with pytest.raises((TypeError, ValueError), match=words):
        iso.solve_dde(**usual | changes)


def by_small_steps(lag, rate, t1, count=200_000):
    """y' = −rate y(t − lag) from 1, after a history of 0, by the midpoint rule."""
    h, ys = t1 / count, [1.0]
    for i in range(count):
        place = i + 0.5 - lag((i + 0.5) * h) / h
        k = min(int(place), i - 1)
        ys.append(ys[-1] - h * rate * (place >= 0 and ys[k] + (place - k) * (ys[k + 1] - ys[k])))
    return ys[-1]


@pytest.mark.parametrize("jump_ts", [[], [2.0]])
def test_a_delay_that_jumps_up_goes_back_over_breaking_points(jump_ts):
    delays = [lambda t, y, _: jnp.where(t < 2, 0.5, 2.5)]
    options = dict(delays=delays, y0=1.0, rtol=1e-8, atol=1e-8, jump_ts=jump_ts)
    found = iso.solve_dde(negative_feedback, 0.0, [0, 5.0], 1.0, **options).ys[-1]
    close(found, by_small_steps(lambda t: 0.5 if t < 2 else 2.5, 1, 5), 0, 1e-5)


def test_a_delayed_time_that_passes_a_breaking_point_and_returns_is_seen():
    options = dict(delays=[lambda t, y, _: 2 + 1.5 * jnp.sin(3 * t)], y0=1.0, atol=1e-6)
    found = iso.solve_dde(negative_feedback, 0.0, [0, 10.0], 0.5, **options).ys[-1]
    close(found, by_small_steps(lambda t: 2 + 1.5 * np.sin(3 * t), 0.5, 10), 0, 1e-4)


def test_a_sample_that_is_held_halves_the_state_each_time():
    options = dict(delays=[lambda t, y, _: t - jnp.floor(t)], jump_ts=np.arange(1.0, 6))
    found = iso.solve_dde(negative_feedback, 1.0, np.arange(7.0), 0.5, **options).ys
    close(found, 0.5 ** np.arange(7), 1e-5)


def test_a_declared_pulse_in_the_history_is_not_passed_over():
    def history(t, _):
        return jnp.where((t > -6) & (t < -5), 1.0, 0.0)

    options = dict(delays=10, jump_ts=[-6, -5], atol=1e-8)
    close(iso.solve_dde(negative_feedback, history, [0, 9.0], -1.0, **options).ys[-1], 1)


def test_a_history_path_that_is_too_short_is_named():
    history = iso.LinearInterpolation([-1, 0], np.array([3.0, 1]))
    with pytest.raises(iso.SolverError, match="reach back"):
        iso.solve_dde(negative_feedback, history, [0, 1.0], 1.0, delays=2.0)


def test_float32_keeps_its_accuracy_far_from_the_time_zero():
    with jax.enable_x64(False):
        options = dict(delays=0.7, y0=1.0, rtol=1e-5)
        solution = iso.solve_dde(negative_feedback, 0.0, [1e5, 1e5 + 6], 1.0, **options)
    close(solution.ys[-1], by_series(6, 0.7, 1, 0, 1), 0, 2e-5)
    assert steps_of(solution) < 40
