"""A model as the functions that a solve takes: its field, start, events, delays and outputs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import Named, differentiated_as
from ..system.dtypes import time_rounding
from .agenda import Agenda, formulas_of
from .delays import lags_in
from .equations import Equations, require_values
from .evaluation import Values
from .formulas import ZERO, Formula
from .guards import guarding
from .network import Network
from .queue import is_now
from .refusals import UnsupportedSBML
from .rounds import Rounds
from .state import Packing, Parts, picked
from .switches import Switches

_PARTING = 3  # roundings: each jump keeps one clear, and the field must see a time between


class Dynamics:
    """For the `network`, with values `given` for its free parameters and then for some other ids.

    The state and the arguments are each one `Named` vector. The cache of programs knows a solve by
    its functions, so those are made once.
    """

    def __init__(self, network: Network, given: tuple[str, ...], max_pending: int):
        equations = self.derived = Equations(network, set(given))
        self.given, self.states = given, list(equations.labels)
        slopes = list(equations.slopes.values())
        self.lags = lags_in(slopes)
        if self.lags and equations.unknowns:
            raise UnsupportedSBML(
                "`delay` is not supported together with nonlinear or coupled algebraic rules."
            )
        watched = [*(x.event.trigger for x in equations.firings), *equations.constraints]
        if any("past" in x.kinds for x in equations.constraints):
            raise UnsupportedSBML("`delay` is not supported within a constraint.")
        self.switches = switches = Switches(
            [*slopes, *self.lags], watched, bool(equations.unknowns)
        )
        agenda, self._guard = Agenda(equations, switches, max_pending), guarding()
        self._slopes = [self._guard(switches.in_field(x)) for x in slopes]
        lags = [self._guard(switches.in_field(x)) for x in self.lags]

        labels, has_rounds = list(equations.labels.values()), bool(watched or switches.members)
        names = agenda.names(labels) if has_rounds else Parts(labels)
        self.packing = Packing(self.states, names, given, len(switches.jumps), network.species)
        self.field = lambda t, y, args: self._field(t, y, None, args)
        self.delayed_field = lambda t, y, past, args: self._field(t, y, past, args)
        self.history = lambda t, args: self._history(t, args)
        self.delays = list(map(self._delay, lags))
        self.start = jax.jit(self._start)
        slope = None if self.lags or equations.unknowns else self.field
        self.rounds = (
            Rounds(equations, switches, agenda, self.packing, slope) if has_rounds else None
        )
        self.events = self.rounds.as_events() if self.rounds else []

    @property
    def mass(self) -> np.ndarray | None:
        """The diagonal of the mass matrix."""
        if not self.derived.unknowns:
            return None
        diagonal = np.ones(len(self.packing.blank.names))
        diagonal[[self.packing.places[x] for x in self.derived.unknowns]] = 0
        return diagonal

    @functools.cached_property
    def _needed(self) -> list[Formula]:
        equations = self.derived
        own = [x for firing in equations.firings for x in formulas_of(firing)]
        field = *equations.slopes.values(), *self.lags
        return [*field, *equations.history.values(), *equations.constraints, *own]

    def values(self, defaults: Any, changes: Sequence[Any]) -> Array:
        """Of the `given` ids. For each, `changes` holds a number, or None to keep its default."""
        dtype = jnp.result_type(float)
        new = [jnp.asarray(x, dtype) for x in changes if x is not None]
        parts = [jnp.asarray(defaults, dtype), *([jnp.stack(new)] if new else [])]
        places = itertools.count(len(defaults))
        return picked(parts, [i if x is None else next(places) for i, x in enumerate(changes)])

    def at(self, t: Any, y: Array | None, args: Array, past: Callable | None = None) -> Values:
        """`past(lag)` gives the earlier states."""
        read = self.packing.reader(t, y, args)

        def leaf_value(x: Formula) -> Any:
            if x.op != "past":
                return read(x)
            assert past is not None
            return self.packing.reader(t, past(x.value[1]), args)(x.value[0])

        return Values(leaf_value, args.dtype)

    def before_start(self, t: Any, args: Array) -> Array:
        """The quantities of the state, at a time up to 0."""
        history = [self._guard(self.derived.history[x]) for x in self.states]
        return self.at(jnp.asarray(t, args.dtype), None, args).stacked(history)

    def constants(self, formulas: Sequence[Formula], values: Array) -> Array:
        return self.at(None, None, values).stacked(list(map(self._guard, formulas)))

    def _start(self, defaults: Any, changes: Sequence[Any]) -> tuple[Named, Named, Array]:
        """The first state, the arguments, and the times of the known jumps."""
        require_values(self._needed)
        equations, values = self.derived, self.values(defaults, changes)
        jumps = self.constants(self.switches.jumps, values)
        if (may_move := np.array([not x.is_number for x in self.switches.jumps])).any():
            jumps = _parted_if_differentiated(jumps, np.flatnonzero(may_move))
        args = self.packing.arguments.like(jnp.concatenate([values, jumps]))
        y0 = self.constants([equations.at_start(equations.history[x]) for x in self.states], values)
        state = self.rounds.first(y0, args) if self.rounds else self.packing.blank.like(y0)
        return state, args, jumps

    def _field(self, t: Any, y: Named, past: Sequence[Named] | None, args: Named) -> Named:
        earlier = {lag: own.values for lag, own in zip(self.lags, past or ())}
        values = self.at(t, y.values, args.values, earlier.__getitem__)
        return y.like(values.stacked([*self._slopes, *[ZERO] * y.discrete]))

    def _history(self, t: Any, args: Named) -> Named:
        blank = self.packing.blank
        rest = len(blank.names) - len(self.states)
        return blank.like(jnp.pad(self.before_start(t, args.values), (0, rest)))

    def _delay(self, lag: Formula) -> Callable:
        return lambda t, y, args: self.at(t, y.values, args.values).stacked([lag])


def _parted_if_differentiated(jumps: Array, places: np.ndarray) -> Array:
    """The loop gives times that coincide one derivative, so those at `places` move off a little.

    Of two that coincide the second moves further back, so that the pieces of a formula overlap.
    """

    def parted(jumps: Array) -> Array:
        own = lax.stop_gradient(jumps[places])
        ranks = jnp.sum(jnp.tril(is_now(own[None], own[:, None])), axis=1).astype(own.dtype)
        shifts = jnp.where(jnp.isfinite(own), _PARTING * ranks * time_rounding(own), 0)
        return jumps.at[places].add(-shifts)

    return differentiated_as(lambda jumps: jumps, parted)(jumps)
