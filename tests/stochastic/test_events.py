"""Events on a noisy path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import isocline as iso

from ..support import close, sliced
from .equations import KEY, adaptive, drifting, increments, last, over_keys, sde, tree

P = jnp.array([3.0, 0.8])
FIRE = iso.Event(lambda t, y, p: y - 1, affect=lambda t, y, p: y - 1, direction=True)


@sliced("kind", ["fixed", "unsafe", "adaptive"], quick=["fixed"], thorough=["unsafe", "adaptive"])
def test_going_on_from_an_event_loses_no_noise_and_adds_none(kind):
    """Each event takes 1 from a motion with drift, so the rest is known, with its derivative."""
    ts = jnp.arange(129) / 64
    path = iso.UnsafeBrownianPath((), KEY) if kind == "unsafe" else tree(t1=2.0)
    options = adaptive(1e-2, dtmax=0.05) if kind == "adaptive" else {}

    def total(p):
        solution = iso.diffeqsolve(
            *(drifting(path), iso.Heun(), 0.0, 2.0, 1 / 64, 0.0, p),
            event=FIRE,
            adjoint=iso.RecursiveCheckpointAdjoint(6),
            **options,
        )
        return solution.ys[0] + solution.stats["num_events"], solution.stats["num_events"]

    (value, count), gradient = jax.value_and_grad(total, has_aux=True)(P)
    w = increments(path, ts).sum()
    assert count >= 3
    close(value, 2 * P[0] + P[1] * w, 1e-12)
    close(gradient, np.array([2, w]), 1e-10)


@sliced("mode", ["jacrev", "jacfwd"], quick=["jacrev"])
def test_the_times_of_a_noisy_neuron_have_the_derivative_of_their_differences(mode):
    terms = sde(lambda t, y, p: p[0] - y, lambda t, y, p: p[1] * (1 + y) / 2, tree(t1=2.0))
    fire = iso.Event(lambda t, y, p: y - 1, affect=lambda t, y, p: 0 * y)

    def outputs(p):
        solution = iso.diffeqsolve(terms, iso.Euler(), 0.0, 2.0, 0.01, 0.0, p, event=fire)
        return jnp.append(solution.event_ts[:3], solution.ys)

    quotients = [(outputs(P + d) - outputs(P - d)) / 2e-7 for d in 1e-7 * jnp.eye(2)]
    close(getattr(jax, mode)(outputs)(P), np.stack(quotients, 1), 1e-5)


def test_the_first_passage_of_a_motion_with_drift_is_inverse_gaussian():
    def passage(key):
        path, event = tree(key, tol=2.5e-4, t1=8.0), iso.Event(lambda t, y, p: y - 1)
        options = dict(event=event, max_steps=40_000)
        return iso.diffeqsolve(drifting(path), iso.Euler(), 0, 8, 2.5e-4, 0.0, P, **options).ts[0]

    shape = 1 / 0.8**2
    law = scipy.stats.invgauss(1 / 3 / shape, scale=shape)
    assert scipy.stats.kstest(over_keys(passage, 1000), law.cdf).pvalue > 0.01


@pytest.mark.thorough
def test_an_effect_may_turn_the_drift_while_the_noise_carries_the_path_across():
    """The drift always points away from zero, by a mode that each crossing switches."""
    switch = iso.Event(
        lambda t, y, p: y[0], affect=lambda t, y, p: y * jnp.array([1, -1]), max_events=400
    )

    def both(key):
        path, noise = tree(key), lambda t, y, p: jnp.array([1.0, 0.0])
        terms = sde(lambda t, y, p: jnp.array([y[1], 0]), noise, path)
        options = dict(event=switch, throw=False)
        return iso.diffeqsolve(terms, iso.Euler(), 0, 1, 1e-3, jnp.array([0.1, 1]), **options)

    solution = over_keys(both, 256)
    (y, mode), succeeded = solution.ys[:, 0].T, iso.is_successful(solution.result)
    assert jnp.all(succeeded) and solution.stats["num_events"].mean() > 5
    assert jnp.all(y * mode > 0)


def test_doses_add_to_a_path_that_is_otherwise_the_same():
    path, doses = tree(), iso.doses(jnp.array([0.123, 0.5]), jnp.array([1.0, 2.0]))
    found = last(drifting(path), iso.ShARK(), 0.0, P, 0.1, event=doses)
    close(found, 3 + P[0] + P[1] * path.evaluate(1.0), 1e-12)


@pytest.mark.parametrize("options", [dict(event=FIRE), dict(saveat=iso.SaveAt(dense=True))])
def test_adaptive_steps_with_no_bound_warn_of_what_they_miss(options):
    def solve(p):
        return iso.diffeqsolve(
            drifting(tree()), iso.Heun(), 0, 1, 0.1, 0.0, p, **options | adaptive(1e-3)
        )

    with pytest.warns(UserWarning, match="`dtmax`"):
        jax.eval_shape(solve, P)
