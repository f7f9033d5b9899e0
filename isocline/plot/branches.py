"""Steady states against a parameter."""

import numpy as np

from .._plumbing import require_instance
from ..analysis import Branch
from .columns import Component, columns_of, index_of
from .figures import Axes, axes_or_new


def bifurcation_diagram(
    branch: Branch, component: Component = 0, ax: Axes = None, *, parameter: str = "p"
) -> Axes:
    """One `component` of the steady states against the `parameter`: dashed where unstable."""
    require_instance(branch, "branch", Branch, "analysis.continuation(...)")
    if np.ndim(branch.ps) != 1:
        raise ValueError(
            "`branch` is a batch. Pick one with `jax.tree.map(lambda x: x[i], branch)`."
        )
    is_used = np.isfinite(np.asarray(branch.ps))
    names, columns = columns_of(branch.ys)
    i = index_of(component, names)
    ps, ys, stable = (np.asarray(x)[is_used] for x in (branch.ps, columns[:, i], branch.stable))

    ax = axes_or_new(ax)
    drawn = set(ax.get_legend_handles_labels()[1])

    def draw(x: np.ndarray, y: np.ndarray, style: str, name: str) -> None:
        ax.plot(x, y, style, label=None if name in drawn else name)

    # The two styles meet halfway between points of different stability.
    ps, ys = (
        np.interp(np.arange(2 * len(x) - 1) / 2, np.arange(len(x)), x) if len(x) else x
        for x in (ps, ys)
    )
    for own, style, name in ((stable, "C0-", "stable"), (~stable, "C0--", "unstable")):
        if own.any():
            is_own = np.repeat(own, 2)[:-1] | np.repeat(own, 2)[1:]
            draw(ps, np.where(is_own, ys, np.nan), style, name)
    kinds = (
        (branch.folds, "ko", "fold"),
        (branch.hopfs, "C3s", "Hopf"),
        (branch.branch_points, "C2D", "branch point"),
    )
    for points, style, name in kinds:
        if (is_found := np.isfinite(np.asarray(points.ps))).any():
            draw(
                np.asarray(points.ps)[is_found], columns_of(points.ys)[1][is_found, i], style, name
            )
    ax.set(xlabel=parameter, ylabel=names[i])
    if is_used.any():
        ax.legend()
    return ax
