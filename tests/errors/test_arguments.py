"""A malformed call raises while tracing, and names the argument and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import decay, solve

CALL = dict(terms=iso.ODETerm(decay), solver=iso.Tsit5(), t0=0, t1=1, dt0=0.1, y0=jnp.ones(2))
PID = iso.PIDController(1e-3, 1e-3)


@pytest.mark.parametrize(
    "change, kind, message",
    [
        (dict(solver=iso.Tsit5), TypeError, r"`solver` is the class.*`Tsit5\(\)`"),
        (dict(solver="Tsit5"), TypeError, "`solver` is a `str`"),
        (dict(terms=decay), TypeError, r"`terms`.*ODETerm\(f\)"),
        (dict(terms=iso.ODETerm(lambda *_: jnp.ones(3))), ValueError, r"\(3,\).*`y0`.*\(2,\)"),
        (dict(terms=iso.ODETerm(lambda t, y, a: [y[1], y[0]])), ValueError, "jnp.stack"),
        (dict(terms=iso.ODETerm(lambda t, y: y)), TypeError, r"`vector_field`.*\(t, y, args\)"),
        (dict(terms=iso.ODETerm(decay, jac=decay), solver=iso.Rodas5P()), ValueError, "`jac`"),
        (dict(t0=1j), ValueError, "`t0` must be real"),
        (dict(t1=jnp.ones(2)), ValueError, "`t1` must be a scalar.*vmap"),
        (dict(t1=None), TypeError, "`t1` must be a real number"),
        (dict(dt0=None), ValueError, "`dt0` is None.*PIDController"),
        (dict(y0={"a": "one"}), TypeError, r"`y0\['a'\]`"),
        (dict(saveat=[0.5]), TypeError, r"`saveat`.*SaveAt\(ts="),
        (dict(stepsize_controller=iso.PIDController), TypeError, "`stepsize_controller` is the"),
        (dict(stepsize_controller=PID, solver=iso.Euler()), ValueError, "no error estimate"),
        (dict(stepsize_controller=iso.StepTo([0, 1])), ValueError, "`dt0=None`"),
        (dict(stepsize_controller=iso.PIDController(0.1, jnp.ones(3))), ValueError, "`atol`"),
        (dict(stepsize_controller=iso.PIDController(None, 0.1)), TypeError, "`rtol`"),
        (dict(stepsize_controller=iso.PIDController(0.1, 0.1, abs)), ValueError, "`norm`"),
        (dict(max_steps=1e4), TypeError, "`max_steps`"),
        (dict(max_steps=-1), ValueError, "`max_steps`"),
        (dict(max_steps=None, saveat=iso.SaveAt(dense=True)), ValueError, "`max_steps=None`"),
        (dict(throw="no"), TypeError, "`throw`"),
        (dict(event=object()), TypeError, "`event`"),
        (dict(progress_meter=iso.TextProgressMeter), TypeError, "Call it"),
        (dict(solver_state=1.0), TypeError, "`solver_state`"),
        (dict(controller_state=1.0), TypeError, "`controller_state`"),
        (dict(made_jump=1.0), TypeError, "`made_jump`"),
    ],
)
def test_malformed_call(change, kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape(lambda: iso.diffeqsolve(**CALL | change).ys)


@pytest.mark.parametrize(
    "build, kind, message",
    [
        (lambda: iso.SaveAt(), ValueError, "Nothing would be saved"),
        (lambda: iso.SaveAt(ts=[]), ValueError, "Nothing would be saved"),
        (lambda: iso.SubSaveAt(), ValueError, "Nothing would be saved"),
        (lambda: iso.SaveAt(t1=2.5), TypeError, "`t1`.*`ts`"),
        (lambda: iso.SaveAt(ts=[[1.0]]), ValueError, "one-dimensional"),
        (lambda: iso.SaveAt(steps=-1), ValueError, "`steps`"),
        (lambda: iso.SaveAt(t1=True, subs=iso.SubSaveAt(t0=True)), ValueError, "`subs`"),
        (lambda: iso.SaveAt(subs=[1.0]), TypeError, "`subs`"),
        (lambda: iso.StepTo([0.0]), ValueError, "two entries"),
        (lambda: iso.PIDController(0.1, 0.1, factormin=2), ValueError, "`factormin`"),
        (lambda: iso.ODETerm(decay, jac=jnp.eye(2)), TypeError, "`jac`"),
        (lambda: solve(decay, 1.0).evaluate(0.5), ValueError, "dense=True"),
    ],
)
def test_malformed_option(build, kind, message):
    with pytest.raises(kind, match=message):
        build()


def test_an_argument_of_solve_ivp_points_to_its_counterpart():
    with pytest.raises(TypeError, match="no `max_step`. Use `dtmax`"):
        iso.solve(lambda t, y, args: -y, 1.0, [0, 1], max_step=0.1)


SECONDS = np.array([0, 30], "timedelta64[s]")


@pytest.mark.parametrize(
    "build, name",
    [
        (lambda: iso.solve(decay, 1.0, SECONDS), "ts"),
        (lambda: iso.solve(decay, 1.0, np.datetime64("2024-03-01") + SECONDS), "ts"),
        (lambda: iso.diffeqsolve(**CALL | dict(t1=SECONDS[1])), "t1"),
        (lambda: iso.PIDController(0.1, 0.1, jump_ts=SECONDS), "jump_ts"),
        (lambda: iso.PIDController(0.1, 0.1, dtmax=SECONDS[1]), "dtmax"),
        (lambda: iso.doses(SECONDS, 1.0), "ts"),
        (lambda: iso.LinearInterpolation(SECONDS, np.ones(2)), "ts"),
        (lambda: iso.Euler().init(CALL["terms"], 0.0, SECONDS[1], 1.0, None), "t1"),
    ],
)
def test_durations_and_dates_are_refused_for_they_have_a_unit(build, name):
    with pytest.raises(TypeError, match=f"`{name}`.*your model's unit"):
        build()


class Swapped:
    def __call__(self, state, time, rate):
        return -rate * state


@pytest.mark.parametrize(
    "field", [lambda y, t, k: -k * y, lambda y, _, k: -k * y, lambda x, t, *k: -x, Swapped()]
)
def test_a_field_in_the_order_of_odeint_warns_at_the_line_of_the_call(field):
    with pytest.warns(UserWarning, match="Put the time first") as caught:
        iso.Euler().func(iso.ODETerm(field), 0.0, 1.0, 1.0)
    assert {warning.filename for warning in caught} == {__file__}
    with pytest.raises(UserWarning, match="Put the time first"):  # the suite's are errors
        iso.solve(field, 1.0, [0, 1], 1.0)


@pytest.mark.parametrize("field", [lambda y, u, k: -u, lambda _, y, t: -y, lambda time, t, k: -t])
def test_other_names_do_not_warn(field):
    assert iso.Euler().func(iso.ODETerm(field), 0.0, 1.0, 1.0) == -1
