"""Derivatives that need shorter steps than the state does, against closed forms."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import isocline as iso

from ..support import close, named, sliced, solve

MODES = {"reverse": jax.jacrev, "forward": jax.jacfwd}
UNCONTROLLED = iso.RecursiveCheckpointAdjoint(error_control=False)
METHODS = ["Auto", "Tsit5", "Vern7", "Rodas5P", "Radau5", "Kvaerno5", "KenCarp4", "BDF"]


def forced(t, y, args):
    rate, strength = args
    return -rate * y + strength * jnp.sin(t)


def response(t, rate):
    """The derivative of that solution in the strength."""
    return (rate * jnp.sin(t) - jnp.cos(t) + jnp.exp(-rate * t)) / (1 + rate**2)


def at_rest(strength, t1=20.0, **options):
    return solve(forced, 0.0, 0.0, t1, args=(1.0, strength), tol=1e-7, **options)


@sliced(
    "method, mode, native",
    [(m, mode, native) for m in METHODS for mode in MODES for native in (True, False)],
    quick=[("Auto", "reverse", True)],
    thorough=[("Tsit5", "forward", False), ("BDF", "reverse", True), ("Radau5", "forward", True)],
)
def test_a_forcing_that_is_too_weak_to_steer_the_steps(method, mode, native):
    def final(strength, rate, y0, t1):
        options = dict(solver=named(method), native=native)
        return iso.solve(forced, y0, jnp.stack([0, t1]), (rate, strength), **options).ys[-1]

    derivative = jax.jit(MODES[mode](final))
    cases = [(p, 0.01, 1.0, 100.0) for p in (0.0, 1e-6, 1e-5)] + [(0.0, 1.0, 0.0, 20.0)]
    # A mirror image in time has the same derivative.
    for strength, rate, y0, t1 in [*cases, (0.0, -1.0, 0.0, -20.0)]:
        expected = response(abs(t1), abs(rate))
        close(derivative(strength, rate, y0, t1), expected, 0, 2e-3 if method == "BDF" else 1e-4)


@sliced("mode", list(MODES), thorough=["reverse"])
def test_a_batch_of_states_near_equilibrium_in_any_units(mode):
    def final(p, unit, t1):
        def field(t, y, p):
            return p * unit[0] / unit[1] - y

        y0, options = unit[0] * (1 + 1e-6), dict(atol=1e-10 * unit[0])
        return iso.solve(field, y0, jnp.stack([0, t1]), p, **options).ys[-1] / unit[0]

    units = np.array([[1, 1], [1, 1], [1e-18, 1e18], [1e18, 1e-18]])
    t1s = np.array([3.0, 10.0, 3.0, 3.0])
    derivatives = jax.jit(jax.vmap(MODES[mode](final)))(units[:, 1], units, t1s)
    close(derivatives * units[:, 1], -np.expm1(-t1s), 1e-4)


def bounced(height, stiffness, t=3.0, g=9.81):
    """The height at a time when the mass is in the air."""
    speed, frequency = jnp.sqrt(2 * g * height), jnp.sqrt(stiffness)
    contact = (2 * jnp.pi - 2 * jnp.arctan(speed * frequency / g)) / frequency
    period = 2 * speed / g + contact
    return height - g / 2 * (t - jnp.round(t / period) * period) ** 2


@sliced(
    "method, mode",
    [(method, mode) for method in ("Auto", "Tsit5", "Rodas5P") for mode in MODES],
    thorough=[("Auto", "reverse")],
)
def test_through_a_contact_force(method, mode):
    def final(height, stiffness):
        def field(t, y, k):
            return jnp.stack([y[1], -9.81 - k * jnp.minimum(y[0], 0)])

        y0 = jnp.stack([height, 0])
        return iso.solve(field, y0, [0.0, 3.0], stiffness, solver=named(method)).ys[-1, 0]

    derivative = jax.jit(MODES[mode](final))
    for stiffness in (1e4, 1e6):
        close(derivative(1.0, stiffness), jax.grad(bounced)(1.0, stiffness), 2e-3)


@pytest.mark.exhaustive
def test_a_network_whose_last_layer_starts_at_zero():
    first = np.random.default_rng(0).normal(size=(2, 8))

    def hidden(t, y):
        return jnp.tanh(jnp.stack([y, jnp.sin(3 * t)]) @ first)

    def final(last):
        return iso.solve(lambda t, y, last: hidden(t, y) @ last, 0.5, [0.0, 10.0], last).ys[-1]

    ts = np.linspace(0, 10, 2001)
    expected = scipy.integrate.simpson(jax.vmap(hidden, (0, None))(ts, 0.5), x=ts, axis=0)
    close(jax.jit(jax.grad(final))(jnp.zeros(8)), expected, 0, 2e-3)


def test_the_solution_is_the_one_without_a_derivative_and_its_step_limit_is_enough():
    plain = at_rest(0.0)
    most = int(plain.stats["num_steps"])

    def final(strength, **options):
        solution = at_rest(strength, max_steps=most, **options)
        return solution.ys[0], solution.stats["num_steps"]

    derivative, steps = jax.jit(jax.grad(final, has_aux=True))(0.0)
    close(derivative, response(20.0, 1.0), 1e-4)
    assert steps == most < 15


@pytest.mark.thorough
def test_without_error_control_the_steps_of_the_state_are_differentiated():
    ts = at_rest(0.0, saveat=iso.SaveAt(t0=True, steps=True)).ts
    given = iso.StepTo(ts[np.isfinite(ts)])
    derivatives = [
        jax.grad(lambda p, own=own: at_rest(p, **own).ys[0])(0.0)
        for own in (dict(adjoint=UNCONTROLLED), dict(stepsize_controller=given))
    ]
    close(*derivatives, 1e-9)
    assert abs(derivatives[0] - response(20.0, 1.0)) > 1


@sliced(
    "method, mode",
    [(method, mode) for method in ("Tsit5", "Rodas5P", "BDF") for mode in MODES],
    thorough=[("Tsit5", "reverse")],
)
def test_saved_steps_stay_where_they_are_and_get_the_right_derivative(method, mode):
    def saved(x):
        event = iso.Event.at(x[1:], lambda t, y, args: 2 * y)
        options = dict(saveat=iso.SaveAt(steps=True), max_steps=40, solver=named(method))
        solution = at_rest(x[0], event=event, **options)
        return (solution.ys, solution.ts), solution.ts

    x = jnp.array([0.0, 7.0])
    (d_ys, d_ts), ts = jax.jit(MODES[mode](saved, has_aux=True))(x)
    close(ts, saved(x)[1], 1e-12)
    ts = ts[np.isfinite(ts)]
    doubled = np.where(ts >= 7, response(7.0, 1.0) * np.exp(7 - ts), 0)
    close(d_ys[: len(ts), 0], response(ts, 1.0) + doubled, 0, 1e-3 if method == "BDF" else 1e-4)
    close(d_ts[: len(ts), 1], (ts >= 7) & (ts < 20), 0, 1e-12)


@sliced(
    "method, mode",
    [(method, mode) for method in ("Tsit5", "Auto", "BDF") for mode in MODES],
    thorough=[("BDF", "forward")],
)
def test_dense_output_takes_the_steps_that_its_derivative_needs(method, mode):
    ts = np.linspace(0, 20, 41)

    def values(strength):
        return at_rest(strength, saveat=iso.SaveAt(dense=True), solver=named(method)).evaluate(ts)

    close(jax.jit(MODES[mode](values))(0.0), response(ts, 1.0), 0, 2e-4)


@pytest.mark.exhaustive
def test_dense_output_with_no_room_for_those_steps_keeps_its_own():
    def value(strength, max_steps):
        saveat = iso.SaveAt(dense=True)
        solution = at_rest(strength, saveat=saveat, max_steps=max_steps, solver=iso.Bosh3())
        return solution.evaluate(17.0), solution.stats["num_steps"]

    most = int(value(1e-2, 4096)[1])
    close(jax.jacfwd(value, has_aux=True)(1e-2, most)[0], response(17.0, 1.0), 1e-3)


@pytest.mark.exhaustive
def test_dense_output_of_a_field_with_forward_mode_only():
    def value(k):
        def field(t, y, k):
            return -y * jax.lax.while_loop(lambda x: x < 3, lambda x: 2 * x, k)

        return solve(field, 1.0, args=k, saveat=iso.SaveAt(dense=True)).evaluate(0.5)

    close(jax.jacfwd(value)(1.0), -2 * np.exp(-2))


@sliced("mode", list(MODES), thorough=["reverse"])
def test_a_fast_mode_that_no_steps_can_follow_spoils_no_other_derivative(mode):
    def final(p):
        def field(t, y, p):
            return jnp.stack([-p[0] * y[0], y[2], -1e10 * (y[1] - p[1])])

        y0 = np.array([1.0, 1, 0])
        return iso.solve(field, y0, [0.0, 10.0], p, solver=iso.Rodas5P()).ys[-1, 0]

    close(jax.jit(MODES[mode](final))(jnp.array([0.1, 1])), np.array([-10 / np.e, 0]), 1e-5)


@pytest.mark.thorough
def test_a_derivative_that_dies_away_is_not_chased_into_its_rounding_errors():
    """The steady state of a rod does not depend on its conductivity."""

    def field(t, y, p):
        return p * 400 * jnp.diff(jnp.pad(y, 1, constant_values=(1, 0)), 2)

    def heat(p):
        saveat = iso.SaveAt(dense=True)
        options = dict(args=p, solver=iso.Rodas5P(), saveat=saveat, max_steps=5000, tol=1e-5)
        solution = solve(field, jnp.zeros(20, jnp.float32), 0.0, 1e4, **options)
        return solution.evaluate(1e4).sum(), jnp.isfinite(solution.interpolation.ts).sum()

    with jax.enable_x64(False):
        own = heat(jnp.float32(1))[1]
        derivative, refined = jax.jacfwd(heat, has_aux=True)(jnp.float32(1))
    close(derivative, 0, atol=1e-3)
    assert own < refined < 5 * own


@pytest.mark.exhaustive
def test_a_guard_in_the_field_sees_only_the_solution():
    def final(rate):
        def field(t, y, rate):
            return rate * eqx.error_if(y, y > 1.001, "too large") * (1 - y)

        return solve(field, 0.5, 0.0, 7.0, args=rate).ys[0]

    close(jax.grad(final)(1.0), jax.grad(lambda k: 1 / (1 + jnp.exp(-7 * k)))(1.0), 1e-5)


@sliced("mode", list(MODES), thorough=["forward"])
def test_a_boolean_event_fires_where_it_did_without_a_derivative(mode):
    def final(strength):
        solution = at_rest(strength, t1=1e3, event=iso.Event(lambda t, y, args: t > 2))
        return solution.ys[0], solution.ts[0]

    derivative, t = jax.jit(MODES[mode](final, has_aux=True))(0.0)
    assert 3 < t < 1e3
    close(derivative, response(t, 1.0), 0, 1e-4)


@sliced("mode", list(MODES))
def test_an_event_that_only_shorter_steps_meet_is_left_out(mode):
    def final(rate, **options):
        def field(t, y, rate):
            return jnp.stack([-1e-3 * y[0], rate * jnp.cos(t)])

        # It is never found by steps that leap the spike.
        spike = iso.Event(lambda t, y, args: y[2] - 0.5)

        def with_spike(t, y, rate):
            return jnp.append(field(t, y, rate), 2 * jnp.exp(-((2 * (t - 30)) ** 2)))

        y0 = jnp.array([1.0, 0, 0])
        solution = solve(with_spike, y0, 0.0, 100.0, args=rate, event=spike, tol=1e-6, **options)
        return solution.ys[0, 1], solution.stats["num_events"]

    derivative, events = jax.jit(MODES[mode](final, has_aux=True))(0.0)
    assert events == 0
    close(derivative, MODES[mode](lambda p: final(p, adjoint=UNCONTROLLED)[0])(0.0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("fn", [None, lambda t, y, args: y**2], ids=["outside", "in fn"])
def test_a_second_derivative_at_rest(fn):
    def loss(strength):
        if fn is None:
            return at_rest(strength).ys[0] ** 2
        return at_rest(strength, saveat=iso.SaveAt(t1=True, fn=fn)).ys[0]

    close(jax.jit(jax.hessian(loss))(0.0), 2 * response(20.0, 1.0) ** 2, 1e-4)


@sliced("native", [(True,), (False,)], thorough=[(True,)])
def test_a_derivative_that_is_all_nan_raises_and_only_with_throw(native):
    def final(y0, throw):
        def field(t, y, args):
            return jnp.sqrt(y * y)

        return solve(field, y0, native=native, throw=throw).ys[0]

    gradient = eqx.filter_jit(jax.grad(final))
    close(gradient(jnp.array(1.0), True), np.e)
    with pytest.raises(eqx.EquinoxRuntimeError, match="succeeded, but its derivative is NaN"):
        gradient(jnp.array(0.0), True)
    assert np.isnan(gradient(jnp.array(0.0), False))


def test_an_adjoint_that_was_stored_without_the_option_has_it_on():
    stored = iso.RecursiveCheckpointAdjoint(7)
    del vars(stored)["error_control"]
    opened = jax.tree.map(lambda x: x, pickle.loads(pickle.dumps(stored)))
    assert opened.error_control is True and opened.checkpoints == 7
