"""A slice of the sweep. `ISOCLINE_SWEEP=1000:2000 make test-all ARGS=tests/sweep` takes others."""

import os

from ..support import sliced
from .cases import Case, error_of

SEEDS = range(*map(int, os.environ.get("ISOCLINE_SWEEP", "0:400").split(":")))


@sliced("seed", [(seed,) for seed in SEEDS], [(0,), (1,)], [(seed,) for seed in range(12)])
def test_a_random_call_meets_its_closed_form(seed):
    case = Case.of(seed)
    assert error_of(case) < case.allowed_error, case
