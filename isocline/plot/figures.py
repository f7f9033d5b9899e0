"""Where to draw. Only this file needs matplotlib, and only for a new figure."""

from typing import Any

Axes = Any


def axes_or_new(ax: Axes) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot  # pyright: ignore[reportMissingImports]
    except ImportError:
        raise ImportError('Plots need matplotlib: `pip install "isocline[plot]"`.') from None
    return pyplot.subplots(layout="constrained")[1]
