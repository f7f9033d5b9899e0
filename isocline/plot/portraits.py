"""The flow in a plane."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..integrate.solution import Solution
from ..system.dtypes import as_state
from ..system.layout import Layout
from ..terms.multi import summed, term_from
from .columns import Component, columns_of, index_of, series_of, states_of
from .figures import Axes, axes_or_new

_GRID = 200


def phase_portrait(
    term: Any,
    solutions: Solution | Sequence[Solution] = (),
    args: Any = None,
    ax: Axes = None,
    *,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    components: tuple[Component, Component] = (0, 1),
    y: PyTree = None,
    t: float = 0.0,
) -> Axes:
    """The flow in the plane of two components, with its nullclines and any `solutions`.

    Args:
        term: An `ODETerm` with no mass matrix, a `MultiTerm`, or a function `f(t, y, args)`.
        solutions: One or several, to draw on top.
        args: Passed on to the vector field.
        ax: Where to draw.
        xlim: The range of the first component; by default around the solutions.
        ylim: That of the second.
        components: The two.
        y: A state, which gives the others their values. By default it is the first solution's
            last, or else an array of two.
        t: The time at which the field is evaluated.
    """
    term = term_from(term, "term")
    if getattr(term, "mass_matrix", None) is not None:
        raise ValueError("`term` has a mass matrix, so its field is not the flow. Solve for `y'`.")
    solutions = [solutions] if isinstance(solutions, Solution) else list(solutions)
    curves = [series_of(solution) for solution in solutions]
    if y is None:
        y = (
            jax.tree.map(lambda leaf: leaf[-1], states_of(solutions[0])[1])
            if curves
            else np.zeros(2)
        )
    y = as_state(y, [], "y")
    layout = Layout.of(y)
    if layout.complex_entries.size:
        raise ValueError("`y` is complex. Give the model its real and imaginary parts instead.")
    names = columns_of(jax.tree.map(lambda leaf: leaf[None], y))[0]
    pair = [index_of(component, names) for component in components]
    if not curves and (xlim is None or ylim is None):
        raise ValueError("With no `solutions` to take the range from, give `xlim` and `ylim`.")
    limits = [
        _around(np.concatenate([columns[:, i] for *_, columns in curves]))
        if given is None
        else given
        for i, given in zip(pair, (xlim, ylim))
    ]

    def flow(point: jax.Array) -> jax.Array:
        state = layout.unflatten(layout.flatten(y).at[np.array(pair)].set(point))
        return layout.flatten(summed(term, layout.entries).vf(t, state, args))[np.array(pair)]

    grid = np.meshgrid(*(np.linspace(*limit, _GRID) for limit in limits))
    slopes = jax.vmap(jax.vmap(flow))(jnp.asarray(np.stack(grid, axis=-1), layout.dtype))
    slopes = np.ma.masked_invalid(np.moveaxis(np.asarray(slopes), -1, 0))
    ax = axes_or_new(ax)
    ax.streamplot(*grid, *slopes, color="0.75", linewidth=0.7, arrowsize=0.8)
    for i, slope, colour in zip(pair, slopes, ("C1", "C2")):
        if slope.min() < 0 < slope.max():
            ax.contour(*grid, _without_poles(slope), [0], colors=colour, linestyles="dashed")
            ax.plot([], [], "--", color=colour, label=f"{names[i]}′ = 0")
    for *_, columns in curves:
        ax.plot(*columns[:, pair].T, "o-", color="C0", markevery=[0])
    ax.set(xlim=limits[0], ylim=limits[1], xlabel=names[pair[0]], ylabel=names[pair[1]])
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", framealpha=0.9)
    return ax


def _without_poles(values: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """Masks the changes of sign at which the size peaks."""
    is_pole = np.zeros(values.shape, bool)
    for grid, mask in (values.filled(np.nan), is_pole), (values.filled(np.nan).T, is_pole.T):
        a, b, c, d = grid[:-3], grid[1:-2], grid[2:-1], grid[3:]
        peaks = (np.sign(b) != np.sign(c)) & (np.abs(b) > np.abs(a)) & (np.abs(c) > np.abs(d))
        mask[1:-2] |= peaks
        mask[2:-1] |= peaks
    return np.ma.masked_where(is_pole, values)


def _around(values: np.ndarray) -> tuple[float, float]:
    low, high = np.nanmin(values), np.nanmax(values)
    margin = 0.2 * (high - low) or 0.2 * abs(high) or 1
    return low - margin, high + margin
