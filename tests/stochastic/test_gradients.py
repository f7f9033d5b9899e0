"""Pathwise derivatives, against the same steps written out and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, sharded, sliced
from .equations import KEY, adaptive, geometric, increments, last, over_keys, sde, tree

P = jnp.array([-0.7, 0.6])


def drift(t, y, p):
    return p[0] * jnp.sin(y[::-1]) + t


def diffusion(t, y, p):
    return p[1] * jnp.cos(y[:, None] * jnp.array([[1.0, 0.5, 2.0]]))


def by_hand(path, ts, y0, p):
    def step(y, own):
        t, h, dw = own
        return y + h * drift(t, y, p) + diffusion(t, y, p) @ dw, None

    return jax.lax.scan(step, y0, (ts[:-1], jnp.diff(ts), increments(path, ts)))[0]


@sliced(
    "is_unsafe, checkpoints, native",
    [(u, c, n) for u in (False, True) for c in (None, 4) for n in (True, False)],
    quick=[(False, 4, True)],
    thorough=[(True, 4, False)],
)
def test_the_default_adjoint_replays_the_very_same_noise(is_unsafe, checkpoints, native):
    path = iso.UnsafeBrownianPath((3,), KEY) if is_unsafe else tree(shape=(3,), tol=3e-3)
    adjoint = iso.RecursiveCheckpointAdjoint(checkpoints)

    def solve(y0, p, **options):
        terms = sde(drift, diffusion, path)
        return iso.diffeqsolve(terms, iso.Euler(), 0.0, 1.0, 0.013, y0, p, native=native, **options)

    y0 = jnp.array([0.3, -0.2])
    ts = solve(y0, P, saveat=iso.SaveAt(t0=True, steps=True), max_steps=77).ts
    expected = jax.grad(lambda *x: by_hand(path, ts, *x).prod(), (0, 1))(y0, P)
    close(jax.grad(lambda *x: solve(*x, adjoint=adjoint).ys.prod(), (0, 1))(y0, P), expected, 1e-11)


@sliced("mode", ["jacfwd", "hessian"], quick=["jacfwd"])
def test_forward_mode_and_second_derivatives_follow_the_same_steps(mode):
    path, y0, ts = tree(shape=(3,)), jnp.array([0.3, -0.2]), jnp.linspace(0, 1, 51)
    terms, mode = sde(drift, diffusion, path), getattr(jax, mode)
    found = mode(lambda p: last(terms, iso.Euler(), y0, p, 0.02).prod())(P)
    close(found, mode(lambda p: by_hand(path, ts, y0, p).prod())(P), 1e-10)


@sliced(
    "method",
    """ItoMilstein DriftImplicitMilstein SlowRK ReversibleHeun Heun EulerHeun StratonovichMilstein
    GeneralShARK SPaRK""".split(),
    quick=["DriftImplicitMilstein"],
    thorough=["ReversibleHeun"],
)
def test_the_gradient_of_a_geometric_motion_is_that_of_its_closed_form(method):
    path, solver = tree(), getattr(iso, method)()
    share = isinstance(solver, iso.AbstractItoSolver) / 2
    exact = jax.grad(lambda p: jnp.exp(p[0] + p[1] * path.evaluate(1.0) - share * p[1] ** 2))(P)
    found = jax.grad(lambda p: last(geometric(path), solver, 1.0, p, 2.0**-12))(P)
    close(found, exact, 2e-2 if method == "ReversibleHeun" else 0, 2e-3)


def test_adaptive_steps_are_differentiated_as_they_were_taken():
    """With few checkpoints they are all replayed, through rejections and tstops."""
    path, y0, ts = tree(shape=(3,)), jnp.array([0.3, -0.2]), jnp.array([0.3, 0.7, 1.0])
    solver = iso.HalfSolver(iso.ItoMilstein())

    def loss(p, checkpoints):
        options = dict(adjoint=iso.RecursiveCheckpointAdjoint(checkpoints), **adaptive(3e-3))
        terms, saveat = sde(drift, diffusion, path), iso.SaveAt(ts=ts)
        solution = iso.diffeqsolve(terms, solver, 0.0, 1.0, None, y0, p, saveat=saveat, **options)
        return solution.ys.sum(), solution.stats["num_rejected_steps"]

    gradient, rejected = jax.grad(loss, has_aux=True)(P, 4)
    change = 1e-7 * jnp.eye(2)  # too small to change any step
    quotients = [(loss(P + d, 4)[0] - loss(P - d, 4)[0]) / 2e-7 for d in change]
    assert rejected > 5
    close(gradient, np.array(quotients), 1e-6)


@sliced("method", ["ALIGN", "ShOULD", "QUICSORT"], thorough=["ShOULD"])
def test_the_gradient_in_the_friction_is_right_on_both_sides_of_its_series(method):
    path = tree(shape=(2,), levy_area=iso.SpaceTimeTimeLevyArea)

    def loss(gamma):
        terms = iso.MultiTerm(
            iso.UnderdampedLangevinDriftTerm(gamma, 2.0, lambda x, _: x**3),
            iso.UnderdampedLangevinDiffusionTerm(gamma, 2.0, path),
        )
        x, v = last(terms, getattr(iso, method)(), (jnp.ones(2), jnp.zeros(2)), dt0=0.1)
        return jnp.sum(x * v)

    gamma, change = jnp.array([0.5, 40.0]), 1e-5 * jnp.eye(2)
    quotients = [(loss(gamma + d) - loss(gamma - d)) / 2e-5 for d in change]
    close(jax.grad(loss)(gamma), np.array(quotients), 1e-6)


@sliced("method", ["Heun", "SlowRK", "ReversibleHeun"], thorough=["Heun"])
def test_the_backsolve_adjoint_converges_to_the_stratonovich_gradient(method):
    path, ts = tree(), jnp.array([0.37, 1.0])

    def loss(y0, p):
        options = dict(saveat=iso.SaveAt(ts=ts), adjoint=iso.BacksolveAdjoint())
        solver = getattr(iso, method)()
        return iso.diffeqsolve(geometric(path), solver, 0, 1, 2.5e-4, y0, p, **options).ys.sum()

    def exact(y0, p):
        return jnp.sum(y0 * jnp.exp(p[0] * ts + p[1] * jax.vmap(path.evaluate)(ts)))

    rtol = 3e-2 if method == "ReversibleHeun" else 2e-3
    close(jax.grad(loss, (0, 1))(1.5, P), jax.grad(exact, (0, 1))(1.5, P), rtol)


@sliced("method", ["ShARK", "Euler"])
def test_the_backsolve_adjoint_takes_additive_noise_by_any_solver(method):
    def loss(p, adjoint):
        terms = sde(lambda t, y, p: p[0] * jnp.sin(y), lambda t, y, p: p[1] * (1 + t), tree())
        return last(terms, getattr(iso, method)(), 1.0, p, 2.0**-11, adjoint=adjoint)

    found = jax.grad(loss)(P, iso.BacksolveAdjoint())
    close(found, jax.grad(loss)(P, iso.RecursiveCheckpointAdjoint()), 5e-3)


@pytest.mark.parametrize(
    "solver, path, adjoint, mode, words",
    [
        (iso.Euler(), tree(), iso.BacksolveAdjoint(), jax.grad, "Itô"),
        (iso.Heun(), iso.UnsafeBrownianPath((), KEY), iso.BacksolveAdjoint(), jax.grad, "Unsafe"),
        (iso.Heun(), tree(), iso.BacksolveAdjoint(), jax.jacfwd, "forward mode"),
        (iso.Heun(), tree(), iso.InterpolatingAdjoint(), jax.grad, "cannot follow noise"),
        (iso.Heun(), tree(), iso.ForwardSensitivity(), jax.grad, "cannot follow noise"),
        (iso.Heun(), tree(), iso.ImplicitAdjoint(), jax.grad, "cannot follow noise"),
    ],
)
def test_an_adjoint_that_would_be_wrong_says_so(solver, path, adjoint, mode, words):
    with pytest.raises(ValueError, match=words):
        mode(lambda p: last(geometric(path), solver, 1.0, p, 0.1, adjoint=adjoint))(P)


def test_a_batch_of_float32_gradients_in_lanes_is_that_of_each_path():
    def both(key):
        path = iso.VirtualBrownianTree(0, 1, 1e-3, jax.ShapeDtypeStruct((), jnp.float32), key)
        y0, p = jnp.float32(1), P.astype(jnp.float32)
        found = jax.grad(lambda p: last(geometric(path), iso.Heun(), y0, p, 1e-3))(p)
        return found, jax.grad(lambda p: jnp.exp(p[0] + p[1] * path.evaluate(1.0)))(p)

    found, exact = over_keys(both, 70)
    assert found.dtype == jnp.float32
    close(found, exact, 3e-3, 3e-3)


@pytest.mark.thorough
def test_an_ensemble_and_a_mesh_give_the_same_paths_and_gradients():
    def member(key, p):
        return last(geometric(tree(key)), iso.SPaRK(), 1.0, p, **adaptive(1e-2))

    keys = jax.random.split(KEY, 6)

    def of(batched):
        return jax.value_and_grad(lambda p: jnp.sum(batched(p) * jnp.arange(6)))(P)

    expected = of(lambda p: jax.vmap(member, (0, None))(keys, p))
    close(of(lambda p: iso.ensemble(lambda key: member(key, p), keys)), expected, 1e-10)
    spec = jax.sharding.PartitionSpec
    on_mesh = sharded(jax.vmap(member, (0, None)), (spec("device"), spec()))
    close(of(lambda p: on_mesh(keys, p)), expected, 1e-10)


class Scaled(iso.AbstractBrownianPath):
    scale: float
    t0, t1, levy_area = 0.0, 1.0, iso.BrownianIncrement

    def evaluate(self, t0, t1=None, left=True, use_levy=False):
        return self.scale * tree().evaluate(t0, t1)


def test_the_backsolve_adjoint_does_not_drop_the_gradient_in_a_path():
    def end(scale):
        return last(
            geometric(Scaled(scale)), iso.Heun(), 1.0, P, 0.1, adjoint=iso.BacksolveAdjoint()
        )

    with pytest.raises(ValueError, match="differentiate in a control"):
        jax.grad(end)(1.0)
