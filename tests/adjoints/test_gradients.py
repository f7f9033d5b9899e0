"""The default adjoint, against closed forms and published gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.sharding import PartitionSpec as P

import isocline as iso

from ..support import (
    close,
    each_family_if_exhaustive,
    each_reference_gradient,
    has_callback,
    linear,
    named,
    reference_gradient,
    sharded,
    sliced,
    solve,
    solve_fixed,
    square,
)


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd], ids=["reverse", "forward"])
@each_reference_gradient
def test_reference_gradients(name, mode):
    close(*reference_gradient(name, mode, iso.RecursiveCheckpointAdjoint()), rtol=1e-5)


@sliced("method", ["Auto", "Tsit5", "Vern7", "Rodas5P"], thorough=["Tsit5"])
def test_a_field_too_long_to_be_copied_into_each_stage(method):
    """32 species, each draining into the next. The first solves y + log y = 1 − kt."""

    def chain(t, y, k):
        flows = [k * y[i] / (1 + y[i]) for i in range(32)]
        return jnp.stack([gain - loss for gain, loss in zip([0.0, *flows], flows)])

    def first(k):
        return solve(chain, jnp.ones(32), args=k, solver=named(method), native=False).ys[0, 0]

    y = scipy.special.lambertw(1).real
    close(jax.jit(jax.value_and_grad(first))(1.0), (y, -y / (1 + y)))


@each_family_if_exhaustive
def test_a_rejected_step_leaks_no_nan(solver):
    def final(k):
        return solve(
            lambda t, y, k: -k * y**1.5, 1.0, 0.0, 10.0, dt0=5.0, args=k, solver=solver
        ).ys[0]

    close(jax.jit(jax.grad(final))(1.0), -10 / 216)


@pytest.mark.thorough
@each_family_if_exhaustive
def test_failed_members_do_not_reach_a_shared_gradient(solver):  # grad of vmap
    def loss(k):
        def member(y0):
            saveat = iso.SaveAt(ts=[0.25, 1.0], t1=True)
            solution = solve(square, y0, args=k, solver=solver, saveat=saveat, throw=False)
            succeeded = iso.is_successful(solution.result)
            last = jnp.where(succeeded, solution.ys[2], 0)
            return last, jnp.where(succeeded, solution.ys[:2] ** 2, 0).sum()

        return jnp.stack(jax.vmap(member)(jnp.array([0.5, 2.0, np.nan]))).sum(axis=1)

    lowered = jax.jit(lambda k: (loss(k), jax.jacrev(loss)(k))).lower(1.0)
    assert "callback" not in lowered.as_text()
    values, gradients = lowered.compile()(1.0)
    close(values, [1, 1 + 1.75**-2])  # y = 1 / (2 − kt)
    close(gradients, [1, 2 + 0.5 * 1.75**-3])


def decayed(k, solver=iso.Tsit5(), **options):
    return solve(linear, 1.0, args=-k, solver=solver, **options).ys[0]


@pytest.mark.thorough
@each_family_if_exhaustive
def test_forward_mode_and_hessian_from_the_same_call(solver):
    def final(k):
        return decayed(k, solver)

    tangent, hessian = jax.jit(lambda k: (jax.jvp(final, (k,), (1.0,))[1], jax.hessian(final)(k)))(
        1.0
    )
    close([tangent, hessian], [-1 / np.e, 1 / np.e])


@pytest.mark.thorough
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_every_second_order_combination_is_exact_for_the_steps(outer, inner):
    def by_solver(x):
        options = dict(args=x[0], solver=iso.Euler(), max_steps=4, throw=False)
        return solve_fixed(square, x[1], 0.0, 1.0, 0.25, **options).ys[0] ** 2

    def by_hand(x):
        return jax.lax.fori_loop(0, 4, lambda _, y: y + 0.25 * x[0] * y**2, x[1]) ** 2

    x = jnp.array([0.7, 0.9])
    close(jax.jit(outer(inner(by_solver)))(x), jax.hessian(by_hand)(x), rtol=1e-12)


@pytest.mark.thorough
@each_family_if_exhaustive
@pytest.mark.parametrize("throw", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_shard_map_with_a_replicated_parameter(solver, throw):
    def loss(k, y0s):
        def member(y0):
            def field(t, y, args):
                return -jnp.where(y > 0, k, 0) * y**2

            return solve(field, y0, solver=solver, throw=throw).ys[0]

        return jax.lax.psum(jax.vmap(member)(y0s).sum(), "device")

    # The devices take different numbers of steps.
    y0s = np.array([0.01, 0.02, 5.0, 90.0])
    specs = dict(in_specs=(P(), P("device")), out_specs=(P(), (P(), P("device"))))
    value, (by_k, by_y0) = sharded(jax.value_and_grad(loss, (0, 1)), **specs)(2.0, y0s)
    ys = y0s / (1 + 2 * y0s)
    close([value, by_k], [ys.sum(), -(ys**2).sum()])
    close(by_y0, (ys / y0s) ** 2, rtol=1e-5)


@pytest.mark.thorough
def test_shard_map_of_a_dae_whose_start_is_shared():
    def end(k):
        def field(t, y, args):
            return jnp.stack([-y[1], y[1] - k * y[0]])

        options = dict(mass_matrix=np.diag([1.0, 0]), rtol=1e-8, native=False)
        return iso.solve(field, np.eye(2)[0], [0, 1], solver=iso.Rodas3P(), **options).ys[1, 0]

    ks = np.array([0.5, 1, 2, 3])
    close(sharded(jax.vmap(jax.grad(end)))(ks), -np.exp(-ks), 1e-5)


@pytest.mark.thorough
@each_family_if_exhaustive
def test_members_with_their_own_padded_times(solver):  # vmap of grad
    def loss(k, y0, t0, t1, ts):
        def field(t, y, args):
            return -k * t * y

        saveat = iso.SaveAt(ts=ts, t1=True)
        adjoint = iso.RecursiveCheckpointAdjoint(checkpoints=4)
        return solve(field, y0, t0, t1, solver=solver, saveat=saveat, adjoint=adjoint).ys.sum()

    def exact(k, y0, t0, t1, ts):
        return (y0 * jnp.exp(-k * (jnp.append(ts, t1) ** 2 - t0**2) / 2)).sum()

    t0s, t1s = jnp.array([0.5, 0.25, 2, 1]), jnp.array([3.0, 0.5, 1, 1])
    ts = jnp.array([[0.5, 1, 2.5], [0.3, 0.5, 0.5], [1.9, 1.5, 1], [1, 1, 1]])
    results = [
        jax.jit(jax.vmap(jax.value_and_grad(f, range(5)), (None, None, 0, 0, 0)))(
            0.8, 2.0, t0s, t1s, ts
        )
        for f in (loss, exact)
    ]
    close(*results, rtol=3e-5, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("checkpoints", [1, 6])
def test_replaying_from_few_checkpoints_changes_nothing(checkpoints):
    def gradient(t1, checkpoints):
        def loss(k):
            adjoint = iso.RecursiveCheckpointAdjoint(checkpoints)
            options = dict(args=k, solver=iso.Euler(), max_steps=None, adjoint=adjoint)
            return solve_fixed(linear, 1.0, 0.0, t1, 2**-6, **options).ys[0]

        return jax.grad(loss)(-1.0)

    steps = np.arange(1, 150)
    gradients = jax.jit(jax.vmap(lambda t1: gradient(t1, checkpoints)))(steps / 64)
    close(gradients, steps / 64 * (63 / 64) ** (steps - 1), rtol=1e-12)


@pytest.mark.thorough
@each_family_if_exhaustive
def test_through_steps_fn_and_dense_output(solver):
    def loss(k, t):
        subs = [iso.SubSaveAt(t0=True, steps=2, t1=True, fn=lambda t, y, args: (k * y, t > 0))]
        options = dict(saveat=iso.SaveAt(subs=subs, dense=True), max_steps=200, solver=solver)
        solution = solve(linear, 1.0, args=-k, adjoint=iso.RecursiveCheckpointAdjoint(3), **options)
        filled = jnp.isfinite(solution.ts[0])
        steps = jnp.where(filled, solution.ys[0][0] ** 2, 0).sum()
        return steps + solution.evaluate(t) + solution.derivative(t), solution.ts[0]

    gradients, ts = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(2.0, 0.4)
    ts = ts[np.isfinite(ts)]
    assert len(ts) > 4

    def exact(k, t):
        return jnp.sum((k * jnp.exp(-k * ts)) ** 2) + (1 - k) * jnp.exp(-k * t)

    close(gradients, jax.grad(exact, (0, 1))(2.0, 0.4), rtol=1e-4)


@pytest.mark.thorough
def test_through_the_times_of_step_to():
    def final(ts):
        options = dict(stepsize_controller=iso.StepTo(ts), solver=iso.Euler(), max_steps=3)
        return solve(linear, 1.0, ts[0], ts[-1], args=-1.0, **options).ys[0]

    ts = jnp.array([0, 0.1, 0.7, 1])
    close(jax.grad(final)(ts), jax.grad(lambda ts: jnp.prod(1 - jnp.diff(ts)))(ts), rtol=1e-12)


@jax.custom_vjp
def doubling(y):
    return y


doubling.defvjp(lambda y: (y, None), lambda _, cotangent: (2 * cotangent,))


@jax.custom_jvp
def tripling(y):
    return y


tripling.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))


@pytest.mark.thorough
@each_family_if_exhaustive
def test_a_module_with_custom_derivatives_and_a_complex_state(solver):
    class Field(eqx.Module):
        rate: jax.Array
        turn: jax.Array
        name: str

        def __call__(self, t, y, args):
            return (-doubling(self.rate) + 1j * tripling(self.turn)) * y

    def loss(inputs, final):
        def member(t1):
            return final(*inputs, t1).real

        return jax.vmap(member)(jnp.array([0.5, 1.0])).sum()

    def by_solver(field, y0, t1):
        return solve(field, y0, 0.0, t1, solver=solver).ys[0]

    def exact(field, y0, t1):
        return y0 * jnp.exp(field(0, 1, None) * t1)

    inputs = (Field(jnp.array(0.5), jnp.array(2.0), "f"), jnp.array(1 + 2j))
    gradient = eqx.filter_jit(eqx.filter_grad(loss))
    close(*(jax.tree.leaves(gradient(inputs, final)) for final in (by_solver, exact)))


@pytest.mark.thorough
def test_a_jacobian_that_had_to_be_repaired():
    def speed(k):
        def field(t, v, args):
            return jnp.array([0, -1]) - k * jnp.linalg.norm(v) * v

        return -solve(field, jnp.zeros(2), solver=iso.Rodas5P()).ys[0, 1]

    close(jax.jit(jax.grad(speed))(2.0), jax.grad(lambda k: jnp.tanh(k**0.5) / k**0.5)(2.0))


@pytest.mark.thorough
@each_family_if_exhaustive
def test_a_solve_inside_scan(solver):
    def loss(k):
        def leg(y, _):
            return solve(linear, y, args=-k, solver=solver, throw=False).ys[0], None

        return jax.lax.scan(leg, jnp.array(1.0), length=3)[0]

    close(jax.jit(jax.grad(loss))(0.5), -3 * np.exp(-1.5))


def blowing_up(k, y0, throw=True):
    return solve(square, y0, args=k, throw=throw).ys[0]


@pytest.mark.thorough
def test_a_failure_raises_under_jit_of_grad_and_only_with_throw():
    gradient = eqx.filter_jit(jax.grad(blowing_up))
    close(gradient(jnp.array(1.0), jnp.array(0.5)), 1)
    with pytest.raises(eqx.EquinoxRuntimeError, match="vanished"):
        gradient(jnp.array(1.0), jnp.array(2.0))
    assert not has_callback(jax.grad(lambda k: blowing_up(k, 2.0, throw=False)), 1.0)


@pytest.mark.thorough
def test_on_a_tpu_the_gradient_of_a_failed_member_is_nan(as_on_tpu):
    gradients = sharded(jax.vmap(jax.grad(blowing_up)))(jnp.ones(2), jnp.array([0.5, 2.0]))
    close(gradients, [1, np.nan])


def test_memory_does_not_follow_max_steps():
    def temporaries(max_steps):
        def loss(y0):
            return solve(linear, y0, args=-1.0, max_steps=max_steps, throw=False).ys.sum()

        y0 = jax.ShapeDtypeStruct((100_000,), np.float64)
        return jax.jit(jax.grad(loss)).lower(y0).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(None) <= temporaries(1000) < 300e6


@pytest.mark.parametrize("adjoint", [iso.ForwardMode(), iso.DirectAdjoint()], ids=str)
def test_diffrax_names_are_accepted(adjoint):
    close(jax.jacfwd(lambda k: decayed(k, adjoint=adjoint))(1.0), -1 / np.e)


@pytest.mark.thorough
def test_a_training_step_compiles_once():
    traces = []

    @eqx.filter_jit
    def train(model, y0):
        traces.append(None)

        def loss(model):
            return jnp.sum(solve(lambda t, y, _: model(y), y0, tol=1e-4).ys ** 2)

        value, gradient = eqx.filter_value_and_grad(loss)(model)
        return value, eqx.apply_updates(model, jax.tree.map(lambda g: -0.02 * g, gradient))

    model, values = eqx.nn.MLP(2, 2, 8, 1, jnp.tanh, key=jax.random.key(0)), []
    for _ in range(3):
        value, model = train(model, jnp.ones(2))
        values.append(value)
    assert len(traces) == 1 and values[2] < values[1] < values[0]


def test_a_field_that_is_singular_at_the_very_end():
    def final(a, y0):
        return solve_fixed(
            lambda t, y, _: (a - y) / (1 - t), y0, 0.0, 1.0, 0.125, solver=iso.Euler()
        ).ys[0]

    close(jax.jit(jax.grad(final, (0, 1)))(2.0, 0.0), (1, 0), atol=1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "mode", [pytest.param(jax.jacfwd, marks=pytest.mark.exhaustive), jax.jacrev]
)
def test_a_power_whose_second_derivative_is_infinite_at_zero(mode):
    def final(a):
        def field(t, y, args):
            return jnp.stack([a, a * y[0] ** 1.5])

        return solve(field, jnp.zeros(2), solver=iso.Rodas4P(), tol=1e-10).ys[0, 1]

    close(jax.jit(mode(final))(2.0), 2**1.5)  # of a^2.5 / 2.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_a_failed_solve_as_a_density_of_zero_has_a_finite_gradient(mode):
    def log_density(k):
        solution = iso.solve(lambda t, y, k: k * y**2, 1.0, [0, 1], k, throw=False, max_steps=500)
        solved = iso.is_successful(solution.result)
        return jnp.where(solved, 0, -jnp.inf) + jnp.log(jnp.where(solved, solution.ys, 1))[-1]

    slopes = jax.jit(jax.vmap(mode(log_density)))(jnp.array([0.5, 2, jnp.nan, jnp.inf]))
    np.testing.assert_allclose(slopes, [2, 0, 0, 0], 1e-4)
