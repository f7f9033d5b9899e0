"""SBML's events and switches, as conditions and effects of the solver's own.

A root changes the level of a switch, or finds a delay over. *Rounds* follow, while no time passes.
Each looks at the triggers, and executes the firing that is due with the highest priority. They end
when none is due. Every round is an event of the loop, which so gives them derivatives and puts a
DAE back on its constraints between them.

A change of the model can part firings that coincide. So within rounds the state belongs to the time
of its `clock`, which has the value of the loop's time and the derivative of the latest firing's.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import Named, select, straight_through
from ..errors import causes
from ..integrate.events.event import Event, Failure
from ..integrate.events.reinit import shifted_by
from .agenda import Agenda
from .equations import Equations
from .evaluation import Values
from .guards import guarding
from .queue import Queue, Reader, any_row, is_now
from .state import Packing, Parts
from .switches import Switches

_MOST_ROUNDS = 1_000  # at one time, beside one for each event
_CHATTER_ROUNDINGS = 64  # rounds that begin this soon after others count as theirs
_FAULTS = (
    causes.TOO_MANY_PENDING,
    causes.INVALID_EVENT_FORMULA,
    causes.RANDOM_EVENT_ORDER,
    causes.ENDLESS_EVENTS,
    causes.CONSTRAINT_VIOLATED,
)


class Rounds:
    """`field` is given if the model is an ODE, and so is the slope."""

    def __init__(
        self,
        equations: Equations,
        switches: Switches,
        agenda: Agenda,
        packing: Packing,
        field: Callable[[Any, Named, Named], Named] | None,
    ):
        self._switches, self._agenda, self._packing, self._field = switches, agenda, packing, field
        self._events, guard = [firing.event for firing in equations.firings], guarding()
        self._queue, self._is_dae = Queue(equations, switches, agenda), bool(equations.unknowns)
        self._constraints = list(map(switches.at_event, equations.constraints))
        self._floors = [i for i, switch in enumerate(switches.members) if switch.fall]
        falls = (switches.members[i].fall for i in self._floors)
        self._distances = [guard(x) for x in (*(x.rise for x in switches.members), *falls) if x]

    def as_events(self) -> list[Event]:
        """Plain functions, by which the cache of programs knows a solve."""
        has_delays, split = self._queue.has_delays, self._packing.split

        def distances(t: Any, y: Named, args: Named) -> Array:
            own = self._values(t, y, args).stacked(self._distances)
            return jnp.append(own, self._queue.remaining(split(y), t)) if has_delays else own

        def cross(t: Any, y: Named, args: Named, fired: Array) -> Named:
            return self._crossed(t, y, args, fired)

        def is_unsettled(t: Any, y: Named, args: Named) -> Array:
            # The loop fires a condition at once only if an effect turned it true, so two alternate.
            rounds = split(y).rounds
            return (rounds > 0) & (rounds % 2 == jnp.arange(2, dtype=rounds.dtype))

        def go_round(t: Any, y: Named, args: Named) -> Named:
            return self._round(jnp.asarray(t, y.values.dtype), y, args)

        def faults(t: Any, y: Named, args: Named) -> Array:
            return split(y).fault == jnp.arange(1, len(_FAULTS) + 1, dtype=y.values.dtype)

        roots = Event(distances, direction=False, affect=cross, max_events=None)
        return [
            *([roots] if self._distances or has_delays else []),
            Event(is_unsettled, affect=go_round, max_events=None),
            Event(Failure(faults, tuple(map(int, _FAULTS)))),
        ]

    def first(self, quantities: Array, args: Named) -> Named:
        packing = self._packing
        parts = packing.split(packing.blank.like(np.zeros(len(packing.blank.names))))
        were_true = np.array([event.was_true for event in self._events], float)
        parts = parts._replace(quantities=quantities, triggers=were_true, crossed=parts.crossed - 1)
        return packing.joined(self._refreshed(0, parts._replace(rounds=1, is_astir=1), args))

    def disturbed(self, t: Any, parts: Parts) -> Parts:
        """After an effect from outside the model, which may have changed anything."""
        return _begun(t, parts._replace(crossed=jnp.full_like(parts.crossed, -1), is_astir=1))

    def _values(self, t: Any, y: Named, args: Named) -> Values:
        dtype = y.values.dtype
        return Values(self._packing.reader(jnp.asarray(t, dtype), y.values, args.values), dtype)

    def _refreshed(self, t: Any, parts: Parts, args: Named) -> Parts:
        values = self._values(t, self._packing.joined(parts), args)
        return parts._replace(levels=values.stacked(self._switches.refreshed))

    def _crossed(self, t: Any, y: Named, args: Named, fired: Array) -> Named:
        """The effects of the entries commute, which gives each root a derivative of its own."""
        parts, members = self._packing.split(y), self._switches.members
        fired &= parts.is_astir == 0  # or else the next round sees to them
        changed, levels = fired[: len(members)], parts.levels
        levels = jnp.where(changed, 1 - levels, levels)
        if self._floors:
            own = np.array(self._floors)
            rises, falls, old = changed[own], fired[len(members) :][: len(own)], parts.levels[own]
            asked = self._values(t, y, args).stacked([members[i].decision for i in own])
            lower = jnp.where(falls, jnp.minimum(asked, old - 1), old)
            levels = levels.at[own].set(jnp.where(rises, jnp.maximum(asked, old + 1), lower))
            changed = changed.at[own].set(rises | falls)
        crossed = jnp.where(changed, t, parts.crossed)
        crossed = jnp.where(any_row(changed, self._agenda.nested), -1, crossed)
        return self._packing.joined(_begun(t, parts._replace(levels=levels, crossed=crossed)))

    def _round(self, t: Array, y: Named, args: Named) -> Named:
        old = self._packing.split(y)
        old = old._replace(clock=straight_through(old.clock, t[None]))
        parts = self._refreshed(t, old, args)
        values = self._values(t, self._packing.joined(parts), args)
        no_firing = found = parts, [jnp.array(False)] * 3, jnp.array(False)
        if self._events:
            found = self._with_firings(t, parts, args, values)
        if self._is_dae:  # new levels outdate its unknowns, so nothing reads those in this round
            is_outdated = jnp.any(parts.levels != old.levels)
            found = select(is_outdated, (*no_firing[:2], is_outdated), found)
        parts, faults, executes = found
        holds = jnp.all(values.stacked(self._constraints, bool))
        is_endless = parts.rounds[0] > _MOST_ROUNDS + len(self._events)
        faults = jnp.stack([*faults, is_endless, ~holds & ~executes])
        fault = jnp.where(jnp.any(faults), jnp.argmax(faults) + 1, parts.fault.astype(int))
        rounds = jnp.where(executes, parts.rounds + 1, -parts.rounds)
        return self._packing.joined(parts._replace(rounds=rounds, is_astir=executes, fault=fault))

    def _with_firings(
        self, t: Array, parts: Parts, args: Named, values: Values
    ) -> tuple[Parts, list[Array], Array]:
        """The first three faults, and whether a firing was executed."""
        packing, queue, y = self._packing, self._queue, self._packing.joined(parts)
        clock, quantities = parts.clock[0], parts.quantities
        slope = jnp.zeros_like(quantities)
        if self._field:
            slope = packing.split(self._field(*lax.stop_gradient((t, y, args)))).quantities

        def moved(time: Array) -> Array:
            return shifted_by(straight_through(time - clock, 0 * t), quantities, slope)

        def at(time: Array) -> Reader:
            return packing.reader(time, jnp.append(moved(time), parts.levels), args.values)

        parts, overflows, has_bad_delay = queue.triggered(parts, values, at)
        chosen, is_random, has_no_rank = queue.chosen(parts, values)
        # With nothing left to execute, the state goes back to the loop's time.
        due = jnp.sum(jnp.where(chosen, parts.times, 0))
        time = straight_through(jnp.where(jnp.any(chosen), due, t), t) if self._field else t
        parts = queue.executed(parts._replace(clock=time), chosen, at(time))
        return parts, [overflows, has_bad_delay | has_no_rank, is_random], jnp.any(chosen)


def _begun(t: Any, parts: Parts) -> Parts:
    """With rounds to come."""
    count = jnp.where(is_now(parts.clock, t, _CHATTER_ROUNDINGS), 1 - parts.rounds, 1)
    is_over = parts.rounds < 0
    return parts._replace(
        rounds=jnp.where(is_over, count, parts.rounds), clock=jnp.where(is_over, t, parts.clock)
    )
