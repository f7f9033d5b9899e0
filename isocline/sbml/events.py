"""SBML's events, as effects of the solver's own.

A root changes the level of a switch, or finds a delay over. *Rounds* follow, while no time passes.
Each looks at the triggers, and executes the firing that is due with the highest priority. They end
when none is due. Every round is an event of the loop, which so gives them derivatives and puts a
DAE back on its constraints between them. The rules are those of SBML Level 3, section 4.12.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import Named, epsilon, stop_gradient_unless, straight_through
from ..errors import causes
from ..integrate.events.event import Event, Failure
from ..integrate.events.reinit import shifted_by
from .agenda import Agenda
from .equations import Equations
from .evaluation import Values, guarding
from .formulas import TIME, ZERO, Formula, leaf, number, replacing, where
from .state import Layout, Parts
from .switches import Switches

_FREE, _WAITING, _DUE = 0, 1, 2
_MOST_ROUNDS = 1_000  # at one time, beside one for each event
# A delay is over this many epsilons early, so that a value saved at its end comes after the event.
_EARLY_ULPS = 4
_SAME_TIME_ULPS = 128  # this spans the margins of `rounding.py`
_FAULTS = (
    causes.TOO_MANY_PENDING,
    causes.INVALID_EVENT_FORMULA,
    causes.RANDOM_EVENT_ORDER,
    causes.ENDLESS_EVENTS,
    causes.CONSTRAINT_VIOLATED,
)


class Rounds:
    """`slope` is the vector field, if the model is an ODE."""

    def __init__(
        self,
        equations: Equations,
        switches: Switches,
        agenda: Agenda,
        layout: Layout,
        slope: Callable[[Any, Named, Named], Named] | None,
    ):
        self._firings, self._agenda, self._layout = equations.firings, agenda, layout
        self._events = [firing.event for firing in equations.firings]
        self._slope = slope if len(switches.members) + len(self._events) > 2 else None
        self._members, guard = switches.members, guarding()
        self._prepared = lambda formula: guard(switches.at_event(formula))
        self._refreshed, self._constraints = switches.refreshed, equations.constraints
        self._distances = [guard(x) for switch in self._members for x in switch.distances]
        self._has_delays = any(event.delay is not None for event in self._events)

        updated = {state: state for state in equations.labels}
        for i, firing in enumerate(self._firings):
            own = replacing(
                {leaf("kept", j): leaf("kept", (i, j)) for j in range(len(firing.kept))}
            )
            for state, value in firing.updates.items():
                value = own(switches.at_event(value))
                updated[state] = where(leaf("chosen", i), value, updated[state])
        self._updated = list(map(guard, updated.values()))

    def as_events(self) -> list[Event]:
        """Plain functions, by which the cache of programs knows a solve."""

        def distances(t: Any, y: Named, args: Named) -> Array:
            return self._distances_at(t, y, args)

        def cross(t: Any, y: Named, args: Named, fired: Array) -> Named:
            return self._crossed(t, y, args, fired)

        def is_unsettled(t: Any, y: Named, args: Named) -> Array:
            # The loop fires a condition at once only if an effect turned it true, so two alternate.
            rounds = self._layout.split(y).rounds
            return (rounds > 0) & (rounds % 2 == jnp.arange(2, dtype=rounds.dtype))

        def go_round(t: Any, y: Named, args: Named) -> Named:
            return self._round(t, y, args)

        def faults(t: Any, y: Named, args: Named) -> Array:
            fault = self._layout.split(y).fault
            return fault == jnp.arange(1, len(_FAULTS) + 1, dtype=fault.dtype)

        roots = Event(distances, direction=False, affect=cross, max_events=None)
        return [
            *([roots] if self._distances or self._has_delays else []),
            Event(is_unsettled, affect=go_round, max_events=None),
            Event(Failure(faults, tuple(map(int, _FAULTS)))),
        ]

    def first(self, quantities: Array, args: Array) -> Named:
        parts = self._layout.split(self._layout.blank.like(np.zeros(len(self._layout.blank.names))))
        were_true = np.array([event.was_true for event in self._events], float)
        parts = parts._replace(quantities=quantities, triggers=were_true, crossed=parts.crossed - 1)
        parts = parts._replace(rounds=1, is_astir=1)
        values = self._values(jnp.zeros((), args.dtype), self._layout.joined(parts).values, args)
        return self._layout.joined(parts._replace(levels=values.stacked(self._refreshed)))

    def disturbed(self, t: Any, parts: Parts) -> Parts:
        """After an effect from outside the model, which may have changed anything."""
        return _begun(t, parts._replace(crossed=jnp.full_like(parts.crossed, -1), is_astir=1))

    def _values(self, t: Any, y: Array, args: Array) -> Values:
        return Values(self._layout.reader(jnp.asarray(t, y.dtype), y, args), y.dtype)

    def _distances_at(self, t: Any, y: Named, args: Named) -> Array:
        distances = self._values(t, y.values, args.values).stacked(self._distances)
        if not self._has_delays:
            return distances
        parts = self._layout.split(y)
        is_waiting = parts.slots == _WAITING
        times = jnp.where(is_waiting, parts.times, jnp.inf)
        first = jnp.sum(jnp.where(_first(times == jnp.min(times)), parts.times, 0))
        remaining = first * (1 - _EARLY_ULPS * epsilon(first)) - t
        return jnp.append(distances, jnp.where(jnp.any(is_waiting), remaining, 1))

    def _crossed(self, t: Any, y: Named, args: Named, fired: Array) -> Named:
        """The effects of the entries commute, which gives each root a derivative of its own."""
        parts, values = self._layout.split(y), self._values(t, y.values, args.values)
        flags = iter(fired & (parts.is_astir[0] == 0))  # or else the next round sees to them
        levels, changed = [], []
        for switch in self._members:
            level, (rises, *falls) = values(switch.level), (next(flags) for _ in switch.distances)
            if falls:
                asked = values(switch.decision)
                lower = jnp.where(falls[0], jnp.minimum(asked, level - 1), level)
                levels.append(jnp.where(rises, jnp.maximum(asked, level + 1), lower))
            else:
                levels.append(jnp.where(rises, 1 - level, level))
            changed.append(rises | falls[0] if falls else rises)
        if levels:
            changed = jnp.stack(changed)
            crossed = jnp.where(changed, t, parts.crossed)
            crossed = jnp.where(_any_row(changed, self._agenda.nested), -1, crossed)
            parts = parts._replace(levels=jnp.stack(levels), crossed=crossed)
        return self._layout.joined(_begun(t, parts))

    def _round(self, t: Any, y: Named, args: Named) -> Named:
        layout, t = self._layout, jnp.asarray(t, y.values.dtype)
        levels = self._values(t, y.values, args.values).stacked(self._refreshed)
        parts = layout.split(y)._replace(levels=levels)
        y = layout.joined(parts)
        values = self._values(t, y.values, args.values)
        overflows = is_invalid = is_random = executes = jnp.array(False)
        if self._events:
            slope = self._slope_at(t, y, args)
            parts, overflows, is_invalid = self._triggered(t, parts, args, values, slope)
            chosen, is_random, has_no_rank = self._chosen(parts, values)
            parts, executes = self._executed(t, parts, args, chosen, slope), jnp.any(chosen)
            is_invalid |= has_no_rank
        holds = jnp.all(values.stacked(list(map(self._prepared, self._constraints)), bool))
        is_endless = parts.rounds[0] > _MOST_ROUNDS + len(self._events)
        faults = jnp.stack([overflows, is_invalid, is_random, is_endless, ~holds & ~executes])
        fault = jnp.where(jnp.any(faults), jnp.argmax(faults) + 1, parts.fault.astype(int))
        rounds = jnp.where(executes, parts.rounds + 1, -parts.rounds)
        return layout.joined(parts._replace(rounds=rounds, is_astir=executes, fault=fault))

    def _triggered(
        self, t: Array, parts: Parts, args: Named, values: Values, slope: Array
    ) -> tuple[Parts, Array, Array]:
        """With firings added and cancelled; whether a slot was lacking, and a delay invalid."""
        agenda, events, owners = self._agenda, self._events, self._agenda.owners
        is_true = values.stacked([self._prepared(x.trigger) for x in events], bool)
        rises = is_true & (parts.triggers == 0)
        stays = is_true | np.array([event.is_persistent for event in events])
        slots = jnp.where(stays[owners], parts.slots, _FREE)

        # A firing takes the derivative of its own root's time, or else that of the latest round's.
        is_new = _is_now(parts.crossed, t)
        y, takes, times, kept = self._layout.joined(parts).values, [], [], []
        for i, (event, firing) in enumerate(zip(events, self._firings)):
            time = parts.clock[0]
            for j in np.flatnonzero(agenda.triggered_by[i]):
                time = jnp.where(is_new[j], parts.crossed[j], time)
            own = self._values_after(time, t, y, slope, args.values, rises[i])
            takes.append(rises[i] & _first(slots[_span(owners, i)] == _FREE))
            times.append(own.stacked([TIME + self._prepared(event.delay or ZERO)])[0])
            kept.append(own.stacked(list(map(self._prepared, firing.kept))))
        lacks = rises & ~jnp.stack(list(map(jnp.any, takes)))
        takes, times = jnp.concatenate(takes), jnp.stack(times)
        is_invalid = jnp.any(rises & ~(times >= t))
        takes &= jnp.isfinite(times)[owners]  # an infinite delay never ends
        slots, times = (
            jnp.where(takes, _WAITING, slots),
            jnp.where(takes, times[owners], parts.times),
        )
        slots = jnp.where((slots == _WAITING) & ((times <= t) | _is_now(times, t)), _DUE, slots)
        offered = jnp.concatenate([kept[e] for e in owners])
        stored = jnp.where(takes[np.array([i for i, _ in agenda.kept], int)], offered, parts.kept)
        triggers = is_true.astype(t.dtype)
        parts = parts._replace(triggers=triggers, slots=slots, times=times, kept=stored)
        return parts, jnp.any(lacks), is_invalid

    def _chosen(self, parts: Parts, values: Values) -> tuple[Array, Array, Array]:
        """The slot to execute, if any; whether chance must choose, and whether NaN prevents it."""
        agenda, is_due = self._agenda, parts.slots == _DUE
        priorities = [self._prepared(x.priority or number(-np.inf)) for x in self._events]
        ranks = jnp.where(is_due, values.stacked(priorities)[agenda.owners], -jnp.inf)
        is_top = is_due & (ranks == jnp.max(ranks))
        times = jnp.where(is_top, parts.times, jnp.inf)
        is_random = jnp.array(False)
        if agenda.conflicts.any():
            tied = self._by_event(is_top)
            is_random = jnp.any(tied & _any_row(tied, agenda.conflicts))
        earliest = is_top & _is_now(times, jnp.min(times))
        return _first(earliest), is_random, jnp.any(jnp.isnan(ranks))

    def _executed(self, t: Array, parts: Parts, args: Named, chosen: Array, slope: Array) -> Parts:
        agenda, layout, events = self._agenda, self._layout, self._by_event(chosen)
        time = jnp.where(jnp.any(chosen), jnp.sum(jnp.where(chosen, parts.times, 0)), t)
        lead = self._lead(time, t)
        y = shifted_by(lead, layout.joined(parts).values, slope)
        read = layout.reader(t + lead, y, args.values)

        def leaf_value(x: Formula) -> Any:
            if x.op == "chosen":
                return events[x.value].astype(y.dtype)
            if x.op != "kept":
                return read(x)
            places = [k for k, (i, j) in enumerate(agenda.kept) if (agenda.owners[i], j) == x.value]
            is_own = chosen[_span(agenda.owners, x.value[0])]
            return jnp.sum(jnp.where(is_own, parts.kept[np.array(places)], 0))

        parts = parts._replace(
            quantities=Values(leaf_value, y.dtype).stacked(self._updated),
            crossed=jnp.where(_any_row(events, agenda.outdates), -1, parts.crossed),
            slots=jnp.where(chosen, _FREE, parts.slots),
            clock=t + lead,
        )
        after = layout.joined(parts)
        return layout.split(
            after.like(shifted_by(-lead, after.values, self._slope_at(t, after, args)))
        )

    def _by_event(self, slots: Array) -> Array:
        owners = self._agenda.owners
        return jnp.stack([jnp.any(slots[_span(owners, i)]) for i in range(len(self._events))])

    def _slope_at(self, t: Array, y: Named, args: Named) -> Array:
        if self._slope is None:
            return jnp.zeros_like(y.values)
        return self._slope(*lax.stop_gradient((t, y, args))).values

    def _lead(self, time: Array, t: Array) -> Array:
        """Zero, with the derivative by which events that coincide would part."""
        zero = jnp.zeros_like(t)
        return zero if self._slope is None else straight_through(time - t, zero)

    def _values_after(
        self, time: Array, t: Array, y: Array, slope: Array, args: Array, is_wanted: Array
    ) -> Values:
        lead = self._lead(time, t)
        read = self._layout.reader(t + lead, shifted_by(lead, y, slope), args)
        return Values(lambda x: stop_gradient_unless(is_wanted, read(x)), y.dtype)


def _begun(t: Any, parts: Parts) -> Parts:
    """With rounds to come. Those that follow others at once go on counting."""
    count = jnp.where(_is_now(parts.clock, t), 1 - parts.rounds, 1)
    is_over = parts.rounds < 0
    return parts._replace(
        rounds=jnp.where(is_over, count, parts.rounds), clock=jnp.where(is_over, t, parts.clock)
    )


def _is_now(times: Array, t: Any) -> Array:
    return jnp.abs(times - t) <= _SAME_TIME_ULPS * epsilon(times) * jnp.abs(t)


def _first(flags: Array) -> Array:
    return flags & (jnp.arange(len(flags)) == jnp.argmax(flags))


def _any_row(flags: Array, matrix: np.ndarray) -> Array:
    """For each column, whether it is set in a flagged row."""
    if not matrix.any():
        return jnp.zeros(matrix.shape[1], bool)
    return jnp.any(flags[:, None] & matrix, axis=0)


def _span(owners: np.ndarray, event: int) -> slice:
    return slice(*map(int, np.searchsorted(owners, [event, event + 1])))
