"""Derivatives through events, jumps and steady states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import (
    both_ways,
    bouncing,
    close,
    falling,
    height,
    linear,
    named,
    sliced,
    solve,
    solve_fixed,
    solve_mirrored,
)

SIGNS = np.array([1.0, -1.0])
DROP = np.array([5.0, 0.0])


def in_both_modes(function, x):
    return jnp.stack([jax.jacrev(function)(x), jax.jacfwd(function)(x)])


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], quick=["Tsit5"])
def test_the_time_of_an_impact(method):
    def run(sign):
        def impact(gravity):
            options = dict(args=gravity, event=iso.Event(height), solver=named(method))
            return sign * solve_mirrored(falling, DROP, 5, sign, **options).ts[0]

        return impact(10.0), in_both_modes(impact, 10.0)

    close(both_ways(run), (1.0, -0.05))


@sliced(
    "method, adjoint",
    [(m, a) for m in ("Tsit5", "Rodas5P", "BDF") for a in ("ImplicitAdjoint", "DirectAdjoint")],
    thorough=[("Tsit5", "ImplicitAdjoint"), ("Rodas5P", "DirectAdjoint")],
)
def test_a_steady_state_with_a_singular_jacobian(method, adjoint):
    def exchange(t, y, k):
        return jnp.array([-1.0, 1.0]) * (k * y[0] - y[1])

    def run(sign):
        def at_rest(k):
            options = dict(args=k, solver=named(method), adjoint=named(adjoint))
            event = iso.Event(iso.steady_state_event())
            y0 = jnp.array([1.0, 0.0])
            return solve_mirrored(exchange, y0, jnp.inf, sign, event=event, **options).ys[0, 0]

        return at_rest(2.0), in_both_modes(at_rest, 2.0)

    close(both_ways(run), (1 / 3, -1 / 9), 2e-6)


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], thorough=["Tsit5"])
def test_the_time_of_a_jump(method):
    def run(sign):
        def final(switch):
            controller = iso.PIDController(1e-8, 1e-8, jump_ts=[sign * switch])
            options = dict(args=switch, solver=named(method), stepsize_controller=controller)
            return solve_mirrored(
                lambda t, y, s: jnp.where(t < s, 1.0, 0.0), 0.0, 2, sign, **options
            ).ys[0]

        return final(0.7), in_both_modes(final, 0.7)

    close(both_ways(run), (0.7, 1.0), 1e-10)


def ball(p, t):
    """The height after three bounces, the time of the third, and the speed at the second."""
    drop, gravity, e = p
    first, speed = jnp.sqrt(2 * drop / gravity), jnp.sqrt(2 * drop * gravity)
    third = first * (1 + 2 * e + 2 * e**2)
    return jnp.stack(
        [e**3 * speed * (t - third) - gravity / 2 * (t - third) ** 2, third, -e * speed]
    )


@sliced(
    "method, checkpoints",
    [(m, c) for m in ("Tsit5", "Rodas5P", "BDF", "Auto", "Kvaerno5") for c in (None, 3)],
    thorough=[("Tsit5", 3), ("BDF", 3)],
)
def test_through_bounces(method, checkpoints):
    def outputs(p):
        solution = solve(
            falling,
            jnp.stack([p[0], 0.0]),
            0.0,
            4.5,
            args=p[1],
            event=bouncing(p[2]),
            solver=named(method),
            saveat=iso.SaveAt(ts=[4.2]),
            stepsize_controller=iso.PIDController(1e-10, 1e-10, dtmax=0.2),
            adjoint=iso.RecursiveCheckpointAdjoint(checkpoints),
        )
        return jnp.stack([solution.ys[0, 0], solution.event_ts[2], solution.event_ys[1, 1]])

    p = jnp.array([5.0, 10.0, 0.8])
    close(jax.jacrev(outputs)(p), jax.jacfwd(ball)(p, 4.2), atol=1e-7)
    if checkpoints is None:
        close(jax.jacfwd(outputs)(p), jax.jacfwd(ball)(p, 4.2), atol=1e-7)


@pytest.mark.exhaustive
def test_a_hessian_through_bounces():
    def final(p):
        y0 = jnp.stack([p[0], 0.0])
        options = dict(args=p[1], event=bouncing(p[2]), solver=iso.Heun())
        return solve_fixed(falling, y0, 0.0, 4.2, 0.3, **options).ys[0, 0]

    p = jnp.array([5.0, 10.0, 0.8])
    close(jax.jit(jax.hessian(final))(p), jax.hessian(lambda p: ball(p, 4.2)[0])(p), 1e-9)


@sliced("method", ["Tsit5", "Rodas5P", "Auto", "BDF", "Radau5"], thorough=["Tsit5"])
def test_constant_gravity_is_no_jump_to_the_second_derivative_of_a_bounce(method):
    """Dropped from 5, the ball has bounced once by t = 2, and is at 3.6 √(10 g) − 2 g − 13."""

    def final(gravity, sign):
        options = dict(args=gravity, event=bouncing(0.8), solver=named(method))
        return solve_mirrored(falling, DROP, 2, sign, **options).ys[0, 0]

    close(both_ways(lambda sign: jax.jacfwd(jax.jacfwd(final))(10.0, sign)), -0.09, 1e-5)


@sliced("checkpoints", [(None,), (2,)], thorough=[(2,)])
def test_the_derivative_is_exactly_that_of_coarse_fixed_steps(checkpoints):
    """With every kind of event and of saving, and parameters in each function."""

    def loss(p):
        events = [
            iso.Event(
                lambda t, y, a: y[0] - p[1] * jnp.sin(t),
                affect=lambda t, y, a: y * jnp.stack([1, -p[2]]),
            ),
            iso.doses(jnp.stack([p[3], 2.9]), jnp.stack([p[4], 0])),
            iso.Event(lambda t, y, a: t * p[5] - 3.5),
        ]
        solution = solve_fixed(
            lambda t, y, a: jnp.stack([y[1], -p[0] * (2 + jnp.sin(y[0]))]),
            jnp.array([1.0, 0.0]),
            0.0,
            5.0,
            0.3,
            event=events,
            solver=iso.Bosh3(),
            saveat=iso.SaveAt(ts=[1.1, 2.9], steps=True, dense=True),
            adjoint=iso.RecursiveCheckpointAdjoint(checkpoints),
            max_steps=40,
        )
        parts = (
            solution.ts,
            solution.ys,
            solution.event_ts,
            solution.event_ys,
            solution.evaluate(3.0),
        )
        return sum(jnp.sum(jnp.sin(jnp.where(jnp.isfinite(x), x, 0))) for x in parts)

    p = jnp.array([1.3, 0.1, 0.9, 0.4, 0.3, 0.9])
    values = jax.jit(jax.vmap(loss))(p + 1e-6 * jnp.vstack([jnp.eye(6), -jnp.eye(6)]))
    close(jax.jit(jax.grad(loss))(p), (values[:6] - values[6:]) / 2e-6, 1e-6)


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], thorough=["Tsit5"])
def test_doses_against_their_closed_form(method, request):
    """Unsorted, repeated, at both ends, outside and unused; differentiated in times and amounts."""
    ts = np.array([0.0, 0.5, 1.0, 1.7, 3.0])

    def saved(p):
        event = iso.doses(p["times"], {"drug": p["amounts"]})
        field = lambda t, y, k: {"drug": -k * y["drug"], "clock": 1.0}  # noqa: E731
        options = dict(event=event, solver=named(method), rtol=1e-9, atol=1e-9)
        return iso.solve(field, {"drug": 0.0, "clock": 0.0}, ts, p["rate"], **options).ys["drug"]

    def exact(p):
        ages = ts[:, None] - jnp.nan_to_num(p["times"], posinf=9)
        given = (ages >= 0) & (p["times"] >= 0)
        return jnp.sum(jnp.where(given, p["amounts"] * jnp.exp(-p["rate"] * ages), 0), axis=1)

    times = jnp.array([1.0, 0.0, 0.3, 3.0, 0.3, -1.0, jnp.inf])
    p = {"times": times, "amounts": jnp.arange(1.0, 8.0), "rate": 0.7}
    found, pullback = jax.vjp(saved, p)
    close(found, exact(p))
    weights = jnp.array([0.0, 1.0, 2.0, 3.0, 0.0])
    (gradient,), (right,) = pullback(weights), jax.vjp(exact, p)[1](weights)
    close((gradient["amounts"], gradient["rate"]), (right["amounts"], right["rate"]))
    if method == "BDF":
        reason = "a save at the very time of a dose sees the slope of a first-order step"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    # Two doses at one time move as one.
    merged = lambda d: np.array([d[0], d[1], d[2] + d[4], d[3], d[5], d[6]])  # noqa: E731
    close(merged(gradient["times"]), merged(right["times"]), 1e-5)


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], thorough=["Tsit5"])
def test_a_field_that_jumps_where_a_condition_fires(method):
    """y' = a below 1 and 5 above, so y(2) = 1 + 5 (2 − 1/a)."""

    def final(a):
        event = iso.Event(lambda t, y, a: y - 1, affect=lambda t, y, a: y)
        options = dict(args=a, event=event, solver=named(method))
        return solve(lambda t, y, a: jnp.where(y < 1, a, 5.0), 0.0, 0.0, 2.0, **options).ys[0]

    close(jax.value_and_grad(final)(0.8), (4.75, 5 / 0.64), 1e-5)


@pytest.mark.thorough
def test_an_effect_that_does_not_fire_leaves_no_nan():
    def final(threshold):
        event = iso.Event(
            [lambda t, y, a: y - threshold, lambda t, y, a: jnp.sqrt(0 * y) + 1],
            affect=lambda t, y, a: jnp.sqrt(y - 0.75),
        )
        return solve_fixed(lambda t, y, a: 1.0, 0.0, 0.0, 1.2, 0.25, event=event).ys[0]

    # From the event at t = p, y = √(p − 3/4) + 1.2 − p.
    close(jax.vmap(jax.grad(final))(jnp.array([1.11, 5.0])), [0.5 / 0.6 - 1, 0], 1e-10)


@sliced("method", ["Rodas5P", "BDF"], thorough=["Rodas5P"])
def test_a_jump_in_a_nonlinear_constraint(method):
    """z³ + z = 2 until `switch` and 10 after, so z is 1 and then 2, and y' = z."""

    def final(switch):
        def field(t, y, args):
            return jnp.stack([y[1], y[1] ** 3 + y[1] - jnp.where(t < switch, 2, 10)])

        term = iso.ODETerm(field, mass_matrix=[1, 0])
        return iso.solve(term, jnp.zeros(2), [0.0, 1.0], solver=named(method), jump_ts=[switch]).ys[
            1, 0
        ]

    close(jax.value_and_grad(final)(0.3), (1.7, -1.0))


@sliced(
    "adjoint",
    ["BacksolveAdjoint", "InterpolatingAdjoint", "ForwardSensitivity"],
    thorough=["BacksolveAdjoint"],
)
def test_continuous_adjoints_keep_to_jumps_and_refuse_to_move_them(adjoint):
    def final(rate, start):
        options = dict(
            adjoint=named(adjoint), solver=iso.Tsit5(), jump_ts=jnp.stack([start, start + 1e-4])
        )
        field = lambda t, y, k: jnp.where((t > start) & (t < start + 1e-4), k * y, 0)  # noqa: E731
        return iso.solve(field, 1.0, [0.0, 9.0], rate, **options).ys[1]

    close(jax.grad(final)(1e4, 3.0), 1e-4 * np.e, 1e-5)
    with pytest.raises(ValueError, match="`jump_ts`"):
        jax.jit(jax.grad(final, 1))(1e4, 3.0)
    with pytest.raises(ValueError, match="cannot follow an `event`"):
        solve(linear, 1.0, args=1.0, event=iso.doses([0.5], 1.0), adjoint=named(adjoint))


def come_to_rest(field, y0, p, **options):
    options = dict(args=p, solver=iso.Rodas3P(), adjoint=iso.ImplicitAdjoint(), **options)
    return solve(field, y0, 0.0, jnp.inf, event=iso.Event(iso.steady_state_event()), **options).ys[
        0
    ]


@pytest.mark.thorough
def test_the_implicit_adjoint_with_a_conserved_sum_that_has_parameters():
    """Two tanks level out at (v a0 + b0) / (v + 1)."""

    def level(p):
        field = lambda t, y, v: (y[1] ** 3 - y[0] ** 3) * jnp.stack([1 / v, -1])  # noqa: E731
        return come_to_rest(field, p[1:], p[0])[0]

    def exact(p):
        return (p[0] * p[1] + p[2]) / (p[0] + 1)

    p = jnp.array([3.0, 2.0, 1.0])
    close(jax.jit(jax.grad(level))(p), jax.grad(exact)(p))
    close(jax.jit(jax.hessian(level))(p), jax.hessian(exact)(p), atol=1e-7)


@pytest.mark.thorough
def test_the_implicit_adjoint_refuses_an_end_that_depends_on_the_path():
    def epidemic(t, y, rate):
        return jnp.stack([-rate * y[0], rate * y[0] - 1]) * y[1]

    def spared(rate, throw):
        return come_to_rest(epidemic, jnp.array([1.0, 0.01]), rate, throw=throw)[0]

    assert np.isnan(jax.grad(spared)(2.0, False))
    with pytest.raises(RuntimeError, match="not isolated"):
        jax.block_until_ready(jax.grad(spared)(2.0, True))


@pytest.mark.thorough
def test_the_implicit_adjoint_refuses_a_conserved_sum_that_a_source_has_changed():
    def at_rest(source):
        def field(t, y, source):
            return jnp.stack([y[1] - y[0] + source * jnp.exp(-20 * t), y[0] - y[1]])

        return come_to_rest(field, jnp.array([1.0, 0.0]), source, throw=False)[0]

    assert np.isnan(jax.grad(at_rest)(0.04))


@sliced("method", ["Tsit5", "Rodas5P"], thorough=["Rodas5P"])
def test_the_time_at_which_a_nonnegative_tank_runs_empty(method):
    def empty(q):
        options = dict(args=q, event=iso.Event(lambda t, y, q: y), nonnegative=True, tol=1e-9)
        return solve(
            lambda t, y, q: -q * (1 + y), 1.0, 0.0, 5.0, solver=named(method), **options
        ).ts[0]

    q = np.array([0.7, 0.9, 1.3])
    close(jax.vmap(jax.value_and_grad(empty))(q), (np.log(2) / q, -np.log(2) / q**2), 1e-5)


@pytest.mark.thorough
def test_cells_that_fire_together_keep_their_own_derivatives():
    def final(drive):
        event = iso.Event(
            lambda t, v, _: v - 1, affect=lambda t, v, _, fired: jnp.where(fired, 0, v)
        )
        return solve(lambda t, v, i: i - v, jnp.zeros(2), 0.0, 2.0, args=drive, event=event).ys[0]

    def exact(drive):
        return drive * (1 - jnp.exp(jnp.log(drive / (drive - 1)) - 2))

    drive = jnp.full(2, 1.5)
    close(jax.jacrev(final)(drive), jax.jacfwd(exact)(drive), atol=1e-6)


@pytest.mark.thorough
def test_cells_that_one_dose_sets_off_fire_at_its_time():
    def final(drive):
        def reset(t, v, args, fired):
            return jnp.where(fired, 0, v)

        events = [iso.doses([0.5], jnp.ones(2)), iso.Event(lambda t, v, _: v - 1, affect=reset)]
        options = dict(args=drive, event=events, solver=iso.Euler())
        return solve_fixed(lambda t, v, drive: drive, jnp.zeros(2), 0.0, 1.0, 0.2, **options).ys[0]

    close(jax.jacrev(final)(jnp.array([0.3, 0.4])), 0.5 * np.eye(2), atol=1e-12)


@sliced(
    "method",
    "Auto Tsit5 Dopri8 Vern7 Heun Rodas5P BDF Radau5 Kvaerno5 KenCarp4".split(),
    thorough=["Tsit5"],
)
def test_the_time_of_a_jump_that_is_only_in_step_ts(method):
    """y' = −y + (0, then 1) and z' = y, so z(1) gains exp(T − 1) − T from the jump at T."""

    def final(switch, sign, is_closed):
        def field(t, y, args):
            is_late = jnp.where(is_closed, t >= switch, t > switch)
            return jnp.stack([is_late - y[0], y[0]])

        controller = iso.PIDController(1e-8, 1e-8, step_ts=[sign * switch])
        options = dict(solver=named(method), stepsize_controller=controller, max_steps=2**15)
        options["native"] = method == "Tsit5"  # which is quicker to compile
        return solve_mirrored(field, jnp.array([1.0, 0]), 1, sign, **options).ys[0, 1]

    right = np.exp(-0.5) + 0.5 - np.exp(-1), np.exp(-0.5) - 1
    cases = np.array([1.0, 1, -1, -1]), np.array([True, False, True, False])
    close(jax.vmap(jax.value_and_grad(final), (None, 0, 0))(0.5, *cases), right, 1e-4)


@sliced("method", ["Tsit5", "Rodas5P"], quick=["Tsit5"])
def test_an_event_in_a_step_that_ends_at_a_jump(method):
    def end(times):
        return iso.solve(
            lambda t, y, times: (t >= times[1]) - 0.3 * y,
            1.0,
            [0, 3],
            times,
            solver=named(method),
            event=iso.Event(lambda t, y, times: t - times[0], affect=lambda t, y, _: y + 1),
            jump_ts=times[1:],
        ).ys[-1]

    times = np.array([(t, t + gap) for t in np.arange(0.2, 2.3, 0.1) for gap in (0, 0.01, 0.1)])
    close(jax.vmap(jax.grad(end))(times), [0.3, -1] * np.exp(-0.3 * (3 - times)), 1e-4)
