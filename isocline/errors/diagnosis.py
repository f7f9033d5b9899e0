"""A failure as data, and that data in words."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import Named, is_tracer
from .causes import CAUSES, NONE
from .raising import guard, raises_on_host
from .results import RESULTS

# The path and shape of each array whose entries a `Diagnosis.index` counts through.
Labels = tuple[tuple[str, tuple[int, ...]], ...]

_MEMBERS_EXPLAINED = 3


def labels_of(tree: Any) -> Labels:
    labels = []
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Named)):
        stem = jax.tree_util.keystr(path)
        if isinstance(leaf, Named):
            labels += [(f"{stem}[{name!r}]", ()) for name in leaf.names]
        else:
            labels.append((stem, jnp.shape(leaf)))
    return tuple(labels)


def result_of(cause: Array) -> RESULTS:
    codes = np.array([jax.tree.leaves(known.result)[0] for known in CAUSES])
    return jax.tree.map(lambda _: jnp.asarray(codes)[cause], RESULTS.successful)


class Diagnosis(eqx.Module):
    """Why a computation failed, with the numbers that the cause's template asks for."""

    result: RESULTS
    cause: Array
    time: Array
    step: Array
    index: Array
    value: Array
    labels: Labels = eqx.field(static=True, default=())
    nouns: tuple[str, str] = eqx.field(static=True, default=("solve", "solves"))

    def explain(self) -> str:
        """The outcome in words; for a batch, that of the first members that failed."""
        if is_tracer(self.cause):
            raise TypeError(
                "The outcome is not known while JAX traces. Return the result from the "
                "transformed function and ask there, or branch on its `.result`."
            )
        host = jax.device_get(self)
        failed = [tuple(map(int, member)) for member in np.argwhere(host.cause != NONE)]
        if host.cause.ndim == 0:
            if failed:
                return host._explain_member(())
            if jax.tree.leaves(host.result) == jax.tree.leaves(RESULTS.event_occurred):
                return f"An event ended the solve at t = {float(host.time):.8g}."
            return f"The {self.nouns[0]} succeeded."
        if not failed:
            return f"All {host.cause.size} {self.nouns[1]} succeeded."
        lines = [f"{len(failed)} of {host.cause.size} {self.nouns[1]} failed."]
        for member in failed[:_MEMBERS_EXPLAINED]:
            name = member[0] if len(member) == 1 else member
            lines.append(f"Batch member {name}: {host._explain_member(member)}")
        if len(failed) > _MEMBERS_EXPLAINED:
            lines.append("`.result` holds the codes of the others.")
        return "\n".join(lines)

    def _explain_member(self, member: tuple[int, ...]) -> str:
        cause = CAUSES[int(self.cause[member])]
        index = int(self.index[member])
        facts = cause.facts.format(
            time=f"{float(self.time[member]):.8g}",
            step=f"{float(self.step[member]):.3g}",
            value=_shortest(self.value[member]),
            rough_value=f"{float(self.value[member]):.2g}",
            index=index,
            component=name_of(self.labels, index),
        )
        return f"{cause.advice} {facts}".rstrip()


def name_of(labels: Labels, index: int) -> str:
    """The path and position of an entry, such as `['prey'][1]`."""
    for path, shape in labels:
        if index < math.prod(shape):
            position = ", ".join(map(str, np.unravel_index(index, shape))) if shape else ""
            return f"{path}[{position}]" if shape else path
        index -= math.prod(shape)
    return ""


def _shortest(value: Any) -> str:
    """Every digit that the value's own precision holds, for it may be wrong only in the last."""
    return "NaN" if np.isnan(value) else str(value)


def thrown(outcome: Any, diagnosis: Diagnosis, outputs: Callable[[Any], tuple]) -> Any:
    """What `throw=True` returns. The `outcome` has a `check`, and `outputs` picks its results."""
    if raises_on_host(diagnosis.cause):
        return outcome if int(diagnosis.cause) == NONE else outcome.check()
    guarded = guard(outputs(outcome), diagnosis.cause, [known.advice for known in CAUSES])
    return eqx.tree_at(outputs, outcome, guarded, is_leaf=lambda node: node is None)
