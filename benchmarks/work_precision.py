"""The work-precision suite: time against achieved error, and the time to an error of 1e-6."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
import numpy as np

from . import plots, timing
from .problems import PROBLEMS, Problem, reference_error
from .report import Results, Target, duration_cell, log, ratio_table
from .settings import STIFF_TARGET_PROBLEMS, Settings
from .solvers import JAX_LIBRARIES, Run, Runner, empty_jax_call

TITLE = "Time to an error of 1e-6"
TARGET_ERROR = 1e-6
TOLERANCES = np.logspace(-2, -14, 37).tolist()  # three to a decade
FIT_DECADES = 1.0
MIN_FIT_POINTS = 5
SLOWEST_SECONDS = 0.3  # a sweep ends after a solve that takes longer, once past the target
SWEEP_SECONDS = 30.0  # and ends regardless after this long
MAX_FAILURES = 4  # or after this many failures at tolerances below the target
CHEAP_SECONDS = 0.02  # a quicker run gets every round, even if it is far from the target

# Older XLA fuses less of a loop into one kernel.
_STIFF_SPEED_UP = 50 if jax.__version_info__ >= (0, 11) else 15
_TUNED_DIFFRAX = ("Diffrax Kvaerno5", "Diffrax Kvaerno5+PI")
TARGETS = (
    Target(STIFF_TARGET_PROBLEMS, "Isocline Rodas5P", ("Diffrax Kvaerno5",), _STIFF_SPEED_UP),
    Target(STIFF_TARGET_PROBLEMS, "Isocline Rodas5P", _TUNED_DIFFRAX, _STIFF_SPEED_UP),
    Target(STIFF_TARGET_PROBLEMS, "Isocline Rodas5P", ("pydiffsol BDF", "pydiffsol ESDIRK34"), 1),
    Target(STIFF_TARGET_PROBLEMS, "Isocline Kvaerno5", ("Diffrax Kvaerno5",), 5),
    Target(("lotka_volterra", "lorenz"), "Isocline Tsit5", ("Diffrax Tsit5",), 2.5),
)


@dataclass
class Point:
    rtol: float
    error: float
    seconds: float


def measure(settings: Settings) -> Results:
    """Sweep each solver's tolerance to learn the errors, then time the sweeps together."""
    sweeps, jax_labels = {}, {}
    for problem, solver in settings.cases():
        log(f"sweeping {problem.name} with {solver.label}")
        smallest_error = 1e-9 if settings.whole_curves else TARGET_ERROR / 10**FIT_DECADES
        sweeps[problem.name, solver.label] = _sweep(
            solver.prepare(problem), problem, smallest_error
        )
        if solver.library in JAX_LIBRARIES:
            jax_labels.setdefault(problem.name, []).append(solver.label)

    thorough, others = [], []
    for sweep in sweeps.values():
        near = _near_target([point for point, _ in sweep])
        for point, run in sweep:
            cheap = settings.whole_curves and point.seconds < CHEAP_SECONDS
            (thorough if point in near or cheap else others).append((point, run))
    # The other points only shape the plotted curves, and are the most costly.
    other_rounds = max(1, settings.rounds // 3) if settings.whole_curves else 0
    for group, rounds in ((thorough, settings.rounds), (others, other_rounds)):
        if rounds:
            log(f"timing {len(group)} solves in {rounds} rounds")
            times = timing.best_times([run.call for _, run in group], rounds)
            for (point, _), seconds in zip(group, times):
                point.seconds = seconds

    results: Results = {}
    for (name, label), sweep in sweeps.items():
        points = [point for point, _ in sweep]
        timed = points if other_rounds else _near_target(points)
        results.setdefault(name, {})[label] = {
            "seconds": time_to_target(points),
            "points": [asdict(point) for point in points if point in timed],
        }
    # Reported beside the times and never subtracted, since a user pays it too.
    empty_calls = [empty_jax_call(PROBLEMS[name]) for name in jax_labels]
    for name, seconds in zip(jax_labels, timing.best_times(empty_calls, settings.rounds)):
        for label in jax_labels[name]:
            results[name][label]["empty_call_seconds"] = seconds
    return results


def time_to_target(points: Sequence[Point]) -> float | None:
    """The time to reach `TARGET_ERROR`, or None if no run reached it.

    Error is not monotone in tolerance, so no single run decides. A line of log time against log
    error goes through the runs within a factor of ten of the target (the five nearest, if those
    are fewer), and is read at the target. Its slope is the median over pairs of runs and its
    height the median over runs (Theil-Sen), so a lucky or disturbed run hardly moves it. The
    line is never read beyond the errors that it was fitted to.
    """
    if not any(point.error <= TARGET_ERROR for point in points):
        return None
    near = _near_target(points)
    decades = np.log10([point.error / TARGET_ERROR for point in near])
    log_times = np.log10([point.seconds for point in near])
    rise, run = log_times[:, None] - log_times, decades[:, None] - decades
    slope = np.median(rise[run > 0] / run[run > 0]) if np.any(run > 0) else 0.0
    height = np.median(log_times - slope * decades)
    return float(10 ** (height + slope * np.clip(0.0, decades.min(), decades.max())))


def describe(results: Results) -> str:
    tables = [
        ratio_table(
            {name: row for name, row in results.items() if PROBLEMS[name].stiff == stiff}, baseline
        )
        for stiff, baseline in ((True, "Isocline Rodas5P"), (False, "Isocline Tsit5"))
    ]
    note = (
        "Float64, saving at six times, without set-up or compilation. Each time is read from a "
        "robust log-log fit to the runs whose errors lie near 1e-6. Step controllers have "
        "their default gains, except that +PI stands for `pcoeff=0.4, icoeff=0.3`. "
        "Diffrax is given `dt0=1e-8` on vanderpol, where it fails with `dt0=None`. "
        "'Not reached' means that each tolerance tried gave a failure or a larger error."
    )
    return "\n\n".join(filter(None, [note, *tables, _describe_floors(results)]))


def plot(results: Results, folder: Path) -> None:
    plots.work_precision(results, TARGET_ERROR, folder / "work_precision.png")


def _describe_floors(results: Results) -> str:
    floors = {
        name: f"{name} {duration_cell(result['empty_call_seconds'])}"
        for name, row in results.items()
        for result in row.values()
        if "empty_call_seconds" in result
    }
    if not floors:
        return ""
    return (
        "Every Isocline and Diffrax time includes the cost of calling a jitted function. An empty "
        f"one with the same arguments and outputs takes: {', '.join(floors.values())}."
    )


def _near_target(points: Sequence[Point]) -> list[Point]:
    def distance(point: Point) -> float:
        return abs(math.log10(point.error / TARGET_ERROR))

    within = sum(distance(point) <= FIT_DECADES for point in points)
    ranked = sorted(points, key=distance)
    near = ranked[: max(within, MIN_FIT_POINTS)]
    # Where the error jumps over the target, the fit needs a run from the far side too.
    sides = {point.error <= TARGET_ERROR for point in near}
    return near + [point for point in ranked if (point.error <= TARGET_ERROR) not in sides][:1]


def _sweep(runner: Runner, problem: Problem, smallest_error: float) -> list[tuple[Point, Run]]:
    """The successful runs, tightening the tolerance until two in a row beat `smallest_error`."""
    sweep: list[tuple[Point, Run]] = []
    deadline = time.perf_counter() + SWEEP_SECONDS
    failures, resume_below = 0, math.inf
    for rtol in TOLERANCES:
        if rtol > resume_below:
            continue
        run = runner(rtol)
        start = time.perf_counter()
        if start > deadline or failures == MAX_FAILURES:
            log(f"  giving up at rtol={rtol:.0e}")
            break
        ys = run.states()
        seconds = time.perf_counter() - start
        if ys is None:
            failures += rtol < TARGET_ERROR
            # A failure can use up the whole step limit, so move on by a decade.
            resume_below = rtol / 9 if seconds > SLOWEST_SECONDS else math.inf
            continue
        if not 0 < (error := reference_error(problem, ys)) < 1:
            continue
        sweep.append((Point(rtol, error, seconds), run))
        enough = TARGET_ERROR / 10**FIT_DECADES if seconds > SLOWEST_SECONDS else smallest_error
        if len(sweep) >= MIN_FIT_POINTS and all(point.error < enough for point, _ in sweep[-2:]):
            break
    return sweep
