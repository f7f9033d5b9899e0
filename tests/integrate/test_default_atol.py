"""With no `atol`, `solve` is as accurate in any units."""

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import isocline as iso

from ..support import close, named, sharded, sliced, square

UNITS = np.array([1e-18, 1e-12, 1e-6, 1, 1e18])
METHODS = ["Auto", "Tsit5", "Rodas5P", "Radau5", "Kvaerno5", "BDF"]


def spring(t, y, args):
    """In a time that runs in the direction `sign`, with a sine and a late step as forces."""
    sign, sine, step = args
    return sign * jnp.stack([y[1], sine * jnp.sin(2 * sign * t) + step * (sign * t > 4) - y[0]])


# The start, the two forces, and x(10), all for a unit of 1.
SPRINGS = np.array(
    [
        [1, 0, 0, np.cos(10)],
        [0, 1, 0, (2 * np.sin(10) - np.sin(20)) / 3],
        [0, 0, 1, 1 - np.cos(6)],
        [1e-13, 0, 1, 1 - np.cos(6)],
        [0, 0, 0, 0],
    ]
)


@sliced(
    "method, dtype",
    [(method, dtype) for method in METHODS for dtype in ("float64", "float32")],
    quick=[("Auto", "float64")],
    thorough=[("BDF", "float32")],
)
def test_a_spring_in_any_units_from_a_displacement_from_rest_and_from_near_rest(method, dtype):
    def end(sign, unit, case):
        x0, *forces = unit * case[:3]
        y0, ts = jnp.stack([x0, 0 * x0]), jnp.stack([0 * sign, 10 * sign])
        options = dict(solver=named(method), jump_ts=[], throw=False)
        solution = iso.solve(spring, y0, ts, (sign, *forces), **options)
        # No step is short enough for a jump of 1e18 in a state of 1e5. That fails by name.
        may_fail = (x0 > 1) & (forces[1] > 0) & (solution.result == iso.RESULTS.step_vanished)
        return jnp.where(may_fail, case[3], solution.ys[1, 0] / unit)

    for axes in (None, None, 0), (None, 0, None), (0, None, None):
        end = jax.vmap(end, axes)
    ends = jax.jit(end)(*(np.array(x, dtype) for x in ([1, -1], UNITS, SPRINGS)))
    expected = np.broadcast_to(SPRINGS[:, 3], ends.shape)
    close(ends, expected, 0, 5e-5 if dtype == "float64" else 5e-3)


def binding(t, y, _):
    rate = 1e6 * y[0] * y[1] - 0.01 * y[2]
    return jnp.stack([-rate, -rate, rate, 0 * rate])


def test_micromolar_binding_in_float32_also_beside_a_temperature():
    for temperature in 0, 300:
        solution = iso.solve(binding, np.float32([1e-6, 2e-6, 0, temperature]), np.float32([0, 1]))
        close(solution.ys[1, 2], 7.7193e-7, 1e-3)


@pytest.mark.thorough
def test_a_tiny_dose_into_an_empty_body():
    rates = np.array([[-2.0, 0], [2, -0.5]])
    dose = iso.doses([1.0], np.array([1e-15, 0]))
    solution = iso.solve(lambda t, y, _: rates @ y, np.zeros(2), [0, 4.0], event=dose)
    close(solution.ys[1], expm(3 * rates)[:, 0] * 1e-15, 1e-4)


@sliced("mode", ["value", "gradient"], quick=["value"])
def test_a_long_field_that_a_tiny_input_raises_from_zero(mode):
    rates, unit = np.linspace(1, 3, 80), 1e-15

    def field(t, y, p):
        return jnp.stack([p * jnp.sin(t) - k * x for k, x in zip(rates, y)])

    def end(p):
        return iso.solve(field, np.zeros(80), [0, 20.0], p, solver=iso.Tsit5()).ys[1]

    found = end(np.array(unit)) / unit if mode == "value" else jax.jacrev(end)(unit)
    close(found, (rates * np.sin(20) - np.cos(20) + np.exp(-20 * rates)) / (1 + rates**2), 0, 1e-5)


@sliced("effect", ["log", "value"], quick=["log"])
def test_a_tiny_state_from_zero_with_a_callback_that_sees_only_the_solve(effect):
    calls = []

    def seen(t):
        calls.append(t)
        return t

    def field(t, y, unit):
        if effect == "log":
            jax.jit(lambda t: jax.debug.callback(seen, t))(t)
        else:
            t = jax.experimental.io_callback(seen, jax.ShapeDtypeStruct((), t.dtype), t)
        return unit * jnp.cos(t)

    solution = iso.solve(field, 0.0, [0, 20.0], np.array(1e-15), solver=iso.Tsit5())
    jax.effects_barrier()
    close(solution.ys[1], 1e-15 * np.sin(20), 1e-4)
    assert len(calls) == solution.stats["num_field_evaluations"]


@sliced("kind", ["first", "second", "arrays", "logged", "reverse only"], thorough=["first"])
def test_a_deviation_that_is_only_rounding_does_not_stall(kind):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

    def field(t, y, stiffness):
        if kind == "logged":
            jax.debug.callback(lambda: None)
        x = same(y) if kind == "reverse only" else y
        force = 9.81 - stiffness * (9.81 / stiffness + x) - 7e-16  # which is never quite zero
        return jnp.stack([y[1], force[0] - y[1]]) if kind == "second" else force

    y0 = np.zeros({"second": 2, "arrays": 3}.get(kind, 1))
    solver = iso.Tsit5() if kind == "arrays" else iso.Auto()  # then it is never written out
    solution = jax.vmap(lambda k: iso.solve(field, y0, [0, 30], k, solver=solver))(
        np.linspace(1, 50, 20)
    )
    assert np.max(solution.stats["num_steps"]) < 1000
    close(solution.ys, 0, 0, 1e-12)


@pytest.mark.exhaustive
def test_a_stiff_state_that_follows_a_tiny_input_from_zero():
    def field(t, y, unit):
        return 1e9 * (unit * jnp.sin(t) ** 2 - y * jnp.abs(y) / unit)

    ts = np.linspace(0, 3, 7)
    ys = jax.vmap(lambda unit: iso.solve(field, 0.0, ts, unit).ys / unit)(UNITS[:4])
    close(ys, np.broadcast_to(np.sin(ts), ys.shape), 1e-4)


@pytest.mark.exhaustive
def test_an_atol_that_is_given_is_not_scaled():
    def steps(unit, **options):
        y0, args = np.array([unit, 0]), (1.0, 0.0, 0.0)
        return iso.solve(spring, y0, [0, 10.0], args, jump_ts=[], **options).stats["num_steps"]

    assert steps(1e-12, atol=1e-10) < 10 < steps(1e-12) == steps(1.0) == steps(1.0, atol=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize("adjoint", ["RecursiveCheckpointAdjoint", "InterpolatingAdjoint"])
def test_the_gradient_of_a_tiny_state(adjoint):
    def end(rate):
        options = dict(solver=iso.Tsit5(), adjoint=named(adjoint))
        return 1e15 * iso.solve(lambda t, y, k: -k * y, 1e-15, [0, 3.0], rate, **options).ys[1]

    close(jax.grad(end)(1.0), -3 * np.exp(-3), 1e-4)


@pytest.mark.exhaustive
def test_a_tiny_state_is_not_taken_for_a_steady_one():
    event = iso.Event(iso.steady_state_event(rtol=1e-4))
    solution = iso.solve(lambda t, y, _: 2e-15 - y, 1e-15, [0, 100.0], event=event)
    close(solution.event_ys[0], 2e-15, 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_blow_up_is_still_a_failure_in_any_units(dtype):
    def result(unit):
        return iso.solve(square, unit, np.array([0, 2], dtype), 1 / unit, throw=False).result

    assert not np.any(iso.is_okay(jax.vmap(result)(UNITS.astype(dtype))))


@pytest.mark.exhaustive
@pytest.mark.parametrize("unit", [1e-18, 1.0])
def test_gmres_from_zero(unit):
    rates = np.linspace(1, 1e3, 40)
    solver = iso.BDF(linear_solver=iso.linalg.GMRES())
    solution = iso.solve(
        lambda t, y, u: rates * (u * t - y), np.zeros(40), [0, 1], np.array(unit), solver=solver
    )
    close(solution.ys[1] / unit, 1 + np.expm1(-rates) / rates, 1e-4)


@pytest.mark.exhaustive
def test_each_leaf_has_a_size_of_its_own():
    def field(t, y, _):
        return {"clock": 1.0, "wave": 1j * y["wave"], "none": y["none"]}

    y0 = {"clock": 5.0, "wave": np.full(40, 1e-15 + 0j), "none": np.zeros(0)}
    close(iso.solve(field, y0, [0, 10.0]).ys["wave"][1], 1e-15 * np.exp(10j), 1e-4)


@pytest.mark.exhaustive
def test_each_device_has_a_size_of_its_own():
    def end(unit):
        def field(t, y, _):
            return unit * jnp.cos(t) * (2 - y) / (2 - y)

        return iso.solve(field, jnp.zeros_like(unit), [0, 20.0]).ys[1] / unit

    close(sharded(jax.vmap(end))(np.array([1e-15, 1.0])), np.sin(20), 1e-4)


@pytest.mark.exhaustive
def test_a_long_field_of_deviations_from_rest_does_not_chase_its_rounding():
    n = 30

    def chain(t, y, start):
        x = [0.0, *(0.1 * (i + 1) + y[i] for i in range(n)), 0.1 * (n + 1)]
        pulls = [100 * ((x[i + 2] - x[i + 1]) - (x[i + 1] - x[i])) - y[n + i] for i in range(n)]
        return jnp.stack([*y[n:], pulls[0] + (t > start), *pulls[1:]])

    assert iso.solve(chain, np.zeros(2 * n), [0.0, 25.0], np.array(20.0)).stats["num_steps"] < 1000
