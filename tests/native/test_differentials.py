"""The two sweeps of a field and of its Jacobian's entries, from the scalar graph, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from isocline._plumbing.tracing import Traced

from ..support import close, sliced
from .fields import DIFFERENTIABLE
from .support import PARTS, compiled, differences, share
from .test_jacobians import flat, point, random_field


def with_parameters(field):
    return lambda p, t, y: flat(field)(t * p[0], y * p + jnp.flip(p) / 8)


def both_sweeps(function, *x):
    """A tangent and the cotangents, along directions that are the same at each call."""
    rng = np.random.default_rng(0)
    tangents = tuple(rng.normal(size=own.shape).astype(own.dtype) for own in x)
    value, pull = jax.vjp(function, *x)
    cotangent = rng.normal(size=value.shape).astype(value.dtype)
    return {"forward": jax.jvp(function, x, tangents)[1], "reverse": pull(cotangent)}


def along_ones(function):
    return lambda *x: jax.jvp(function, x, tuple(map(jnp.ones_like, x)))[1]


def own_sweeps(field, p, t, y, places=None, wrapped=lambda function: function):
    def function(p, t, y):
        traced = Traced(lambda t, y: field(p, t, y), t, y).compiled(with_derivatives=True)
        if places is None:
            return traced(t, y)
        return traced.evaluate_as(traced.jacobian().function(*places), t, y)

    return compiled(lambda *x: both_sweeps(wrapped(function), *x), p, t, y)


def assert_right_sweeps(field, order, t, y):
    field, p = with_parameters(field), np.linspace(0.8, 1.2, len(y), dtype=y.dtype)
    function, places = field, None
    wrapped = along_ones if order == 3 else lambda function: function
    if order >= 2:
        jacobian = Traced(field, p, t, y).jacobian()
        places = jacobian.rows, jacobian.columns

        def function(*x):
            return jnp.column_stack(jax.jacfwd(field, (2, 1))(*x))[places]

    expected = jax.jit(lambda *x: both_sweeps(wrapped(function), *x))(p, t, y)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    lines = differences(own_sweeps(field, p, t, y, places, wrapped), expected, ulps=2**18)
    assert not lines, "\n".join(lines)


def joined_fields(names, order):
    # JAX's reverse mode gives NaN for the first, and the second rounds in a narrower type.
    left_out = {"where", "float32"}
    if order >= 2:  # `polygamma` has no rule, and no function has the slopes of "custom_jvp"
        gammas = [f"jax.scipy.special.{name}" for name in ("gammaln", "gamma", "betaln")]
        left_out |= {*gammas, "custom_jvp"}
    return lambda t, y: [DIFFERENTIABLE[name](t, y) for name in names if name not in left_out]


@sliced(
    "order, part",
    [(order, part) for order in (1, 2, 3) for part in range(PARTS)],
    thorough=[(1, 5), (2, 4)],
)
def test_each_kind_of_field(order, part):
    assert_right_sweeps(joined_fields(share(DIFFERENTIABLE, part), order), order, *point(6, 2))


@sliced("order", [(1,), (2,), (3,)], quick=[(1,), (2,)], thorough=[(3,)])
def test_rules_that_are_not_those_of_the_scalar_operations(order):
    names = ["custom_jvp", "custom_jvp of a loop", "stop_gradient", "jax.nn.softplus", "cond"]
    assert_right_sweeps(joined_fields(names, order), order, *point(6, 3))


@sliced("seed", [(seed,) for seed in range(10)], thorough=[(1,)])
def test_random_fields(seed):
    assert_right_sweeps(random_field(seed), 1, *point(6 + seed % 4, seed))


def test_a_branch_that_is_not_taken_adds_nothing():
    def field(p, t, y):
        return jnp.where(y > 0, p * jnp.sqrt(y), t * y)

    p, t, y = np.array([2.0, 3, 5]), np.array(0.5), np.array([4.0, 0, -1])
    by_hand = both_sweeps(
        lambda p, t, y: jnp.concatenate([p[:1] * jnp.sqrt(y[:1]), t * y[1:]]), p, t, y
    )
    jax.tree.map(close, own_sweeps(field, p, t, y), by_hand)
