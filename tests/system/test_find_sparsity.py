"""`find_sparsity`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from benchmarks.problems.large import resized
from benchmarks.problems.network import make_network


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_the_pattern_of_a_network_that_starts_empty(seed):
    network = make_network(37, 40, seed)
    expected = jax.jacfwd(network.f, 1)(0, network.y0, network.rates) != 0
    found = iso.find_sparsity(network.f, 0, np.zeros(37), network.rates)
    np.testing.assert_array_equal(found.toarray(), expected)


@pytest.mark.thorough
def test_a_large_grid():
    problem = resized("brusselator_2d", 64)
    found = iso.find_sparsity(problem.f, 0, problem.y0, problem.args, samples=1)
    assert found.shape == (8192, 8192) and set(found.sum(axis=1)) == {6}


def test_it_sees_behind_branches_switches_and_parameters_that_are_zero():
    def field(t, y, args):
        dose = jnp.where(t > 1800, args["dose"], 0) * y[2]
        linked = jax.lax.cond(y[0] > 5, lambda: y[1], lambda: args["k"][0] * y[0])
        return jnp.stack([dose, linked, jnp.maximum(y[1] - 5, 0), args["table"][0] @ y])

    args = {"dose": 0.0, "k": np.zeros(2), "table": np.array([[0, 0, 0, 2.0]])}
    expected = [[0, 0, 1, 0], [1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_array_equal(iso.find_sparsity(field, 0, np.ones(4), args).toarray(), expected)


def test_a_field_that_needs_the_values_of_its_args_is_read_with_them():
    def field(t, y, is_linked):
        return jnp.where(t > 1, y[::-1] if is_linked > 0 else y, 0)

    assert iso.find_sparsity(field, 0, np.ones(2), 1.0).toarray().tolist() == [[0, 1], [1, 0]]


def test_what_probing_misses_and_how_to_see_it():
    @jax.custom_vjp
    def unreadable(x):
        return x

    unreadable.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

    def field(t, y, args):
        y = unreadable(y)
        return {
            "a": jnp.where(t > 1, y["b"], 0) + jnp.sqrt(y["a"]),
            "b": jnp.maximum(y["a"] - 5, 0),
        }

    def found(t, a):
        return iso.find_sparsity(field, t, {"a": a, "b": 1.0}).toarray().tolist()

    assert found(0, 0.0) == [[True, False], [False, False]]
    assert found([0, 2], 9.0) == [[True, True], [True, False]]
    with pytest.raises(ValueError, match="no finite derivative near `y`, in row 0"):
        found(0, -1.0)
    with pytest.raises(TypeError, match="needs concrete values"):
        jax.jit(found)(0, 1.0)
