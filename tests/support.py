"""What many tests share. Fields are defined once so that solves share their compilation."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import isocline as iso

EXPLICIT = "Euler Heun Midpoint Ralston Bosh3 Tsit5 Dopri5 Dopri8 Vern7 Vern9".split()
ROSENBROCK = ["Rodas3P", "Rodas4P", "Rodas5P"]

each_family = pytest.mark.parametrize(
    "solver", [iso.Tsit5(), iso.Rodas5P()], ids=["Tsit5", "Rodas5P"]
)
each_direction = pytest.mark.parametrize("sign", [1.0, -1.0], ids=["forward", "backward"])


def decay(t, y, args):
    return jax.tree.map(jnp.negative, y)


def linear(t, y, rate):
    return rate * y


def square(t, y, rate):
    return rate * y**2


def solve(field, y0, t0=0.0, t1=1.0, *, solver=iso.Tsit5(), tol=1e-8, dt0=None, **options):
    """An adaptive solve, unless the options name another controller."""
    options.setdefault("stepsize_controller", iso.PIDController(rtol=tol, atol=tol))
    term = field if isinstance(field, iso.ODETerm) else iso.ODETerm(field)
    return iso.diffeqsolve(term, solver, t0, t1, dt0, y0, **options)


def solve_fixed(field, y0, t0, t1, dt0, **options):
    return solve(field, y0, t0, t1, dt0=dt0, stepsize_controller=iso.ConstantStepSize(), **options)


def sharded(function, in_specs=P("device"), out_specs=P("device")):
    """`function` over two devices, with `shard_map`'s default checks."""
    mesh = jax.make_mesh((2,), ("device",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def has_callback(function, *arguments):
    return "callback" in jax.jit(function).lower(*arguments).as_text()
