"""The parts of a model's state, which the solver sees as one vector."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import Named, is_tracer
from .formulas import TIME, Formula, leaf


class Parts(NamedTuple):
    """Each is a vector. Only a model with events or switches has any but the first."""

    quantities: Any  # those that steps change, and then the discrete ones
    levels: Any = ()  # of the switches
    crossed: Any = ()  # when root finding set each level; −1 if an event may have outdated that
    triggers: Any = ()  # their last values
    slots: Any = ()  # for the firings that are pending: free, waiting or due
    times: Any = ()  # at which those are due
    kept: Any = ()  # their values from when they were triggered
    clock: Any = ()  # the time of the latest round
    rounds: Any = ()  # how many there have been at that time; negative once they are over
    is_astir: Any = ()  # whether an effect came after the latest look at the triggers
    fault: Any = ()


class Packing:
    """Where each leaf of a formula is, in the state and in the arguments."""

    def __init__(
        self,
        states: Sequence[Formula],
        names: Parts,
        given: Sequence[str],
        jumps: int,
        species: Collection[str],
    ):
        self._sizes = list(map(len, names))
        flat = tuple(itertools.chain(*names))
        self.moving = sum(state.op == "state" for state in states)
        aside = tuple(i for i, x in enumerate(states[: self.moving]) if x.value not in species)
        self.blank = Named(None, flat, len(flat) - self.moving, aside * (len(aside) < self.moving))
        self.arguments = Named(None, (*given, *(f"time of jump {i + 1}" for i in range(jumps))))
        kinds = ("level", "crossed")
        in_state = [*states, *(leaf(kind, i) for kind in kinds for i in range(len(names.levels)))]
        in_args = [*(leaf("value", x) for x in given), *(leaf("jump", i) for i in range(jumps))]
        self.places = {x: i for own in (in_state, in_args) for i, x in enumerate(own)}

    def split(self, y: Named) -> Parts:
        ends = list(itertools.accumulate(self._sizes))
        return Parts(*(y.values[end - size : end] for size, end in zip(self._sizes, ends)))

    def joined(self, parts: Parts) -> Named:
        dtype = parts.quantities.dtype
        return self.blank.like(jnp.concatenate([jnp.ravel(jnp.asarray(x, dtype)) for x in parts]))

    def reader(self, t: Any, y: Array | None, args: Array) -> Callable[[Formula], Any]:
        """The values of the leaves."""

        def read(x: Formula) -> Any:
            if x is TIME:
                return t
            source = args if x.op in ("value", "jump") else y
            assert source is not None
            return lax.index_in_dim(source, self.places[x], -1, keepdims=False)

        return read


def picked(parts: Sequence[Array], places: Sequence[int]) -> Array:
    """Entries of the `parts`, joined along the last axis. A run of them needs no gather."""
    joined, first = jnp.concatenate(parts, axis=-1), places[0] if places else 0
    if list(places) == list(range(first, first + len(places))):
        return joined[..., first : first + len(places)]
    return joined[..., np.array(places)]


def by_name(names: Iterable[str], columns: Array) -> dict[str, Array]:
    """XLA would compile a kernel for each, so arrays that are at hand are split on the host."""
    if is_tracer(columns) or len(columns.devices()) > 1:
        return dict(zip(names, jnp.unstack(columns, axis=-1)))
    rows = np.ascontiguousarray(np.moveaxis(np.asarray(columns), -1, 0))
    return dict(
        zip(names, jax.device_put(list(rows), columns.sharding if columns.committed else None))
    )
