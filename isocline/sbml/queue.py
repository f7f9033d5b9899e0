"""The firings of events, from their triggers to their execution: SBML Level 3, section 4.12."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import epsilon, stop_gradient_unless
from ..system.dtypes import time_rounding
from .agenda import Agenda
from .equations import Equations
from .evaluation import Values
from .formulas import ZERO, Formula, leaf, number, replacing, where
from .guards import guarding
from .rounding import LATENESS
from .state import Parts
from .switches import Switches

_FREE, _WAITING, _DUE = 0, 1, 2

Reader = Callable[[Formula], Any]  # of the leaves


class Queue:
    """It acts on the `slots`, `times` and `kept` of a state."""

    def __init__(self, equations: Equations, switches: Switches, agenda: Agenda):
        firings, guard = equations.firings, guarding()
        self._agenda, events = agenda, [firing.event for firing in firings]
        self.has_delays = any(event.delay is not None for event in events)

        def prepared(formula: Formula) -> Formula:
            return guard(switches.at_event(formula))

        self._triggers = [prepared(event.trigger) for event in events]
        self._delays = [prepared(event.delay or ZERO) for event in events]
        self._priorities = [prepared(event.priority or number(-np.inf)) for event in events]
        self._kept = [list(map(prepared, firing.kept)) for firing in firings]
        self._is_persistent = np.array([event.is_persistent for event in events])
        late = {"greater": 1, "greater_equal": 0}  # the levels that hold only past equality
        self._late_levels = np.array([late.get(x.node.op, np.nan) for x in switches.members])
        updated = {state: state for state in equations.labels}
        for i, firing in enumerate(firings):
            own = replacing(
                {leaf("kept", j): leaf("kept", (i, j)) for j in range(len(firing.kept))}
            )
            for state, value in firing.updates.items():
                value = own(switches.at_event(value))
                updated[state] = where(leaf("chosen", i), value, updated[state])
        self._updated = list(map(guard, updated.values()))

    def remaining(self, parts: Parts, t: Any) -> Array:
        """Until the next delay is over."""
        is_waiting = parts.slots == _WAITING
        times = jnp.where(is_waiting, parts.times, jnp.inf)
        first = jnp.sum(jnp.where(_first(times == jnp.min(times)), parts.times, 0))
        return jnp.where(jnp.any(is_waiting), first - t, 1)

    def triggered(
        self, parts: Parts, values: Values, at: Callable[[Array], Reader]
    ) -> tuple[Parts, Array, Array]:
        """With firings added and cancelled; whether a slot was lacking, and a delay invalid.

        `at(time)` reads the state at a time that differs from the clock's only in its derivative.
        """
        agenda, owners, now = self._agenda, self._agenda.owners, parts.clock[0]
        is_true = values.stacked(self._triggers, bool)
        rises = is_true & (parts.triggers == 0)
        slots = jnp.where((is_true | self._is_persistent)[owners], parts.slots, _FREE)
        is_free = slots == _FREE
        takes = rises[owners] & is_free & (self._running_counts(is_free) == 1)

        # A firing takes the derivative of its own root's time, or else that of the clock.
        starts, is_late = jnp.full(len(rises), now), jnp.zeros(len(rises), bool)
        for column in agenda.triggered_by.T:
            crossed = parts.crossed[column]
            is_cause = (column >= 0) & is_now(crossed, now)
            starts = jnp.where(is_cause, crossed, starts)
            is_late |= is_cause & (
                parts.levels[column] == self._late_levels[column].astype(now.dtype)
            )

        def of_event(i: int) -> Array:
            formulas = [self._delays[i], *self._kept[i]]
            if all(x.is_number or x.op == "value" for x in formulas):
                return values.stacked(formulas)
            read = at(starts[i])
            return Values(lambda x: stop_gradient_unless(rises[i], read(x)), now.dtype).stacked(
                formulas
            )

        found = jnp.concatenate(list(map(of_event, range(len(rises)))))
        places = np.cumsum([0, *(1 + len(own) for own in self._kept)])
        delays, kept_slots = found[places[:-1]], np.array([i for i, _ in agenda.kept], int)
        offered = found[np.array([places[owners[i]] + 1 + j for i, j in agenda.kept], int)]
        lacks = rises & ~self._by_event(takes)
        takes &= jnp.isfinite(delays)[owners]  # an infinite one never ends
        slots = jnp.where(takes, _WAITING, slots)
        # So `time > 1` with a delay of 1 is due at the same instant as `time > 2`.
        stretch = jnp.where(is_late, 1 + LATENESS * epsilon(now), 1).astype(now.dtype)
        times = jnp.where(takes, (starts + delays * stretch)[owners], parts.times)
        is_over = (slots == _WAITING) & ((times <= now) | is_now(times, now))
        parts = parts._replace(
            triggers=is_true.astype(now.dtype),
            slots=jnp.where(is_over, _DUE, slots),
            times=times,
            kept=jnp.where(takes[kept_slots], offered, parts.kept),
        )
        return parts, jnp.any(lacks), jnp.any(rises & ~(delays >= 0))

    def chosen(self, parts: Parts, values: Values) -> tuple[Array, Array, Array]:
        """A mask of the slot to execute; whether chance must choose, and whether NaN forbids it."""
        agenda, is_due = self._agenda, parts.slots == _DUE
        ranks = jnp.where(is_due, values.stacked(self._priorities)[agenda.owners], -jnp.inf)
        is_top = is_due & (ranks == jnp.max(ranks))
        times, tied = jnp.where(is_top, parts.times, jnp.inf), self._by_event(is_top)
        is_random = jnp.any(tied & any_row(tied, agenda.conflicts))
        return _first(is_top & is_now(times, jnp.min(times))), is_random, jnp.any(jnp.isnan(ranks))

    def executed(self, parts: Parts, chosen: Array, read: Reader) -> Parts:
        agenda, events, dtype = self._agenda, self._by_event(chosen), parts.quantities.dtype

        def leaf_value(x: Formula) -> Any:
            if x.op == "chosen":
                return events[x.value].astype(dtype)
            if x.op != "kept":
                return read(x)
            own = [
                (i, k) for k, (i, j) in enumerate(agenda.kept) if (agenda.owners[i], j) == x.value
            ]
            slots, places = np.array(own).T
            return jnp.sum(jnp.where(chosen[slots], parts.kept[places], 0))

        return parts._replace(
            quantities=Values(leaf_value, dtype).stacked(self._updated),
            crossed=jnp.where(any_row(events, agenda.outdates), -1, parts.crossed),
            slots=jnp.where(chosen, _FREE, parts.slots),
        )

    def _running_counts(self, flags: Array) -> Array:
        """Within the slots of each event."""
        owners, counts = self._agenda.owners, flags.astype(np.int32)
        if len(owners) == len(self._triggers):
            return counts
        totals = jnp.cumsum(counts)
        return totals - (totals - counts)[np.searchsorted(owners, owners)]

    def _by_event(self, flags: Array) -> Array:
        lasts = np.searchsorted(self._agenda.owners, range(len(self._triggers)), "right") - 1
        return self._running_counts(flags)[lasts] > 0


def is_now(times: Array, t: Any, roundings: int = 2) -> Array:
    """A due time is a sum of two times, each with its own rounding."""
    return jnp.abs(times - t) <= roundings * time_rounding(jnp.asarray(t, times.dtype))


def any_row(flags: Array, matrix: np.ndarray) -> Array:
    """For each column, whether it is set in a flagged row."""
    if not matrix.any():
        return jnp.zeros(matrix.shape[1], bool)
    return jnp.any(flags[:, None] & matrix, axis=0)


def _first(flags: Array) -> Array:
    return flags & (jnp.arange(len(flags)) == jnp.argmax(flags))
