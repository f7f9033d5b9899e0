"""Markdown tables of results, targets and the machine that they were measured on."""

import importlib.metadata
import math
import os
import platform
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# results[problem][solver label] holds "seconds" (None if out of reach) and a suite's own details.
Results = dict[str, dict[str, dict[str, Any]]]


@dataclass(frozen=True)
class Target:
    """`ours` should be `speed_up` times as fast as `peers`, as a geometric mean over `problems`.

    On each problem, the fastest that ran of each side counts.
    """

    problems: tuple[str, ...]
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    speed_up: float

    def statement(self) -> tuple[str, str]:
        """The solvers, and what is asked of them."""
        return " against ".join(
            map(" or ".join, (self.ours, self.peers))
        ), f"{_digits(self.speed_up)}×"

    def verdict(self, results: Results) -> tuple[str, str]:
        """The measured speed-up, and whether it is enough."""
        ours, peer = (
            [_fastest(results.get(name, {}), side) for name in self.problems]
            for side in (self.ours, self.peers)
        )
        if any(map(math.isnan, ours + peer)):
            return "", "not measured"
        if math.inf in ours:
            return "Isocline fell short", "**missed**"
        if math.inf in peer:
            return "the peer fell short", "no comparison"
        measured = statistics.geometric_mean(peer) / statistics.geometric_mean(ours)
        return f"{_digits(measured)}×", "met" if measured >= self.speed_up else "**missed**"


@dataclass(frozen=True)
class EveryProblem(Target):
    """A target that holds for each problem alone, and so is judged on the worst."""

    def statement(self) -> tuple[str, str]:
        solvers, asked = super().statement()
        return solvers, f"{asked} on each"

    def verdict(self, results: Results) -> tuple[str, str]:
        if (whole := super().verdict(results))[1] == "not measured":
            return whole

        def slowdown(name: str) -> float:
            return _fastest(results[name], self.ours) / _fastest(results[name], self.peers)

        worst = max(self.problems, key=slowdown)
        measured, verdict = Target((worst,), self.ours, self.peers, self.speed_up).verdict(results)
        return f"{measured} on {worst}", verdict


@dataclass(frozen=True)
class MemoryTarget:
    """`ours` should need less than `megabytes` of temporaries on `problem`."""

    problem: str
    ours: str
    megabytes: float
    peers: tuple[str, ...] = ()

    @property
    def problems(self) -> tuple[str, ...]:
        return (self.problem,)

    def statement(self) -> tuple[str, str]:
        return f"{self.ours}, temporaries", f"under {self.megabytes:g} MB"

    def verdict(self, results: Results) -> tuple[str, str]:
        try:
            measured = results[self.problem][self.ours]["temporary_bytes"] / 1e6
        except KeyError:
            return "", "not measured"
        return f"{_digits(measured)} MB", "met" if measured < self.megabytes else "**missed**"


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def environment(libraries: Sequence[str]) -> dict[str, str]:
    facts = {"CPU": f"{_cpu_model()}, {os.cpu_count()} cores", "Python": platform.python_version()}
    for package in ("jax", "numpy", *libraries):
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "from source"
    return facts


def duration_cell(seconds: float, base: float | None = None) -> str:
    """A time, with its ratio to `base` if there is one."""
    duration = f"{_digits(seconds)} s" if seconds >= 1 else f"{_digits(1e3 * seconds)} ms"
    return f"{duration} ({_digits(seconds / base)}×)" if base else duration


def ratio_table(results: Results, baseline: str) -> str:
    """A row for each problem, with each time and its ratio to the time of `baseline`."""
    if not results:
        return ""
    labels = list(dict.fromkeys(label for row in results.values() for label in row))

    def cell(row: dict[str, dict[str, Any]], label: str) -> str:
        if label not in row:
            return "not run"
        seconds, base = row[label]["seconds"], row.get(baseline, {}).get("seconds")
        if seconds is None:
            return "not reached"
        return duration_cell(seconds, None if label == baseline else base)

    rows = ([name, *(cell(row, label) for label in labels)] for name, row in results.items())
    return table(["Problem", *labels], rows)


def target_table(targets: Iterable[tuple[str, Target | MemoryTarget, Results]]) -> str:
    """A row for each `(what is measured, target, results)`."""
    rows = (
        [
            title,
            ", ".join(target.problems),
            *target.statement(),
            *target.verdict(results),
        ]
        for title, target, results in targets
    )
    return table(["Measure", "Problems", "Solvers", "Target", "Measured", "Verdict"], rows)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _fastest(row: dict[str, dict[str, Any]], labels: Sequence[str]) -> float:
    """Infinite if none of `labels` reached the error, and NaN if none ran."""
    times = (row[label]["seconds"] or math.inf for label in labels if label in row)
    return min(times, default=math.nan)


def _digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
