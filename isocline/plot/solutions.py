"""A solution and its steps against time."""

from collections.abc import Sequence

import numpy as np

from ..integrate.solution import Solution
from .columns import require_one, series_of
from .figures import Axes, axes_or_new

_MOST_IN_LEGEND = 12


def trajectories(
    solution: Solution,
    ax: Axes = None,
    *,
    logx: bool = False,
    logy: bool = False,
    labels: Sequence[str] | None = None,
) -> Axes:
    """Each component against time, from the dense output if there is one. Events are marked.

    Args:
        solution: One solution, not a batch.
        ax: Where to draw.
        logx: Whether the time axis is logarithmic.
        logy: Whether the other one is. Values that are not positive are then left out.
        labels: One for each component. By default they are their places in the pytree.
    """
    ts, names, columns = series_of(solution)
    if labels is not None and len(labels) != len(names):
        raise ValueError(f"`labels` has {len(labels)} entries. Give one for each of {names}.")
    ax = axes_or_new(ax)
    ax.set(xscale="log" if logx else "linear", yscale="log" if logy else "linear", xlabel="t")
    for name, column in zip(names if labels is None else labels, columns.T):
        is_shown = ((ts > 0) | (not logx)) & ((column > 0) | (not logy))
        marker = "o" if len(ts) == 1 else None
        ax.plot(*(np.where(is_shown, x, np.nan) for x in (ts, column)), label=name, marker=marker)
    if solution.event_ts is not None:
        met = np.asarray(solution.event_ts)
        met = met[np.isfinite(met) & ((met > 0) | (not logx))]
        where = ax.get_xaxis_transform()
        ax.plot(
            met, 0 * met, "k|", markersize=12, transform=where, label="events" if len(met) else None
        )
    if len(names) <= _MOST_IN_LEGEND:
        ax.legend()
    return ax


def step_sizes(solution: Solution, ax: Axes = None, *, logx: bool = False) -> Axes:
    """The size of each step against the time at which it began, rejected ones included."""
    require_one(solution)
    if solution.attempts is None:
        raise ValueError("`solution` kept no steps. Solve with `SaveAt(steps=True)` or `dense`.")
    ts, sizes, accepted = map(np.asarray, solution.attempts)
    is_shown = np.isfinite(sizes) & ((ts > 0) | (not logx))
    ax = axes_or_new(ax)
    rejected = np.isfinite(sizes) & ~accepted
    for own, style, name in ((accepted, "C0.-", "accepted"), (rejected, "C3x", "rejected")):
        ax.plot(
            ts[own & is_shown],
            sizes[own & is_shown],
            style,
            label=f"{own.sum()} {name}",
            linewidth=0.8,
            markersize=4,
        )
    ax.set(xscale="log" if logx else "linear", yscale="log", xlabel="t", ylabel="step size")
    ax.legend()
    return ax
