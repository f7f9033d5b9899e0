"""A batch of outcomes, summed up."""

import textwrap
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import is_tracer
from .causes import CAUSES
from .results import NAMES, RESULTS

_OKAY = "successful", "event_occurred"


def _code(result: RESULTS) -> Any:
    return jax.tree.leaves(result)[0]


class Tally(eqx.Module):
    """What `tally` returns. Printed, it gives each cause of failure and a member that had it.

    Attributes:
        total: The number of members.
        failed: How many neither reached their end nor were stopped by an event.
        counts: For the name of each member of `RESULTS`, how many had it.
    """

    total: int = eqx.field(static=True)
    failed: Array
    counts: dict[str, Array]
    _by_reason: Array
    _firsts: Array  # the flat index of a member with each reason
    _reasons: tuple[tuple[str, str], ...] = eqx.field(static=True)  # a name and its advice
    _shape: tuple[int, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        if not eqx.is_array(self.failed) or is_tracer(self.failed) or self.failed.ndim:
            return eqx.tree_pformat(self)
        failed, events = int(self.failed), int(self.counts["event_occurred"])
        counts, firsts = np.asarray(self._by_reason), np.asarray(self._firsts)
        lines = [
            f"{failed:,} of {self.total:,} failed." + f" Events ended {events:,}." * bool(events)
        ]
        for i in np.argsort(-counts, kind="stable"):
            name, advice = self._reasons[i]
            if counts[i] and name not in _OKAY:
                member = ", ".join(map(str, np.unravel_index(firsts[i], self._shape or (1,))))
                text = f"{counts[i]:,} {name}, first member {member}: {advice}"
                lines.append(textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="    "))
        return "\n".join(lines)


def tally(results: Any) -> Tally:
    """How many members of a batch failed, and why. It works under `jit`, and across hosts.

    Args:
        results: A batch of solutions or of analyses, or their `.result`.
    """
    result = getattr(results, "result", results)
    if not isinstance(result, type(RESULTS.successful)):
        raise TypeError(
            f"`results` is a `{type(results).__name__}`. Pass solutions, or their `.result`."
        )
    diagnosis = getattr(results, "_diagnosis", None)
    return _tally(_code(result), None if diagnosis is None else diagnosis.cause)


@jax.jit
def _tally(codes: Array, causes: Array | None) -> Tally:
    reasons = [(name, RESULTS[getattr(RESULTS, name)]) for name in NAMES]
    if causes is not None:
        reasons = [(NAMES[int(_code(cause.result))], cause.advice) for cause in CAUSES]

    def counted(values: Array, kinds: int) -> tuple[Array, Array]:
        is_kind = jnp.ravel(values)[None] == jnp.arange(kinds, dtype=values.dtype)[:, None]
        places = jnp.where(is_kind, jnp.arange(values.size, dtype=jnp.int32)[None], values.size)
        return jnp.sum(is_kind, axis=1, dtype=jnp.int32), jnp.min(
            places, axis=1, initial=values.size
        )

    counts = dict(zip(NAMES, counted(codes, len(NAMES))[0]))
    failed = codes.size - sum(counts[name] for name in _OKAY)
    by_reason = counted(codes if causes is None else causes, len(reasons))
    return Tally(codes.size, jnp.asarray(failed), counts, *by_reason, tuple(reasons), codes.shape)
