"""From solutions and pytrees to labelled columns of real numbers."""

import jax
import numpy as np
from jaxtyping import PyTree

from .._plumbing import require_instance
from ..integrate.solution import Solution

Component = int | str

_POINTS_PER_STEP, _MOST_POINTS = 8, 20_000


def require_one(solution: Solution) -> None:
    require_instance(solution, "solution", Solution, "solve(...)")
    if np.ndim(solution.t0):
        raise ValueError(
            "`solution` is a batch. Pick one with `jax.tree.map(lambda x: x[i], solution)`."
        )


def states_of(solution: Solution) -> tuple[np.ndarray, PyTree]:
    """The times and values to draw."""
    require_one(solution)
    if solution.interpolation is None:
        if not isinstance(solution.ts, jax.Array | np.ndarray):
            raise ValueError("`solution` must hold one series. Solve with no `subs`, or `dense`.")
        is_used = np.isfinite(np.asarray(solution.ts))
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


def series_of(solution: Solution) -> tuple[np.ndarray, list[str], np.ndarray]:
    ts, ys = states_of(solution)
    return ts, *columns_of(ys)


def columns_of(series: PyTree) -> tuple[list[str], np.ndarray]:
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


def index_of(component: Component, names: list[str]) -> int:
    if component in names:
        return names.index(str(component))
    if isinstance(component, int) and -len(names) <= component < len(names):
        return component % len(names)
    raise ValueError(f"There is no component {component!r}. Give an index, or one of {names[:20]}.")
