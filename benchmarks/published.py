"""The published suite: SBML models against libroadrunner."""

import importlib.metadata
import importlib.util
import statistics
from pathlib import Path
from typing import Any

import isocline

from .report import EveryProblem, Results, Target, duration_cell, log, table
from .sbml import catalogue
from .settings import PUBLISHED, Settings

TITLE = "Published models"
_OURS, _GRADIENT, _BDF, _PEER = "Isocline", "Isocline gradient", "Isocline BDF", "libroadrunner"


def _short(name: str) -> str:
    """A published model goes by its first author."""
    return name.partition("_")[0] if name in catalogue.PUBLISHED else name


_MODELS = tuple(map(_short, catalogue.PUBLISHED))
TARGETS = (
    Target(_MODELS, (_OURS,), (_PEER,), 4),
    EveryProblem(_MODELS, (_OURS,), (_PEER,), 1),
    Target(_MODELS, (_GRADIENT,), (_PEER,), 1 / 4),
)


def measure(settings: Settings) -> Results:
    if PUBLISHED not in settings.problems or "isocline" not in settings.libraries:
        return {}
    if settings.models is None:
        log(
            f"skipping the published models: clone {catalogue.SOURCE} at {catalogue.REVISION}, "
            "and give that folder as --models"
        )
        return {}
    from .sbml.comparison import Comparison  # needs libroadrunner and libsbml

    results: Results = {}
    for entry in settings.models:
        name = _short(entry.name)
        log(f"solving {name} with {_PEER}")
        try:
            comparison = Comparison(entry)
        except (ValueError, RuntimeError) as reason:
            log(f"skipping {name}: {reason}")
            continue
        row = results[name] = {_PEER: comparison.peer(), _OURS: comparison.solve()}
        if settings.only_for is None:
            row[_BDF] = comparison.solve(solver=isocline.BDF())
        if settings.model_gradients:
            log(f"differentiating {name}")
            row[_GRADIENT] = comparison.gradient()
    return results


def select(folder: Path, names: list[str] | None) -> list[catalogue.Entry]:
    """The models in `folder` whose names start with any of `names`, if they can be run."""
    for module, package in (("roadrunner", "libroadrunner"), ("libsbml", "python-libsbml")):
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"--models needs {package}, which the `bench` extra installs")
    entries = catalogue.find(folder)
    for name in names or [""]:
        if not any(entry.name.startswith(name) for entry in entries):
            raise ValueError(f"{folder} holds no model {name}*.xml")
    return [entry for entry in entries if entry.name.startswith(tuple(names or [""]))]


def describe(results: Results) -> str:
    parts = [
        "CPU time to an error of 1e-6 at 21 times, relative to each species' peak, in float64, "
        f"against libroadrunner {importlib.metadata.version(_PEER)}. `model.solve` gets no options "
        "but the tolerances. The speed-up is libroadrunner's time over Isocline's, with losses in "
        "bold. The first call is tracing and compiling, with JAX's caches emptied.",
        _solve_table(results),
    ]
    if _BDF in next(iter(results.values())):
        note = (
            "The same with `solver=BDF()`, and in brackets over the default solver's time. The "
            "errors are those at rtol 1e-6."
        )
        parts += [note, _bdf_table(results)]
    if _GRADIENT in next(iter(results.values())):
        note = (
            "The gradient of a sum of squares in the logarithms of all parameters, at rtol 1e-6, "
            "and in brackets over one solve by libroadrunner. Its error is against that solver's "
            "fourth-order differences in three directions, relative to its norm."
        )
        parts += [note, _gradient_table(results)]
    return "\n\n".join(parts)


def plot(results: Results, folder: Path) -> None:
    """Six rows need no picture."""


def _solve_table(results: Results) -> str:
    def cells(row: dict[str, dict[str, Any]]) -> list[str]:
        times = [_time_cell(row[side]["seconds"]) for side in (_PEER, _OURS)]
        speed_up = _speed_up(row, _OURS, _PEER)
        ratio = "" if "not reached" in times else f"{speed_up:.3g}×"
        first_call = duration_cell(row[_OURS]["first_call_seconds"])
        return [*times, f"**{ratio}**" if ratio and speed_up < 1 else ratio, first_call]

    rows = [
        [name, str(row[_OURS]["species"]), duration_cell(row[_OURS]["load_seconds"]), *cells(row)]
        for name, row in results.items()
    ]
    rows.append(["Geometric mean", "", "", *cells(_means(results, _OURS))])
    header = ["Model", "Species", "Loading", _PEER, "Isocline", "Speed-up", "First call"]
    losses = [name for name, row in results.items() if _speed_up(row, _OURS, _PEER) < 1]
    return f"{table(header, rows)}\n\nSlower on: {', '.join(losses) or 'none'}."


def _bdf_table(results: Results) -> str:
    rows = (
        [
            name,
            _time_cell(row[_BDF]["seconds"], row[_OURS]["seconds"]),
            *(_error_cell(row[side]["error"]) for side in (_BDF, _OURS)),
        ]
        for name, row in results.items()
    )
    return table(["Model", "BDF", "Its error", "The default's error"], rows)


def _gradient_table(results: Results) -> str:
    rows = (
        [
            name,
            _time_cell(row[_GRADIENT]["seconds"], row[_PEER]["seconds"]),
            duration_cell(row[_GRADIENT]["first_call_seconds"]),
            _error_cell(row[_GRADIENT].get("error")),
        ]
        for name, row in [*results.items(), ("Geometric mean", _means(results, _GRADIENT))]
    )
    return table(["Model", "Gradient", "First call", "Error"], rows)


def _means(results: Results, label: str) -> dict[str, dict[str, Any]]:
    """A row of geometric means. One model out of reach puts its side's mean out of reach."""

    def mean(side: str, key: str) -> float | None:
        values = [row[side][key] for row in results.values()]
        return None if None in values else statistics.geometric_mean(values)

    return {
        _PEER: {"seconds": mean(_PEER, "seconds")},
        label: {key: mean(label, key) for key in ("seconds", "first_call_seconds")},
    }


def _speed_up(row: dict[str, dict[str, Any]], ours: str, peer: str) -> float:
    if row[ours]["seconds"] is None:
        return 0.0
    return (row[peer]["seconds"] or float("inf")) / row[ours]["seconds"]


def _error_cell(error: float | None) -> str:
    return "" if error is None else f"{error:.0e}"


def _time_cell(seconds: float | None, base: float | None = None) -> str:
    return "not reached" if seconds is None else duration_cell(seconds, base)
