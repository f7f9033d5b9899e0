"""Time against achieved error, and the time to a given error."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from . import timing
from .report import Results, log
from .settings import Settings
from .solvers import Run, Runner

TARGET_ERROR = 1e-6
TOLERANCES = np.logspace(-2, -14, 37).tolist()  # three to a decade
FIT_DECADES = 1.0
MIN_FIT_POINTS = 5
SLOWEST_SECONDS = 0.3  # a sweep ends after a solve that takes longer, once past the target
SWEEP_SECONDS = 90.0  # and ends regardless once its solves have taken this long
MAX_FAILURES = 4  # or after this many failures at tolerances below the target
CHEAP_SECONDS = 0.02  # a quicker run gets every round, even if it is far from the target


class Entrant(NamedTuple):
    problem: str
    label: str
    prepare: Callable[[], Runner]
    error: Callable[[np.ndarray], float]


@dataclass
class Point:
    rtol: float
    error: float
    seconds: float


def race(entrants: Sequence[Entrant], settings: Settings, target: float = TARGET_ERROR) -> Results:
    """Sweep each solver's tolerance to learn the errors, then time the sweeps together."""
    sweeps = {}
    smallest_error = target / 1000 if settings.whole_curves else target / 10**FIT_DECADES
    for name, label, prepare, error in entrants:
        log(f"sweeping {name} with {label}")
        sweeps[name, label] = _sweep(prepare(), error, target, smallest_error)

    thorough, others = [], []
    for sweep in sweeps.values():
        near = _near_target([point for point, _ in sweep], target)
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
        timed = points if other_rounds else _near_target(points, target)
        results.setdefault(name, {})[label] = {
            "seconds": time_to_target(points, target),
            "points": [asdict(point) for point in points if point in timed],
        }
    return results


def time_to_target(points: Sequence[Point], target: float) -> float | None:
    """The time to reach `target`, or None if no run reached it.

    Error is not monotone in tolerance, so no single run decides. A line of log time against log
    error goes through the runs within a factor of ten of the target (the five nearest, if those
    are fewer), and is read at the target. Its slope is the median over pairs of runs and its
    height the median over runs (Theil-Sen), so a lucky or disturbed run hardly moves it. The
    line is never read beyond the errors that it was fitted to.
    """
    if not any(point.error <= target for point in points):
        return None
    near = _near_target(points, target)
    decades = np.log10([point.error / target for point in near])
    log_times = np.log10([point.seconds for point in near])
    rise, run = log_times[:, None] - log_times, decades[:, None] - decades
    slope = np.median(rise[run > 0] / run[run > 0]) if np.any(run > 0) else 0.0
    height = np.median(log_times - slope * decades)
    return float(10 ** (height + slope * np.clip(0.0, decades.min(), decades.max())))


def _near_target(points: Sequence[Point], target: float) -> list[Point]:
    def distance(point: Point) -> float:
        return abs(math.log10(point.error / target))

    within = sum(distance(point) <= FIT_DECADES for point in points)
    ranked = sorted(points, key=distance)
    near = ranked[: max(within, MIN_FIT_POINTS)]
    # Where the error jumps over the target, the fit needs a run from the far side too.
    sides = {point.error <= target for point in near}
    return near + [point for point in ranked if (point.error <= target) not in sides][:1]


def _sweep(
    runner: Runner, error_of: Callable[[np.ndarray], float], target: float, smallest_error: float
) -> list[tuple[Point, Run]]:
    """The successful runs, tightening the tolerance until two in a row beat `smallest_error`."""
    sweep: list[tuple[Point, Run]] = []
    failures, spent, resume_below = 0, 0.0, math.inf
    for rtol in TOLERANCES:
        if rtol > resume_below:
            continue
        run = runner(rtol)
        start = time.perf_counter()
        if spent > SWEEP_SECONDS or failures == MAX_FAILURES:
            log(f"  giving up at rtol={rtol:.0e}")
            break
        ys = run.states()
        seconds = time.perf_counter() - start
        spent += seconds
        if ys is None:
            failures += rtol < target
            # A failure can use up the whole step limit, so move on by a decade.
            resume_below = rtol / 9 if seconds > SLOWEST_SECONDS else math.inf
            continue
        if not 0 < (error := float(error_of(ys))) < 1:
            continue
        sweep.append((Point(rtol, error, seconds), run))
        enough = target / 10**FIT_DECADES if seconds > SLOWEST_SECONDS else smallest_error
        if len(sweep) >= MIN_FIT_POINTS and all(point.error < enough for point, _ in sweep[-2:]):
            break
    return sweep
