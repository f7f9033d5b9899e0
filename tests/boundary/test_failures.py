"""Each failure has a code and says what to do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from .models import second_order

FOLD = 3.513830719
FAILURES = {
    "just past the fold": (dict(heat=-FOLD - 1e-4), "no_boundary_solution", "closer `guess`"),
    "far past the fold": (dict(heat=-10), "no_boundary_solution", "past a fold"),
    "resonance": (dict(spring=-(np.pi**2), force=1), "singular", "no solution or many"),
    "a higher resonance": (dict(spring=-9 * np.pi**2, right=1), "singular", "no solution or many"),
    "any amplitude": (dict(spring=-(np.pi**2)), "singular", "`unknowns`"),
    "any amplitude, from a guess": (dict(spring=-(np.pi**2), guess=1), "singular", "`unknowns`"),
    "any constant": (dict(is_free=1), "singular", "free constant"),
    "no balance": (dict(is_free=1, force=1), "singular", "no solution or many"),
    "many waves": (dict(spring=-4e6, right=1), "max_nodes_reached", "With 1000 nodes"),
    "bad args": (dict(spring=np.nan), "nonfinite", "`args`"),
    "bad guess": (dict(guess=np.inf), "nonfinite_input", "`guess`"),
    "no length": (dict(span=(1, 1)), "invalid_times", "`ts`"),
    "no end": (dict(span=(0, np.inf)), "invalid_times", "`ts`"),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_named_and_leaves_no_number(name, dtype):
    options, code, words = FAILURES[name]
    solution = second_order(dtype=dtype, **options)
    assert solution.result == getattr(iso.RESULTS, code), solution.explain()
    assert words in solution.explain()
    assert np.isnan(solution.ys).all() and np.isnan(solution.evaluate(0.3)).all()


def test_a_solution_is_found_just_before_the_fold():
    assert iso.is_successful(second_order(heat=-FOLD + 1e-4).result)


@pytest.mark.parametrize(
    "rtol, code", [(1e-17, "tolerance_too_tight"), (-1.0, "invalid_tolerance")]
)
def test_a_tolerance_that_cannot_be_met(rtol, code):
    assert second_order(force=1, rtol=rtol).result == getattr(iso.RESULTS, code)


@pytest.mark.thorough
def test_a_pole_is_located():
    field = lambda t, y, _: (t - 0.3) ** -2  # noqa: E731
    with pytest.raises(iso.SolverError, match=r"(singular there|a pole).*near t = 0\.3"):
        iso.solve_bvp(field, lambda ya, yb, _: ya, [0, 1], np.zeros(2))


@pytest.mark.thorough
def test_it_raises_inside_a_transformation():
    with pytest.raises(eqx.EquinoxRuntimeError, match="past a fold"):
        eqx.filter_jit(lambda heat: second_order(heat=heat, throw=True).ys)(jnp.array(-4.0))


@pytest.mark.parametrize(
    "change, words",
    [
        (dict(guess=np.zeros((2, 3))), "Transpose it"),
        (dict(guess=[[0.0, 0.0]] * 3), "not in lists"),
        (dict(ts=[0.0]), "at least two times"),
        (dict(f=lambda t, y, _: y[0]), "`f` returned shapes"),
        (dict(f=lambda t, y, _: None), "`f` returned None"),
        (dict(boundary=lambda ya, yb, _: ya[0]), "returned 1 conditions, but the problem needs 2"),
        (dict(boundary=lambda ya, yb, _: ya - 1j), "complex `guess`"),
        (dict(boundary=lambda ya, yb, _: ya == 1), "returned a boolean"),
        (dict(unknowns=1.0), r"called with `\(t, y, args, unknowns\)`"),
        (dict(max_nodes=4), "`max_nodes` must be an integer from 5"),
        (dict(atol=np.ones(3)), "`atol` does not fit"),
    ],
)
def test_a_wrong_form_is_refused_with_the_fix(change, words):
    good = dict(f=lambda t, y, _: y, boundary=lambda ya, yb, _: ya, ts=[0, 1, 2])
    with pytest.raises((TypeError, ValueError), match=words):
        jax.eval_shape(lambda: iso.solve_bvp(**good | dict(guess=np.zeros((3, 2))) | change).ys)
