"""A solution in a few lines."""

import textwrap
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._plumbing import is_tracer

if TYPE_CHECKING:
    from .solution import Solution

_MOST_LEAVES, _WIDTH = 4, 96


def summary(solution: "Solution") -> str | None:
    """None for one that is being traced, or whose arrays have been replaced."""
    numbers = [solution.t0, solution.t1, *jax.tree.leaves((solution.ts, solution._diagnosis))]
    is_whole = all(isinstance(x, jax.Array | np.ndarray) for x in numbers) and len(numbers) > 2
    if not is_whole or any(is_tracer(x) for x in numbers):
        return None
    if not all(getattr(x, "is_fully_addressable", True) for x in numbers):
        return None  # part of it is on another host
    stats, batch = solution.stats, np.shape(solution._diagnosis.cause)
    work = [f"{_range(stats['num_steps'])} steps ({_range(stats['num_rejected_steps'])} rejected)"]
    for key in "field_evaluations", "jacobians", "factorisations", "linear_iterations", "events":
        if np.any(count := stats.get(f"num_{key}", 0)):
            work.append(f"{_range(count)} {key.replace('_', ' ').replace('jac', 'Jac')}")
    lines = [
        *solution._diagnosis.explain().splitlines(),
        "Work: " + ", ".join(work),
        _saved(solution),
    ]
    title = f"Batch of {' × '.join(map(str, batch))} solutions" if batch else "Solution"
    indents = dict(initial_indent="  ", subsequent_indent="    ")
    return "\n".join(
        [
            f"{title} from t = {_range(solution.t0)} to {_range(solution.t1)}",
            *(textwrap.fill(line, _WIDTH, **indents) for line in lines),  # pyright: ignore[reportArgumentType]
        ]
    )


def _saved(solution: "Solution") -> str:
    parts = []
    if times := jax.tree.leaves(solution.ts):
        count = sum(np.isfinite(ts).sum(axis=-1) for ts in times)
        leaves = [
            f"ys{jax.tree_util.keystr(path)} {getattr(leaf, 'dtype', '')}{list(np.shape(leaf))}"
            for path, leaf in jax.tree.leaves_with_path(solution.ys)
        ]
        if len(leaves) > _MOST_LEAVES:
            leaves[_MOST_LEAVES:] = [f"and {len(leaves) - _MOST_LEAVES} more"]
        parts.append(
            f"{_range(count)} time{'s' * bool(np.any(count != 1))}, in {', '.join(leaves)}"
        )
    if solution.interpolation is not None:
        parts.append("dense output")
    return "Saved: " + ("; ".join(parts) or "no values")


def _range(values: Any) -> str:
    if not np.size(values):
        return "no"
    least, most = (
        f"{x:,}" if np.issubdtype(x.dtype, np.integer) else f"{x:g}"
        for x in (np.min(np.asarray(values)), np.max(np.asarray(values)))
    )
    return least if least == most else f"{least}–{most}"
