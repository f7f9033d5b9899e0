"""Jacobians from the scalar graph against `jax.jacfwd`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isocline._plumbing.tracing import Traced
from isocline.native import Unsupported

from ..support import sliced
from .fields import DIFFERENTIABLE, NOT_DIFFERENTIABLE, WITHOUT_RULE
from .support import PARTS, compiled, differences, share


def flat(field):
    def slope(t, y):
        return jnp.hstack([x.ravel().astype(y.dtype) for x in jax.tree.leaves(field(t, y))])

    return slope


def own_jacobian(field, t, y):
    """With zeros outside its pattern, and the derivative in time as its last column."""
    traced = Traced(field, t, y)
    jacobian = traced.jacobian()
    places = jacobian.rows, jacobian.columns
    whole = np.zeros((traced.jaxpr.outvars[0].aval.size, len(y) + 1), y.dtype)
    function = jacobian.function(*places)
    whole[places] = compiled(lambda t, y: traced.evaluate_as(function, t, y), t, y)
    return whole


def assert_right_jacobians(fields, t, y, **tolerances):
    fields = {name: flat(field) for name, field in fields.items()}

    def reference(t, y):
        return {k: jnp.column_stack(jax.jacfwd(f, (1, 0))(t, y)) for k, f in fields.items()}

    expected = jax.jit(reference)(t, y)
    whole = own_jacobian(flat(lambda t, y: [fields[k](t, y) for k in expected]), t, y)
    ends = np.cumsum([len(own) for own in expected.values()])
    # JAX multiplies an infinite slope by the zeros of a tangent, which a sparse one does not hold.
    actual = {
        name: np.where(np.isnan(right), right, own)
        for (name, right), own in zip(expected.items(), np.split(whole, ends[:-1]))
    }
    assert np.isnan(np.vstack(list(expected.values()))).mean() < 0.2
    lines = differences(actual, expected, **tolerances)
    assert not lines, "\n".join(lines)


def point(n, seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    return np.array(rng.uniform(0.2, 1.5), dtype), rng.normal(size=n).astype(dtype)


@sliced(
    "n, dtype, part",
    [(*own, part) for own in [(6, "float64"), (9, "float32")] for part in range(PARTS)],
    thorough=[(6, "float64", 2), (6, "float64", 3)],
)
def test_each_kind_of_field(n, dtype, part):
    assert_right_jacobians(share(DIFFERENTIABLE, part), *point(n, 0, dtype), ulps=4096)


@sliced("part", [(part,) for part in range(PARTS)])
def test_at_zeros_and_ties(part):
    y = np.array([0.0, 0, 1, 1, -1, 0])
    assert_right_jacobians(share(DIFFERENTIABLE, part), np.array(1.0), y, ulps=4096)


def test_derivatives_that_are_not_those_of_the_scalar_operations():
    names = ["ties", "complex", "custom_jvp", "custom_jvp of a loop", "stop_gradient", "solve"]
    assert_right_jacobians({name: DIFFERENTIABLE[name] for name in names}, *point(6, 1))


def random_field(seed):
    def field(t, y):
        rng, pool = random.Random(seed), [y, y * t]
        # Differences of rounding in a narrower type would pass for faults.
        names = [name for name in DIFFERENTIABLE if name != "float32"]
        for name in rng.sample(names, 5):
            first, second = rng.choices(pool, k=2)
            mixed = first * jnp.roll(second, rng.randrange(3)) + jnp.flip(y)
            own = jnp.resize(flat(DIFFERENTIABLE[name])(t, mixed), len(y))
            pool.append(own / (1 + abs(own)))
        return pool[2:]

    return field


@sliced("seed", [(seed,) for seed in range(30)], quick=[(seed,) for seed in range(2)])
def test_random_fields(seed):
    assert_right_jacobians({"field": random_field(seed)}, *point(6 + seed % 4, seed), ulps=2**20)


def test_the_pattern_holds_only_what_can_be_nonzero():
    def field(t, y):
        steps = jnp.floor(y[0]) + jax.lax.stop_gradient(y[1]) + 0 * y[2]
        return jax.nn.softplus(y) * (np.eye(9, k=1) @ y) * steps + (y[3] > t)

    jacobian = Traced(field, *point(9, 0)).jacobian()
    expected = {(i, j) for i in range(9) for j in (i, i + 1) if j < 9}
    assert set(zip(jacobian.rows, jacobian.columns)) == expected


def test_a_field_that_reads_nothing_has_no_entries():
    assert not own_jacobian(lambda t, y: jnp.ones_like(y), *point(3, 0)).any()


def test_a_complex_state_is_refused():
    with pytest.raises(Unsupported, match="real"):
        Traced(lambda t, y: y.real, 0.0, np.ones(3, complex)).jacobian()


@pytest.mark.parametrize("name", [*NOT_DIFFERENTIABLE, *WITHOUT_RULE])
def test_what_cannot_be_differentiated_is_refused(name):
    traced = Traced(flat((NOT_DIFFERENTIABLE | WITHOUT_RULE)[name]), *point(6, 0))
    with pytest.raises(Unsupported):
        traced.jacobian()
