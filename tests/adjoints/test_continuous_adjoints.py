"""The adjoints that put the derivative itself under error control."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import isocline as iso

from ..support import (
    close,
    each_family_if_exhaustive,
    linear,
    reference_gradient,
    sharded,
    sliced,
    solve,
    solve_fixed,
    square,
)

SENSITIVITY, INTERPOLATING = iso.ForwardSensitivity(), iso.InterpolatingAdjoint()
SEMINORM = iso.PIDController(1e-10, 1e-10, norm=iso.adjoint_rms_seminorm)
BACKSOLVE = iso.BacksolveAdjoint(stepsize_controller=SEMINORM)


def each(*adjoints, exhaustive=()):
    repeats = [pytest.param(adjoint, marks=pytest.mark.exhaustive) for adjoint in exhaustive]
    return pytest.mark.parametrize("adjoint", [*adjoints, *repeats], ids=lambda a: type(a).__name__)


@each(SENSITIVITY, INTERPOLATING)
@sliced("name", ["lotka_volterra", "robertson", "hires"], thorough=["robertson"])
def test_reference_gradients(name, adjoint):
    close(*reference_gradient(name, jax.jacrev, adjoint), rtol=1e-5)


@each(iso.BacksolveAdjoint())
def test_reference_gradient_in_constant_memory(adjoint):
    close(*reference_gradient("lotka_volterra", jax.jacrev, adjoint), rtol=1e-5)


@pytest.mark.parametrize(
    "name, adjoint",
    [
        ("lotka_volterra", BACKSOLVE),
        pytest.param("robertson", SENSITIVITY, marks=pytest.mark.exhaustive),
        pytest.param("hires", INTERPOLATING, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.thorough
def test_reference_gradients_in_the_forward_mode_that_all_share(name, adjoint):
    close(*reference_gradient(name, jax.jacfwd, adjoint), rtol=1e-5)


@pytest.mark.thorough
@each_family_if_exhaustive
@each(SENSITIVITY, INTERPOLATING)
def test_a_state_at_rest_whose_sensitivity_is_not(adjoint, solver):
    def final(p):
        def field(t, y, p):
            return -y + p * jnp.sin(t)

        # The small factor shows that the loss's units do not matter.
        return 1e-12 * solve(field, 0.0, 0.0, 20.0, args=p, solver=solver, adjoint=adjoint).ys[0]

    close(jax.jit(jax.grad(final))(0.0), 1e-12 * (np.sin(20) - np.cos(20) + np.exp(-20)) / 2)


@each(SENSITIVITY, INTERPOLATING, BACKSOLVE)
@pytest.mark.thorough
def test_times_fn_and_complex_states_in_a_batch_with_a_failure(adjoint):
    def fn(t, y, k):
        return (t * k * y).real

    def by_solver(k, y0, t0, t1, ts):
        saveat = iso.SaveAt(t0=True, ts=ts, t1=True, fn=fn)
        options = dict(args=k, saveat=saveat, adjoint=adjoint, throw=False, tol=1e-10)
        solution = solve(lambda t, y, k: -k * t * y, y0, t0, t1, **options)
        return jnp.where(iso.is_successful(solution.result), solution.ys**2, 0).sum()

    def exact(k, y0, t0, t1, ts):
        ts = jnp.concatenate([t0[None], ts, t1[None]])
        return jnp.sum(fn(ts, y0 * jnp.exp(-k * (ts**2 - t0**2) / 2), k) ** 2)

    def gradients(loss, *arguments):
        def total(*arguments):
            return jax.vmap(loss, (None, 0, 0, 0, 0))(*arguments).sum()

        return jax.jit(jax.grad(total, range(5)))(0.8 + 0.5j, *arguments)

    members = (
        jnp.array([1 + 1j, 2, 1j, np.nan]),
        jnp.array([0.5, 2, 1, 0]),
        jnp.array([2.0, 1, 1, 1]),
        jnp.array([[0.5, 1.5], [1.9, 1], [1, 1], [0.5, 1]]),
    )
    by_k, *by_member = gradients(exact, *(member[:3] for member in members))
    padded = [jnp.concatenate([g, 0 * g[:1]]) for g in by_member]
    close(gradients(by_solver, *members), (by_k, *padded), rtol=1e-5, atol=1e-6)


@each(INTERPOLATING)
@pytest.mark.thorough
def test_under_shard_map(adjoint):
    def loss(k, y0):
        solution = solve(
            lambda t, y, _: -k * y**2, y0, adjoint=adjoint, saveat=iso.SaveAt(ts=[1.0])
        )
        return jax.lax.psum(solution.ys.sum(), "device")

    y0s = np.array([0.01, 9.0])
    gradient = sharded(jax.grad(loss), (P(), P("device")), P())(2.0, y0s)
    close(gradient, -np.sum((y0s / (1 + 2 * y0s)) ** 2))


@pytest.mark.thorough
def test_a_backward_solve_that_loses_the_solution_says_so():
    @eqx.filter_jit
    @jax.grad
    def gradient(k):
        def field(t, y, k):
            return -k * (y - jnp.cos(t))

        return solve(field, 0.0, args=k, adjoint=iso.BacksolveAdjoint()).ys[0]

    def exact(k):
        return k * (k * jnp.cos(1.0) + jnp.sin(1.0) - k * jnp.exp(-k)) / (1 + k**2)

    close(gradient(jnp.array(2.0)), jax.grad(exact)(2.0))
    with pytest.raises(eqx.EquinoxRuntimeError, match="did not retrace"):
        gradient(jnp.array(60.0))


@pytest.mark.thorough
def test_a_failed_solve_for_the_derivative_gives_nan_without_throw():
    def final(k):
        adjoint = iso.BacksolveAdjoint(max_steps=1)
        return solve(square, 0.5, args=k, adjoint=adjoint, throw=False).ys[0]

    close(jax.jit(jax.value_and_grad(final))(1.0), (1, np.nan))


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(adjoint=SENSITIVITY, saveat=iso.SaveAt(steps=True)), "Save at `ts`"),
        (dict(adjoint=INTERPOLATING, max_steps=None), "`max_steps`"),
        (dict(adjoint=INTERPOLATING, stepsize_controller=iso.StepTo([0, 1])), "`StepTo`"),
    ],
)
def test_what_they_cannot_serve_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        solve(linear, 1.0, args=-1.0, **options)


@each(INTERPOLATING, exhaustive=[iso.BacksolveAdjoint()])
@pytest.mark.thorough
def test_the_backward_solve_depends_on_no_scale(adjoint):
    """A dose with a long quiet tail, and an oscillation that returns to zero, in any units."""

    def field(t, y, k):
        return k * jnp.stack([t * jnp.exp(-t), jnp.cos(np.pi * t / 500)])

    @jax.jit
    @jax.grad
    def gradient(k, rtol, atol):
        options = dict(stepsize_controller=iso.PIDController(rtol, atol), adjoint=adjoint)
        return solve(field, jnp.zeros(2), 0.0, 1000.0, args=k, throw=False, **options).ys[0, 0]

    for unit in (1e-9, 1.0, 1e9):
        close(gradient(unit, jnp.full(2, 1e-8), jnp.full(2, 1e-8 * unit)), 1, rtol=1e-5)
    close(gradient(1.0, jnp.array([0, 1e-8]), jnp.array([1e-8, 1e-12])), 1, rtol=1e-5)


@pytest.mark.thorough
def test_mixed_second_derivatives_in_the_start_time():
    def final(x):
        options = dict(args=-x[0], adjoint=iso.BacksolveAdjoint(), solver=iso.Heun(), throw=False)
        return solve_fixed(linear, 1.0, x[1], 1.0, 1e-3, **options).ys[0]

    x = jnp.array([2.0, 0.0])
    close(
        jax.jit(jax.hessian(final))(x), jax.hessian(lambda x: jnp.exp(x[0] * (x[1] - 1)))(x), 1e-2
    )


def test_sensitivities_of_what_a_failed_member_saved():
    def loss(k):
        def member(y0, t1):
            options = dict(saveat=iso.SaveAt(ts=[0.25, 1.0]), adjoint=SENSITIVITY, max_steps=None)
            ys = solve(square, y0, 0.0, t1, args=k, throw=False, **options).ys[0]
            return jnp.where(jnp.isfinite(ys), ys, 0)

        return jax.vmap(member)(jnp.array([0.5, 2, 1]), jnp.array([1, 1, np.inf])).sum()

    close(jax.jit(jax.grad(loss))(1.0), 0.25 / 1.75**2 + 0.25 / 0.25**2)


def test_a_float32_state_with_a_float64_parameter():
    def final(k):
        t0, t1, dt0, y0 = np.float32([0, 1, 0.125, 1])
        options = dict(adjoint=iso.BacksolveAdjoint(), throw=False)
        return solve_fixed(lambda t, y, _: -k.astype("f") * y * t, y0, t0, t1, dt0, **options).ys[0]

    close(jax.jit(jax.grad(final))(np.float64(1)), -np.exp(-0.5) / 2, rtol=1e-5)
