"""Pictures of solutions and analyses. They need matplotlib: `pip install "isocline[plot]"`.

Each function draws on the axes `ax`, or on a new figure's, and returns them. A component of the
state is given by its index among the flattened leaves, or by its label, such as `"prey"`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ._plumbing import require_instance
from .analysis import Branch, stability_function
from .integrate.solution import Solution
from .solvers.base import AbstractSolver
from .solvers.layout import Layout
from .solvers.multi_term import require_terms, summed
from .solvers.states import as_state
from .solvers.terms import ODETerm

__all__ = ["bifurcation_diagram", "eigenvalues", "phase_portrait", "step_sizes", "trajectories"]

Axes = Any
Component = int | str

_MOST_IN_LEGEND = 12
_POINTS_PER_STEP, _MOST_POINTS = 8, 20_000
_GRID = 200
_NOISE_SHARE = 1e-14  # of the largest eigenvalue
_LOG_SPREAD = 30  # values this far apart get a logarithmic axis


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
    ts, names, columns = _series(solution)
    if labels is not None and len(labels) != len(names):
        raise ValueError(f"`labels` has {len(labels)} entries. Give one for each of {names}.")
    ax = _axes(ax)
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
    term = ODETerm(term) if callable(term) else term
    require_terms(term)
    if getattr(term, "mass_matrix", None) is not None:
        raise ValueError("`term` has a mass matrix, so its field is not the flow. Solve for `y'`.")
    solutions = [solutions] if isinstance(solutions, Solution) else list(solutions)
    curves = [_series(solution) for solution in solutions]
    if y is None:
        y = jax.tree.map(lambda leaf: leaf[-1], _states(solutions[0])[1]) if curves else np.zeros(2)
    y = as_state(y, [])
    layout = Layout.of(y)
    if layout.complex_entries.size:
        raise ValueError("`y` is complex. Give the model its real and imaginary parts instead.")
    names = _columns(jax.tree.map(lambda leaf: leaf[None], y))[0]
    pair = [_index(component, names) for component in components]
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
    ax = _axes(ax)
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


def step_sizes(solution: Solution, ax: Axes = None, *, logx: bool = False) -> Axes:
    """The size of each step against the time at which it began, rejected ones included."""
    _require_one(solution)
    if solution.attempts is None:
        raise ValueError("`solution` kept no steps. Solve with `SaveAt(steps=True)` or `dense`.")
    ts, sizes, accepted = map(np.asarray, solution.attempts)
    is_shown = np.isfinite(sizes) & ((ts > 0) | (not logx))
    ax = _axes(ax)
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


def eigenvalues(
    values: Any, solver: AbstractSolver | None = None, step: ArrayLike = 1.0, ax: Axes = None
) -> Axes:
    """Eigenvalues times a `step`, over the region in which `solver` is stable.

    Args:
        values: An array, or a result of `isocline.analysis` that has `.eigenvalues`.
        solver: A one-step method. Without one, the left half-plane is shaded.
        step: The size of the step; or for a series of spectra, one size for each.
        ax: Where to draw.
    """
    values, step = np.asarray(getattr(values, "eigenvalues", values), complex), np.asarray(step)
    with np.errstate(invalid="ignore"):
        z = (values * step.reshape(step.shape + (1,) * (values.ndim - step.ndim))).ravel()
    z = z[np.isfinite(z)]
    noise = _NOISE_SHARE * np.abs(z).max(initial=0)
    growth = jnp.exp if solver is None else stability_function(solver)
    # Room for an explicit method's whole region.
    reach = 0 if solver is None else 1.15 * (solver.stability_limit or 6)
    height = max(reach, 1.15 * np.abs(z.imag).max(initial=0))
    left, right = (
        min(-reach, 1.15 * z.real.min(initial=0)),
        max(reach / 2, 1.15 * z.real.max(initial=0)),
    )
    unit = reach or np.abs(z[np.abs(z) > noise]).min(initial=max(-left, right, height) or 1)
    right, left, height = max(right, unit / 2), min(left, -unit), max(height, unit)

    ax, axes = _axes(ax), []
    for set_scale, low, high in ((ax.set_xscale, left, right), (ax.set_yscale, -height, height)):
        if max(-low, high) > _LOG_SPREAD * unit:
            low, high = 2 * low, 2 * high
            set_scale("symlog", linthresh=10 ** np.ceil(np.log10(unit)), linscale=2)
        axes.append(
            unit * np.sinh(np.linspace(np.arcsinh(low / unit), np.arcsinh(high / unit), 2 * _GRID))
        )
    x, y = np.meshgrid(*axes)
    excess = (
        x
        if solver is None
        else np.nan_to_num(np.minimum(np.abs(np.asarray(growth(x + 1j * y))), 2), nan=2) - 1
    )
    ax.contourf(x, y, excess, [min(excess.min(), -1) - 1, 0], colors="C0", alpha=0.2)
    ax.contour(x, y, excess, [0], colors="C0", linewidths=1)
    ax.fill(
        [],
        [],
        "C0",
        alpha=0.2,
        label="decaying" if solver is None else f"{_name(solver)} is stable",
    )
    is_outside = z.real > noise if solver is None else np.abs(np.asarray(growth(z))) > 1 + 1e-6
    for own, style, name in (
        (~is_outside, "k.", "damped or neutral"),
        (is_outside, "C3x", "amplified"),
    ):
        if own.any():
            ax.plot(z[own].real, z[own].imag, style, label=name)
    if ax.get_xscale() == "symlog":
        ax.xaxis.get_major_locator().set_params(numticks=6)
    ax.axhline(0, color="0.6", linewidth=0.5)
    ax.axvline(0, color="0.6", linewidth=0.5)
    symbol = "λ" if solver is None and np.all(step == 1) else "hλ"
    ax.set(
        xlim=axes[0][[0, -1]], ylim=axes[1][[0, -1]], xlabel=f"Re {symbol}", ylabel=f"Im {symbol}"
    )
    ax.legend(loc="upper left")
    return ax


def bifurcation_diagram(
    branch: Branch, component: Component = 0, ax: Axes = None, *, parameter: str = "p"
) -> Axes:
    """One `component` of the steady states against the `parameter`: dashed where unstable."""
    require_instance(branch, "branch", Branch, "analysis.continuation(...)")
    if np.ndim(branch.ps) != 1:
        raise ValueError(
            "`branch` is a batch. Pick one with `jax.tree.map(lambda x: x[i], branch)`."
        )
    is_used = np.isfinite(branch.ps)
    names, columns = _columns(branch.ys)
    i = _index(component, names)
    ps, ys, stable = (np.asarray(x)[is_used] for x in (branch.ps, columns[:, i], branch.stable))

    ax = _axes(ax)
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
        if (is_found := np.isfinite(points.ps)).any():
            draw(np.asarray(points.ps)[is_found], _columns(points.ys)[1][is_found, i], style, name)
    ax.set(xlabel=parameter, ylabel=names[i])
    if is_used.any():
        ax.legend()
    return ax


def _axes(ax: Axes) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot  # pyright: ignore[reportMissingImports]
    except ImportError:
        raise ImportError('Plots need matplotlib: `pip install "isocline[plot]"`.') from None
    return pyplot.subplots(layout="constrained")[1]


def _name(solver: AbstractSolver) -> str:
    name = type(solver).__name__
    return "The method" if name.startswith("_") else name


def _require_one(solution: Solution) -> None:
    require_instance(solution, "solution", Solution, "solve(...)")
    if np.ndim(solution.t0):
        raise ValueError(
            "`solution` is a batch. Pick one with `jax.tree.map(lambda x: x[i], solution)`."
        )


def _states(solution: Solution) -> tuple[np.ndarray, PyTree]:
    """The times and values to draw."""
    _require_one(solution)
    if solution.interpolation is None:
        if not isinstance(solution.ts, jax.Array | np.ndarray):
            raise ValueError("`solution` must hold one series. Solve with no `subs`, or `dense`.")
        is_used = np.isfinite(solution.ts)
        return np.asarray(solution.ts)[is_used], jax.tree.map(
            lambda x: np.asarray(x)[is_used], solution.ys
        )
    ends = np.asarray(solution.interpolation.ts)
    ends = ends[np.isfinite(ends)]
    shares = np.linspace(0, 1, int(np.clip(_MOST_POINTS // len(ends), 2, _POINTS_PER_STEP)))
    ts = np.append(ends[:-1, None] * (1 - shares) + ends[1:, None] * shares, ends[-1]).astype(
        ends.dtype
    )
    # Each step starts after any effect and ends before the next.
    is_start = np.arange(len(ts)) % len(shares) == 0
    sides = (solution.evaluate(ts, left=left) for left in (False, True))
    return ts, jax.tree.map(lambda a, b: np.where(is_start, a.T, b.T).T, *sides)


def _series(solution: Solution) -> tuple[np.ndarray, list[str], np.ndarray]:
    ts, ys = _states(solution)
    return ts, *_columns(ys)


def _columns(series: PyTree) -> tuple[list[str], np.ndarray]:
    """A label and a real column for each component of a pytree with a leading axis."""
    names, columns = [], []
    for path, leaf in jax.tree.leaves_with_path(series):
        leaf, stem = np.asarray(leaf), jax.tree_util.keystr(path, simple=True, separator=".")
        stem = "y" + jax.tree_util.keystr(path) if not stem or stem[0].isdigit() else stem
        for index in np.ndindex(leaf.shape[1:]):
            name, column = stem + (str(list(index)) if index else ""), leaf[:, *index]
            is_complex = np.iscomplexobj(column)
            names += [f"Re {name}", f"Im {name}"] if is_complex else [name]
            columns += [column.real, column.imag] if is_complex else [column]
    return names, np.stack(columns, axis=1).astype(float)


def _index(component: Component, names: list[str]) -> int:
    if component in names:
        return names.index(str(component))
    if isinstance(component, int) and -len(names) <= component < len(names):
        return component % len(names)
    raise ValueError(f"There is no component {component!r}. Give an index, or one of {names[:20]}.")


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
