"""`MultiTerm`, and the solvers that treat its two terms differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import isocline as iso

from ..support import IMEX, close, decay, each_direction, named, run, sliced, solve

FORCING = iso.ODETerm(lambda t, y, rate: jnp.cos(t))
PULL = iso.ODETerm(lambda t, y, rate: -rate * (y - jnp.sin(t)))


@sliced("method", IMEX, quick=["KenCarp4"], thorough=["Sil3"])
@each_direction
def test_saved_values_meet_the_tolerance(method, sign):
    """Prothero and Robinson's stiff problem, with its forcing explicit."""
    ts = sign * np.linspace(0, 10, 201)
    options = dict(solver=named(method), tol=1e-6, saveat=iso.SaveAt(ts=ts), max_steps=50_000)
    solution = solve(iso.MultiTerm(FORCING, PULL), 0.0, 0.0, ts[-1], args=sign * 1e6, **options)
    close(solution.ys, np.sin(ts), atol=1e-5)


@sliced("method", IMEX, thorough=["KenCarp3"])
def test_advection_and_diffusion_with_their_gradient(method):
    shift = np.roll(np.eye(12), 1, axis=1)
    advection, diffusion = shift - shift.T, shift + shift.T - 2 * np.eye(12)
    y0, rates = np.random.default_rng(0).uniform(size=12), np.array([1.0, 3])

    def first(rates):
        terms = iso.MultiTerm(
            iso.ODETerm(lambda t, y, _: rates[0] * advection @ y),
            iso.ODETerm(lambda t, y, _: rates[1] * diffusion @ y),
        )
        return solve(terms, y0, solver=named(method)).ys[0, 0]

    end = expm(rates[0] * advection + rates[1] * diffusion) @ y0  # the two commute
    expected = end[0], np.array([advection[0] @ end, diffusion[0] @ end])
    close(jax.value_and_grad(first)(rates), expected, 1e-4)


@pytest.mark.thorough
def test_only_the_second_term_is_implicit():
    def steps(*terms):
        options = dict(args=1e3, solver=iso.KenCarp3(), tol=1e-3)
        return solve(iso.MultiTerm(*terms), 0.0, 0.0, 5.0, **options).stats["num_steps"]

    assert steps(PULL, FORCING) > 1000 > 5 * steps(FORCING, PULL)


def test_other_solvers_add_the_terms_up():
    turn = iso.ODETerm(lambda t, y, _: {"z": 1j * y["z"]})
    terms = iso.MultiTerm(iso.MultiTerm(iso.ODETerm(decay), turn), iso.ODETerm(decay))
    close(solve(terms, {"z": 1.0}).ys["z"], np.exp(-2 + 1j))
    close(terms.vf_prod(0.0, {"z": 1 + 0j}, None, terms.contr(0.0, 0.5))["z"], -1 + 0.5j)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="`MultiTerm` takes its terms as separate arguments"):
        iso.MultiTerm([FORCING, PULL])
    with pytest.raises(ValueError, match="cannot have a `mass_matrix`"):
        iso.MultiTerm(FORCING, iso.ODETerm(decay, mass_matrix=2.0))
    with pytest.raises(ValueError, match=r"takes `MultiTerm\(explicit, implicit\)`.* has 3"):
        solve(iso.MultiTerm(FORCING, FORCING, PULL), 0.0, args=1.0, solver=iso.KenCarp4())


@sliced("method", IMEX, thorough=["KenCarp4"])
def test_a_single_stiff_term_keeps_long_steps_in_float32(method):
    solution = run("robertson_long", named(method), 1e-4, np.float32)
    assert solution.stats["num_steps"] < 1000
