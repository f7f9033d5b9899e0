"""The scaling suite: how time, memory and compilation grow with the size of a sparse system."""

import multiprocessing
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

import isocline

from . import timing
from .problems.large import resized
from .report import Results, duration_cell, log, table
from .settings import SCALING, Settings

TITLE = "Scaling"
_SMALL, _LARGE, _GRID = "1-D, 10,000 unknowns", "1-D, 100,000 unknowns", "2-D, 128 x 128"
_CASES = {
    _SMALL: ("brusselator_1d", 5_000),
    _LARGE: ("brusselator_1d", 50_000),
    _GRID: ("brusselator_2d", 128),
}
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Limit:
    """A figure of `case`, over that of `base` if there is one, should be at most `most`."""

    what: str
    key: str
    case: str
    base: str | None
    most: float
    problems = (SCALING,)

    def statement(self) -> tuple[str, str]:
        return self.what, f"at most {self.most:g}"

    def verdict(self, results: Results) -> tuple[str, str]:
        if not results:
            return "", "not measured"
        cases = results[SCALING]
        measured = cases[self.case][self.key] / (cases[self.base][self.key] if self.base else 1)
        return f"{measured:.3g}", "met" if measured <= self.most else "**missed**"


TARGETS = (
    Limit("Time per step, for 10 times the size", "step_seconds", _LARGE, _SMALL, 15),
    Limit("Temporaries, for 10 times the size", "temporary_gigabytes", _LARGE, _SMALL, 15),
    Limit("Compile time, for 10 times the size", "compile_seconds", _LARGE, _SMALL, 1.5),
    Limit("Peak memory of the process in GB, 128 x 128", "peak_gigabytes", _GRID, None, 2),
)


def measure(settings: Settings) -> Results:
    if SCALING not in settings.problems:
        return {}
    cases = {}
    for label, case in _CASES.items():
        log(f"solving {label}")
        # A process for each, so that its peak memory is its own.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cases[label] = pool.apply(_measured, (*case, 1 if label == _GRID else settings.rounds))
    return {SCALING: cases}


def describe(results: Results) -> str:
    note = (
        f"The Brusselators by `BDF` with their patterns, in float64 at tolerance {_TOLERANCE}. "
        "Compile time includes tracing and the analysis of the pattern."
    )
    rows = (
        [
            label,
            str(case["steps"]),
            duration_cell(case["step_seconds"]),
            duration_cell(case["compile_seconds"]),
            f"{1e3 * case['temporary_gigabytes']:.1f} MB",
            f"{1e3 * case['peak_gigabytes']:.0f} MB",
        ]
        for label, case in results[SCALING].items()
    )
    header = ["Problem", "Steps", "Time per step", "Compile time", "Temporaries", "Whole process"]
    return f"{note}\n\n{table(header, rows)}"


def plot(results: Results, folder: Path) -> None:
    """Three rows need no picture."""


def _measured(name: str, points: int, rounds: int) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    problem, kept = resized(name, points), {}
    pattern = isocline.find_sparsity(problem.f, problem.t0, problem.y0, problem.args, samples=1)

    def solve(y0: jax.Array) -> isocline.Solution:
        options = dict(solver=isocline.BDF(), rtol=_TOLERANCE, atol=_TOLERANCE, throw=False)
        ts = [problem.t0, problem.t1]
        return isocline.solve(problem.f, y0, ts, problem.args, jac_sparsity=pattern, **options)

    def compile_it() -> None:
        kept["program"] = jax.jit(solve).lower(problem.y0).compile()

    def run_it() -> None:
        kept["solution"] = jax.block_until_ready(kept["program"](problem.y0))

    compile_seconds, (seconds,) = (
        timing.seconds_for(compile_it),
        timing.best_times([run_it], rounds),
    )
    steps = int(kept["solution"].check().stats["num_steps"])
    return {
        "steps": steps,
        "step_seconds": seconds / steps,
        "compile_seconds": compile_seconds,
        "temporary_gigabytes": kept["program"].memory_analysis().temp_size_in_bytes / 1e9,
        "peak_gigabytes": peak_bytes() / 1e9,
    }


def peak_bytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # there `ru_maxrss` is inherited from the parent
        return 1024 * float(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
