"""Figures."""

import math
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from .problems import PROBLEMS
from .report import Results

# Told apart with any common form of colour blindness.
_COLOURS = {"Isocline": "#0072B2", "Diffrax": "#D55E00", "pydiffsol": "#009E73", "SciPy": "#777777"}
_SECOND_METHODS = ("Vern9", "Dopri8", "Kvaerno5+PI", "ESDIRK34")
_BESIDE_PEERS = {True: ("Rodas5P",), False: ("Tsit5", "Vern9")}
_METHOD_STYLES = {
    "Isocline Rodas5P": ("#0072B2", ".-"),
    "Isocline Rodas4P": ("#56B4E9", ".--"),
    "Isocline Radau5": ("#009E73", ".-"),
    "Isocline BDF": ("#CC79A7", ".-"),
    "Isocline Kvaerno5": ("#E69F00", ".-"),
    "Isocline KenCarp4": ("#E69F00", ".--"),
    "Isocline Auto": ("#000000", ".:"),
    "Isocline Tsit5": ("#777777", ".-"),
    "Isocline Vern9": ("#777777", ".--"),
    "Isocline BDF+GMRES": ("#CC79A7", ".--"),
    "SciPy BDF": ("#777777", ".-"),
    "pydiffsol BDF": ("#009E73", ".-"),
    "Diffrax Kvaerno5": ("#D55E00", ".-"),
    "Diffrax Kvaerno5+PI": ("#D55E00", ".--"),
    "JiTCDDE": ("#D55E00", ".-"),
}


def work_precision(results: Results, target_error: float, path: Path) -> None:
    """Isocline's first choices beside the other libraries."""

    def style(name: str, label: str) -> tuple[str, str] | None:
        library, method = label.split()
        if library == "Isocline" and method not in _BESIDE_PEERS[PROBLEMS[name].stiff]:
            return None
        return _COLOURS[library], ".--" if method in _SECOND_METHODS else ".-"

    odes = {name: row for name, row in results.items() if PROBLEMS[name].mass is None}
    _curves(odes, style, target_error, path)


def methods(results: Results, target_error: float, path: Path) -> None:
    """Every method, each in its own colour."""
    _curves(results, lambda _, label: _METHOD_STYLES[label], target_error, path)


def _curves(results: Results, style: Callable, target_error: float, path: Path) -> None:
    """A panel of time against error for each problem, with the stiff ones first."""
    names = sorted(results, key=lambda name: name in PROBLEMS and not PROBLEMS[name].stiff)
    if not names:
        return
    rows = math.ceil(len(names) / 4)
    columns = math.ceil(len(names) / rows)
    figure, lines = Figure(figsize=(11, 2.6 * rows + 0.8), layout="constrained"), {}
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log")
        for label, result in results[name].items():
            # In order of error, since a curve in order of tolerance doubles back on itself.
            points = sorted((point["error"], 1e3 * point["seconds"]) for point in result["points"])
            points = [point for point in points if 1e-10 <= point[0] <= 1e-2]
            if points and (chosen := style(name, label)):
                (lines[label],) = axes.plot(
                    *zip(*points), chosen[1], color=chosen[0], linewidth=1.2, markersize=3
                )
        axes.axvline(target_error, color="black", linewidth=0.7, linestyle=":")
        axes.set(title=name, xlabel="Error", xlim=(1e-10, 1e-2))
        axes.set_ylabel("" if index % columns else "Time (ms)")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=7, frameon=False, fontsize=8
    )
    figure.savefig(path, dpi=130)


def bars(results: Results, quantity: str, path: Path, scale: str = "linear") -> None:
    """A group of bars for each problem, one bar for each library."""
    figure = Figure(figsize=(7, 1.2 + 0.45 * len(results)), layout="constrained")
    axes = figure.add_subplot(xlabel=quantity, xscale=scale)
    handles = {}
    for position, row in enumerate(results.values()):
        height = 0.8 / len(row)
        for index, (label, result) in enumerate(row.items()):
            library, _, method = label.partition(" ")
            centre = position - 0.4 + (index + 0.5) * height
            handles[library] = axes.barh(centre, result["seconds"], height, color=_COLOURS[library])
            axes.bar_label(handles[library], [method], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
