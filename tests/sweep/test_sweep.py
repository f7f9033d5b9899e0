"""A slice of the sweep. `ISOCLINE_SWEEP=1000:2000 make test-all ARGS=tests/sweep` takes others."""

import dataclasses
import os

import numpy as np

from ..support import sliced
from .cases import Case, error_of, outcomes_of

SEEDS = range(*map(int, os.environ.get("ISOCLINE_SWEEP", "0:400").split(":")))
# Beside the first few: a jump in float32, constants under `shard_map`, a DAE's start residual, and
# a stiff save at `t0`.
THOROUGH = [*range(2), 13, 220, 230, 363]


@sliced("seed", [(seed,) for seed in SEEDS], [(0,)], [(seed,) for seed in THOROUGH])
def test_a_random_call_meets_its_closed_form(seed):
    case = Case.of(seed)
    assert error_of(case) < case.allowed_error, case


@sliced("seed", [(seed,) for seed in SEEDS], [(3,)], [(seed,) for seed in range(2, 5)])
def test_both_routes_give_the_same_codes_and_values(seed):
    case = Case.of(seed)
    is_served = case.solver != "GMRES BDF"
    values, codes, is_compiled = outcomes_of(case, native=is_served or "auto")
    expected, expected_codes, was_compiled = outcomes_of(case, native=False)
    assert np.all(is_compiled == is_served) and not was_compiled.any(), case
    np.testing.assert_array_equal(codes, expected_codes, str(case))
    assert codes[1] != 0, case
    values, expected = values[codes == 0], expected[codes == 0]
    tolerance = 10 * case.tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(values, expected, 0, tolerance, err_msg=str(case))


@sliced("transformation", ["jvp", "jvp of grad"], thorough=["jvp"])
def test_what_is_saved_at_each_step_gets_the_derivative_of_those_very_steps(transformation):
    # In float32, a second run of this solve rounds differently and takes other steps.
    case = dataclasses.replace(Case.of(209), solver="BDF", transformation=transformation)
    assert (case.saving, case.dtype, case.steps) == ("steps", "float32, x64", "adaptive")
    assert error_of(case) < case.allowed_error
