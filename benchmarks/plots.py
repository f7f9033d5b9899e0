"""Figures. A colour stands for a library, and a line style for each of its methods."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from .problems import PROBLEMS
from .report import Results

# Told apart with any common form of colour blindness.
_COLOURS = {"Isocline": "#0072B2", "Diffrax": "#D55E00", "pydiffsol": "#009E73", "SciPy": "#777777"}
_SECOND_METHODS = ("Rodas4P", "Vern9", "Dopri8", "Kvaerno5+PI", "ESDIRK34")
_OTHER_STYLES = {"Isocline Radau5": ".-.", "Isocline Kvaerno5": ".:"}


def work_precision(results: Results, target_error: float, path: Path) -> None:
    """A panel for each problem, in one block of stiff problems and one of the others."""
    blocks = {
        title: names
        for title, stiff in (("Stiff problems", True), ("Non-stiff problems", False))
        if (names := [name for name in results if PROBLEMS[name].stiff == stiff])
    }
    rows = [math.ceil(len(names) / 4) for names in blocks.values()]
    heights = [2.6 * count + 0.7 for count in rows]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(blocks), 1, height_ratios=heights, squeeze=False)
    for part, count, (title, names) in zip(parts.flat, rows, blocks.items()):
        part.suptitle(title, fontweight="bold")
        columns = math.ceil(len(names) / count)
        lines = {}
        for index, name in enumerate(names):
            axes = part.add_subplot(count, columns, index + 1, xscale="log", yscale="log")
            for label, result in results[name].items():
                library, method = label.split()
                # In order of error, since a curve in order of tolerance doubles back on itself.
                points = sorted(result["points"], key=lambda point: point["error"])
                points = [point for point in points if 1e-10 <= point["error"] <= 1e-2]
                (lines[label],) = axes.plot(
                    [point["error"] for point in points],
                    [1e3 * point["seconds"] for point in points],
                    _OTHER_STYLES.get(label, ".--" if method in _SECOND_METHODS else ".-"),
                    color=_COLOURS[library],
                    linewidth=1.2,
                    markersize=3,
                )
            axes.axvline(target_error, color="black", linewidth=0.7, linestyle=":")
            axes.set(title=name, xlabel="Error", xlim=(1e-10, 1e-2))
            axes.set_ylabel("" if index % columns else "Time (ms)")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        part.legend(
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
            library, method = label.split()
            centre = position - 0.4 + (index + 0.5) * height
            handles[library] = axes.barh(centre, result["seconds"], height, color=_COLOURS[library])
            axes.bar_label(handles[library], [method], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
