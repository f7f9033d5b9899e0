"""The stiff solvers get a Jacobian from any field."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.linalg import expm

import isocline as iso

from ..support import named, sliced, solve

RODAS = iso.Rodas5P()


@jax.custom_vjp
def reverse_only(y):
    return y


reverse_only.defvjp(lambda y: (y, None), lambda _, cotangent: (cotangent,))


def doubled_twice(y):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, 2 * c[1]), (0, y))[1] / 4


IDENTITIES = {
    "sort": lambda y: jnp.sort(y + jnp.array([0.0, 9, 18])) - jnp.array([0.0, 9, 18]),
    "fft": lambda y: jnp.fft.ifft(jnp.fft.fft(y)).real,
    "scatter": lambda y: jnp.zeros(3).at[jnp.array([2, 1, 0])].add(y[::-1]),
    "interp": lambda y: jnp.interp(y, jnp.array([-9.0, 0, 9]), jnp.array([-9.0, 0, 9])),
    "cond": lambda y: lax.cond(y[0] > 0.5, lambda: y, lambda: (2 * y) / 2),
    "loop": doubled_twice,
    "solve": lambda y: jnp.linalg.solve(jnp.eye(3) + 1, y + y.sum()),
    "custom_vjp": reverse_only,
    "custom_vjp and loop": lambda y: reverse_only(doubled_twice(y)),
    "callback": lambda y: jax.pure_callback(np.asarray, y, y),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", IDENTITIES)
def test_fields_with_awkward_operations(name):
    def field(t, y, args):
        return -jnp.array([1.0, 1e3, 1e6]) * (IDENTITIES[name](y) - jnp.cos(t)) - jnp.sin(t)

    solution = solve(field, jnp.array([2.0, 1, 1]), solver=RODAS, tol=1e-6)
    np.testing.assert_allclose(solution.ys[0], np.cos(1) + np.array([np.exp(-1), 0, 0]), rtol=1e-5)
    steps = solution.stats["num_steps"]
    assert steps < 60
    used_quotients = solution.stats["num_field_evaluations"] > 9 * steps + 2
    assert used_quotients == (name in ("custom_vjp and loop", "callback"))


@pytest.mark.thorough
def test_awkward_operations_with_an_explicit_solver():
    def field(t, y, args):
        for identity in IDENTITIES.values():
            y = identity(y)
        return -y

    np.testing.assert_allclose(solve(field, jnp.ones(3)).ys[0], np.exp(-1), rtol=1e-7)


@pytest.mark.parametrize(
    "field, y0, expected",
    [
        (lambda t, v, _: jnp.array([0, -1]) - jnp.linalg.norm(v) * v, [0, 0], [0, -np.tanh(1)]),
        (lambda t, y, _: jnp.stack([1.0, jnp.sqrt(y[0])]), [0, 0], [1, 2 / 3]),
        (lambda t, y, _: jnp.stack([-1.0, jnp.sqrt(-y[0])]), [0, 0], [-1, 2 / 3]),
        (lambda t, y, _: jnp.sqrt(t) * y, [1], [np.exp(2 / 3)]),
    ],
    ids=["norm", "root", "root of a falling state", "root of the time"],
)
def test_a_jacobian_that_is_nonfinite_at_the_start(field, y0, expected):
    def both_ways(sign):
        def signed(t, y, args):
            return sign * field(sign * t, y, args)

        return solve(signed, jnp.array(y0, float), 0.0, sign, solver=RODAS).ys[0]

    np.testing.assert_allclose(jax.vmap(both_ways)(jnp.array([1.0, -1])), [expected] * 2, atol=1e-6)


@sliced("method", ["Rodas3P", "Auto", "BDF", "Radau5"], thorough=["Rodas3P"])
def test_explain_says_when_the_jacobians_need_quotients_and_its_advice_works(method):
    orders = np.array([[1.0, 0, 0], [0, 2, 0]])

    def field(t, c, is_mended):
        rates = jnp.prod(jnp.where(is_mended & (orders == 0), 1, c[None]) ** orders, axis=1)
        return np.array([[-1, 0], [1, -1e6], [0, 0]]) @ rates

    options = dict(solver=named(method), native=False)
    slow, quick = (
        iso.solve(field, np.array([1, 1e-3, 0]), [0, 9], np.array(is_mended), **options)
        for is_mended in (False, True)
    )
    assert "Jacobians needed difference quotients" in slow.explain()
    assert slow.stats["num_repaired_jacobians"] == slow.stats["num_jacobians"]
    assert "quotients" not in quick.explain() and quick.stats["num_repaired_jacobians"] == 0


@pytest.mark.exhaustive
def test_explain_tells_a_root_that_stays_at_zero_from_one_that_only_starts_there():
    def solved(inflow):
        def field(t, y, inflow):
            return jnp.stack([inflow * (1 - jnp.sqrt(y[0])), jnp.sqrt(y[0]) - y[1]])

        return iso.solve(field, np.array([0.0, 1]), [0, 9], inflow, solver=RODAS)

    assert "quotients" not in solved(np.array(1.0)).explain()
    assert "compiled route. It was slow because" in jax.vmap(solved)(np.array([0.0, 1])).explain()


MATRIX = np.array([[-1.0, 2, 0], [0, -1e4, 3], [1, 0, -2]])


def unreadable(y):
    """The identity, with an automatic derivative that is wrong."""
    return lax.stop_gradient(y)


@pytest.mark.parametrize("matrix", [MATRIX, MATRIX + 1j * np.eye(3, k=1)], ids=["real", "complex"])
def test_a_jacobian_given_as_a_matrix(matrix):
    term = iso.ODETerm(lambda t, y, a: a @ unreadable(y), jac=lambda t, y, a: a)
    solution = solve(term, np.ones(3, matrix.dtype), args=matrix, solver=RODAS)
    np.testing.assert_allclose(solution.ys[0], expm(matrix) @ np.ones(3), atol=1e-7)
    assert solution.stats["num_steps"] < 150


def test_a_jacobian_given_as_a_pytree():
    def field(t, y, args):
        slope = MATRIX @ jnp.append(y["a"], y["b"])
        return {"a": slope[:2], "b": slope[2]}

    term = iso.ODETerm(lambda t, y, a: field(t, unreadable(y), a), jac=jax.jacfwd(field, 1))
    solution = solve(term, {"a": jnp.ones(2), "b": 1.0}, solver=RODAS)
    np.testing.assert_allclose(solution.ys["a"][0], (expm(MATRIX) @ np.ones(3))[:2], atol=1e-7)
    assert solution.stats["num_steps"] < 150
