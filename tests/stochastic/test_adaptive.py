"""Steps that are chosen by looking at the noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, sliced
from .equations import adaptive, drifting, geometric, last, over_keys, sde, tree

SOLVERS = {
    "Heun": iso.Heun(),
    "SPaRK": iso.SPaRK(),
    "Tsit5": iso.Tsit5(),
    "ItoMilstein": iso.HalfSolver(iso.ItoMilstein()),
    "SlowRK": iso.HalfSolver(iso.SlowRK()),
    "DriftImplicitMilstein": iso.HalfSolver(iso.DriftImplicitMilstein()),
}


@sliced("method", list(SOLVERS), quick=["ItoMilstein"], thorough=["SPaRK"])
def test_the_error_falls_with_the_tolerance_and_has_no_bias(method):
    solver, p = SOLVERS[method], jnp.array([-1.0, 1.0])

    def errors(key):
        path = tree(key, tol=2.0**-24)
        exact = p[0] + path.evaluate(1.0) - (solver.calculus == "ito") / 2

        def error(tol):
            controller = iso.PIDController(tol, 0.0, pcoeff=0.1, icoeff=0.3)
            options = dict(stepsize_controller=controller, max_steps=100_000)
            return jnp.log(last(geometric(path), solver, 1.0, p, 0.01, **options)) - exact

        return jax.vmap(error)(jnp.array([1e-2, 1e-4]))

    loose, tight = np.sqrt(np.mean(over_keys(errors, 40) ** 2, axis=0))
    assert tight < loose / 8 and tight < 1e-2


def test_the_end_of_every_rejected_step_is_stepped_to():
    controller = iso.ClipStepSizeController(
        iso.PIDController(1e-3, 1e-3), step_ts=[0.3], store_rejected_steps=10
    )
    options = dict(stepsize_controller=controller, saveat=iso.SaveAt(steps=True))
    solution = iso.diffeqsolve(geometric(tree()), iso.Heun(), 0, 1, 1.0, 1.0, (1.0, 1.0), **options)
    count, attempts = int(solution.stats["num_steps"]), solution.attempts
    ends = np.asarray(attempts.ts + attempts.sizes)[:count]
    rejected = ends[~attempts.accepted[:count]]
    assert len(rejected) > 20
    assert np.abs(rejected[:, None] - np.asarray(solution.ts)).min(axis=1).max() < 1e-15


def test_what_is_saved_lies_on_the_path_though_no_step_has_any_error():
    path, ts = tree(), jnp.linspace(0, 1, 8)
    solution = iso.solve(drifting(path), 0.0, ts, (1.0, 2.0), solver=iso.Heun(), rtol=1e-3, atol=1)
    close(solution.ys, ts + 2 * jax.vmap(path.evaluate)(ts), 1e-9)


@sliced("method", ["ShARK", "Heun"], thorough=["ShARK"])
def test_a_diffusion_that_varies_in_time_is_resolved_with_no_drift_to_show_it(method):
    def end(key):
        term = iso.ControlTerm(lambda t, y, _: jnp.sin(20 * t), tree(key, tol=2.0**-20))
        return last(term, getattr(iso, method)(), 0.0, dt0=1.0, **adaptive(1e-3))

    close(np.var(over_keys(end, 4000)), 1 / 2 - np.sin(40) / 80, 0.07)


def test_both_routes_take_the_same_adaptive_steps():
    terms = sde(lambda t, y, _: -y, lambda t, y, _: jnp.cos(jnp.outer(y, y)), tree(shape=(2,)))
    compiled, on_xla = (
        iso.diffeqsolve(terms, iso.Heun(), 0, 1, None, jnp.ones(2), native=own, **adaptive(1e-3))
        for own in (True, False)
    )
    assert compiled.stats["num_steps"] == on_xla.stats["num_steps"] > 100
    close(compiled.ys, on_xla.ys, 1e-11)


def test_a_forced_shortest_step_is_taken_where_the_tree_would_fail():
    terms, options = geometric(tree(tol=1e-2)), adaptive(1e-9, dtmin=1e-2)
    solution = iso.diffeqsolve(terms, iso.Heun(), 0, 1, None, 1.0, (1.0, 1.0), **options)
    assert solution.stats["num_accepted_steps"] == 128


@pytest.mark.parametrize("dtmax, count", [(1e-3, 2), (1.0, 200)], ids=["dtmax", "save times"])
def test_steps_that_must_be_shorter_than_the_tree_resolves_are_a_failure(dtmax, count):
    terms, options = drifting(tree(tol=0.01)), dict(solver=iso.Heun(), rtol=1, atol=1, dtmax=dtmax)
    with pytest.raises(iso.SolverError, match="shorter than the `tol`"):
        iso.solve(terms, 0.0, np.linspace(0, 1, count), (1.0, 1.0), **options)
