"""What a release pickled opens, whole. The files of format 1 are from commit 3849781."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import isocline as iso

from ..support import close
from . import stored

HERE = Path(__file__).parent


def opened(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


@pytest.fixture(scope="module", params=["objects_format_1", "objects_0_2_0"])
def released(request):
    return opened(request.param)


def test_a_solution_with_dense_output():
    solution, ts = opened("solution_format_1"), stored.TS
    assert solution.explain() == "The solve succeeded."
    close([solution.ys[:, 0], solution.evaluate(0.25)[0]], [np.exp(-ts), np.exp(-0.25)], 1e-5)
    assert "3 times" in repr(solution)
    close(jax.tree.map(lambda x: x, solution).ys, pickle.loads(pickle.dumps(solution)).ys, 0)


def test_dense_output_across_an_event(released):
    solution, before = released["dosed"], np.exp(-0.5)
    values = [solution.evaluate(0.5, left=left)["drug"][0] for left in (True, False)]
    close(values, [before, before + 1], 1e-5)
    close(solution.derivative(0.75)["drug"][0], -(before + 1) * np.exp(-0.25), 1e-4)
    assert solution.event_ts.tolist() == [0.5]
    assert solution.attempts.accepted.sum() == solution.stats["num_accepted_steps"]


def test_a_failure_still_explains_itself(released):
    with pytest.raises(iso.SolverError, match="max_steps"):
        released["failed"].check()


@pytest.mark.parametrize("name", ["BDF", "Auto"])
def test_a_solve_goes_on_from_a_stored_one(released, name):
    first, solver = released[name], getattr(iso, name)()
    handed = {key: getattr(first, key) for key in ("solver_state", "controller_state", "made_jump")}
    second = stored.solved(solver, first.ys[-1], 1.0, 2.0, **handed)
    close(second.ys[-1, 0], np.exp(-2.0), 1e-4)
    afresh = stored.solved(solver, first.ys[-1], 1.0, 2.0)
    assert second.stats["num_steps"] < afresh.stats["num_steps"]


def test_solvers_and_other_settings(released):
    assert eqx.tree_equal(released["settings"], stored.settings())


def test_the_solutions_of_other_kinds_of_problem():
    own = opened("objects_0_2_0")
    close(own["delayed"].evaluate(1.5), -3 / 8, 1e-5)
    close(own["boundary"].check().evaluate(0.25), [np.exp(0.75)], 1e-5)
    close(own["noisy"].ys[1], 0.5 + 0.5 * own["path"].evaluate(0, 0.5), 1e-12)


def test_an_sbml_model_and_its_solution():
    own = opened("objects_0_2_0")
    assert own["model"].parameters == {"k_on": 2, "k_off": 1, "k_cat": 1, "k_back": 1, "ligand": 1}
    for solution in own["simulated"], own["model"].solve(stored.TS):
        close(solution.ys["active"], 2 * (1 - np.exp(-3 * stored.TS)), 1e-5)
        assert "succeeded" in solution.explain()


def test_it_opens_before_isocline_is_imported():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['settings'][1])"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=(HERE / "objects_format_1.pickle").read_bytes(),
        env=os.environ | {"PYTHONPATH": str(HERE.parents[1])},
        capture_output=True,
    )
    assert "max_order=3" in done.stdout.decode(), done.stderr.decode()
