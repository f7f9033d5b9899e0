"""What a solve returns."""

import textwrap
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import is_tracer
from ..errors import RESULTS, SolverError, is_okay
from ..errors.diagnosis import Diagnosis
from ..paths import AbstractPath
from .output.dense import DenseInterpolation
from .output.step_log import Attempts
from .route import Route

_MOST_LEAVES, _WIDTH = 4, 96  # in a summary
_FEW_REPAIRS = 2  # a start at zero may take this many


class Solution(AbstractPath):
    """The outcome of `diffeqsolve`.

    Attributes:
        t0: The start.
        t1: The end that was asked for, whether or not it was reached.
        ts: The times saved, in order. Unused slots hold `inf`.
        ys: The values saved, each leaf with a leading axis like `ts`. Unused slots hold `inf`.
        interpolation: The dense output, if `SaveAt(dense=True)` asked for it.
        stats: `num_steps`, `num_accepted_steps`, `num_rejected_steps`, `max_steps`,
            `num_field_evaluations`, `num_jacobians`, `num_repaired_jacobians`,
            `num_factorisations` and `num_linear_iterations`; with an `event`, `num_events` too.
        result: A member of `RESULTS`.
        solver_state: For another solve to go on from, if `SaveAt` asked for it.
        controller_state: Likewise.
        made_jump: Likewise: whether the solve ended at an effect or at a jump of the field.
        event_mask: A pytree like the event's `cond_fn`, true for the one that ended the solve.
        event_ts: The time of each event met, in order. Unused slots hold `inf`.
        event_ys: The state at each, before its effect.
        event_masks: Which conditions fired at each: a pytree like `cond_fn`, with a leading axis.
        attempts: If `steps` or `dense` output was saved, the `ts`, `sizes` and `accepted` of every
            step attempted.
    """

    t0: Array
    t1: Array
    ts: PyTree
    ys: PyTree
    interpolation: DenseInterpolation | None
    stats: dict[str, Any]
    result: RESULTS
    solver_state: PyTree
    controller_state: PyTree
    made_jump: Array | None
    event_mask: PyTree
    event_ts: Array | None
    event_ys: PyTree
    event_masks: PyTree
    attempts: Attempts | None
    _diagnosis: Diagnosis = eqx.field(repr=False)
    _route: Route | None = eqx.field(default=None, repr=False)

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        """The state at `t0`, or its change from `t0` to `t1`. NaN where the solve did not go."""
        return self._dense("evaluate").evaluate(t0, t1, left)

    def derivative(self, t: Any, left: bool = True) -> PyTree:
        """The time derivative of the dense output at `t`."""
        return self._dense("derivative").derivative(t, left)

    def explain(self) -> str:
        """The outcome in words.

        Of a failure: the cause, what to do, and the time, component and batch member. Of a success:
        whether it ran on the compiled route, and if not, why. Of either: whether most Jacobians
        needed difference quotients, which is slow.
        """
        outcome = self._diagnosis.explain()
        route = self._route.explain() if self._route and jnp.all(is_okay(self.result)) else ""
        return " ".join(filter(None, [outcome, route, _repairs(self.stats)]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release did not store the route.
        vars(self).update({"_route": None, **state})

    def check(self) -> "Solution":
        """Raises `SolverError` if the solve, or any in a batch, failed. Returns the solution."""
        explanation = self.explain()
        if not jnp.all(is_okay(self.result)):
            raise SolverError(explanation, self.result, self)
        return self

    def __repr__(self) -> str:
        return _summary(self) or eqx.tree_pformat(self)

    def _dense(self, method: str) -> DenseInterpolation:
        if self.interpolation is None:
            raise ValueError(
                f"`sol.{method}` needs dense output. Solve with `saveat=SaveAt(dense=True)`."
            )
        return self.interpolation


def _repairs(stats: dict[str, Any]) -> str:
    """Why the Jacobians were slow, in the members of a batch where most of them were."""
    repaired, taken = jax.device_get(
        (stats.get("num_repaired_jacobians", 0), stats["num_jacobians"])
    )
    is_slow = (2 * repaired > taken) & (repaired > _FEW_REPAIRS)
    if not np.any(is_slow):
        return ""
    return (
        f"It was slow because {np.sum(repaired, where=is_slow):,} of "
        f"{np.sum(taken, where=is_slow):,} Jacobians needed difference quotients, where automatic "
        "differentiation gave no finite number. The usual cause is a power, root or norm of zero. "
        "For `C**orders` with zeros in both, write `jnp.where(orders == 0, 1, C)**orders`. For a "
        "field with no derivative rule, such as a callback, give `jac`."
    )


def _summary(solution: Solution) -> str | None:
    """In a few lines. None if it is being traced, or its arrays have been replaced."""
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


def _saved(solution: Solution) -> str:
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
