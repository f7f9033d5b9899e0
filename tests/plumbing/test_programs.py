"""What the solvers learn of a user's function from its program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import isocline as iso
from isocline._plumbing import Traced, has_io_callback, if_possible

from ..support import close

T, Y = 0.5, np.ones(4)


def logging(t, y):
    io_callback(lambda t: None, None, t)
    jax.debug.print("{}", t)
    return -y


@pytest.mark.parametrize(
    "field, reads",
    [
        (lambda t, y: t * y, True),
        (lambda t, y: lax.cond(t > 0, jnp.sin, jnp.cos, y), True),
        (lambda t, y: jax.pure_callback(np.multiply, y, t, y), True),
        (lambda t, y: (jnp.sin(t), -y)[1], False),
        (jax.jit(lambda t, y: -y), False),
        (logging, False),
        (jax.jit(logging), False),
    ],
)
def test_whether_a_field_reads_the_time(field, reads):
    traced = Traced(field, T, Y)
    assert traced.reads(0) == reads and traced.reads(1)


def test_the_work_of_a_field():
    traced = Traced(jax.jit(lambda t, y: jnp.ones((5, 4)) @ jnp.exp(y) * (t * t + 1)), T, Y)
    assert traced.workload()._asdict() == dict(
        scalars=2, special=4, called=0, powers=0, products=20
    )
    assert traced.has_product(20) and not traced.has_product(21)


def test_only_a_sum_of_what_moves_couples_the_members():
    def member(rate):
        total = jax.jit(lambda x: lax.psum(x, "batch"))
        assert Traced(lambda y: total(2 * y), Y).couples_members()
        assert not Traced(lambda y: total(rate) * y, Y).couples_members()

    jax.vmap(member, axis_name="batch")(Y)


def test_a_callback_is_found_inside_a_call():
    assert has_io_callback(jax.jit(logging), T, Y) and not has_io_callback(jnp.sin, Y)


def test_a_derivative_that_jax_lacks_is_none():
    reverse_only = jax.custom_vjp(lambda x: 2 * x)
    reverse_only.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
    close(if_possible(jax.grad(reverse_only), 1.0), 2.0)
    assert if_possible(jax.jacfwd(reverse_only), 1.0) is None
    assert if_possible(jax.grad(lambda x: lax.while_loop(lambda x: x < 2, jnp.exp, x)), 1.0) is None


def test_an_ensemble_that_closes_over_an_explicit_mesh_says_so():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    weights = jax.device_put(Y, NamedSharding(mesh, P()))

    def scaled(x):
        return weights * x

    for function in (scaled, jax.jit(scaled)):
        with pytest.raises(ValueError, match="closes over an array on a mesh"):
            iso.ensemble(function, Y, mesh=mesh)
    with pytest.raises(ValueError, match="closes over an array on a mesh"):
        jax.jit(lambda w: iso.ensemble(lambda x: w * x, Y, mesh=mesh))(weights)

    def unfinished(weights, x):
        raise NotImplementedError("its own")

    with pytest.raises(NotImplementedError, match="its own"):
        iso.ensemble(jax.tree_util.Partial(unfinished, weights), Y, mesh=mesh)
