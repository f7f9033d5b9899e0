"""What makes a field fast on XLA for a CPU: it changes no number, and reaches no accelerator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.sharding import PartitionSpec as P

import isocline as iso
from isocline._plumbing import matmul

from ..support import close, each_family_if_exhaustive, sharded, solve

N = 16
RANDOM = np.random.default_rng(0)
A, DIRECTION = RANDOM.normal(size=(2, N, N)) / 4
Y0, WEIGHTS = RANDOM.normal(size=(2, N))


def final(matrix, y0, solver=iso.Tsit5()):
    options = dict(solver=solver, tol=1e-10, throw=False, native=False)
    solution = solve(lambda t, y, a: a @ y, y0, args=matrix, **options)
    return solution.ys[0]


def lowered(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def loss(matrix, y0, solver=iso.Tsit5()):
    return jnp.sum(WEIGHTS * final(matrix, y0, solver))


def exact_gradient(y0):
    """Of `loss` in its matrix, at `A`."""
    return scipy.linalg.expm_frechet(A.T, np.outer(WEIGHTS, y0))[1]


@pytest.mark.parametrize("function", [final, jax.grad(loss, 1)], ids=["solve", "gradient"])
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_gets_fences_and_plain_products(function, platform):
    text = lowered(function, platform, A, Y0)
    products = re.findall(rf"dot_general.*tensor<{N}x{N}xf64>.*-> tensor<{N}xf64>", text)
    assert products and {"HIGHEST" in product for product in products} == {platform != "cpu"}
    assert ("optimization_barrier" in text) == (platform == "cpu")


@pytest.mark.thorough
@each_family_if_exhaustive
def test_a_linear_system_and_its_derivatives(solver):
    flow, change = scipy.linalg.expm_frechet(A, DIRECTION)
    value, tangent = jax.jvp(lambda a: final(a, Y0, solver), (A,), (DIRECTION,))
    close((value, tangent), (flow @ Y0, change @ Y0), 0, 1e-7)
    in_matrix, in_start = jax.grad(loss, (0, 1))(A, Y0, solver)
    close(in_matrix, exact_gradient(Y0), 0, 1e-7)
    close(in_start, flow.T @ WEIGHTS, 0, 1e-7)


def test_starts_on_two_devices_share_a_matrix():
    starts = np.stack([Y0, WEIGHTS])
    each = sharded(lambda a, y0: final(a, y0[0])[None], in_specs=(P(), P("device")))
    close(each(A, starts), starts @ scipy.linalg.expm(A).T, 0, 1e-7)
    gradient = jax.grad(lambda a: jnp.sum(each(a, starts) @ WEIGHTS))(A)
    close(gradient, exact_gradient(starts.sum(0)), 0, 1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0), (1, None), (None, 1), (1, 0)])
@pytest.mark.parametrize(
    "shapes", [((12, 13), (13,)), ((13,), (13, 12)), ((2, 12, 13), (2, 13, 1))], ids=str
)
def test_a_batch_of_products_and_their_gradients(shapes, axes):
    random = np.random.default_rng(1)
    operands = [
        random.normal(size=shape if axis is None else (*shape[:axis], 3, *shape[axis:]))
        for shape, axis in zip(shapes, axes)
    ]

    def value_and_gradients(product):
        value, pull = jax.vjp(jax.vmap(product, axes), *operands)
        return value, *pull(jnp.sin(value))

    close(value_and_gradients(matmul), value_and_gradients(jnp.matmul), 0, 1e-12)


def test_a_layer_that_is_called_often_is_lowered_once():
    layer = jax.jit(lambda y, a: jnp.tanh(a @ y))

    def products(field):
        def run(a):
            return solve(field, Y0, args=a, throw=False).ys

        return lowered(run, "cpu", A).count("dot_general")

    assert products(lambda t, y, a: layer(layer(y, a), a)) == products(lambda t, y, a: layer(y, a))


def test_a_checkpoint_policy_still_saves_products():
    def products(policy):
        field = jax.checkpoint(lambda t, y, a: jnp.tanh(a @ jnp.tanh(a @ y)), policy=policy)
        gradient = jax.grad(lambda a: solve(field, Y0, args=a, throw=False, native=False).ys.sum())
        return lowered(gradient, "cpu", A).count("dot_general")

    policies = jax.checkpoint_policies
    assert products(policies.dots_saveable) < products(policies.nothing_saveable)


def test_a_matrix_of_symbolic_size_exports():
    def run(w):
        return solve(lambda t, y, w: -w.T @ (w @ y), Y0, args=w, throw=False).ys[0], matmul(w, Y0)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {N}"), float)
    exported = jax.export.export(jax.jit(run))(spec)
    close(exported.call(A), (scipy.linalg.expm(-A.T @ A) @ Y0, A @ Y0), 0, 1e-6)


def test_a_product_that_is_summed_over_devices():
    def field(t, y, a):
        a, y = jax.reshard(a, P(None, "x")), jax.reshard(y, P("x"))
        return jax.reshard(jnp.einsum("ij,j->i", a, y, out_sharding=P(unreduced={"x"})), P())

    def total(a):
        return jnp.sum(WEIGHTS * solve(field, Y0, args=a, throw=False).ys[0])

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        gradient = jax.jit(jax.grad(total))(A)
    close(gradient, exact_gradient(Y0), 0, 1e-6)
