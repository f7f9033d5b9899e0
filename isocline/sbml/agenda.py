"""What is known of a model's events before a solve: the room they need, and whose order matters."""

import itertools
from collections.abc import Sequence

import numpy as np

from .equations import Equations, Firing
from .formulas import Formula, is_constant, leaves, ordered
from .refusals import UnsupportedSBML
from .rounding import moves
from .state import Parts
from .switches import Switches, line_in_time


def formulas_of(firing: Firing) -> list[Formula]:
    event = firing.event
    own = event.trigger, event.delay, event.priority, *firing.kept, *firing.updates.values()
    return list(filter(None, own))


def states_in(formulas: Sequence[Formula | None]) -> set[Formula]:
    return set(leaves(filter(None, formulas), "state", "discrete"))


class Agenda:
    """Each event has *slots*, for its firings that have been triggered and not yet executed.

    Attributes:
        owners: The event of each slot.
        kept: The slot and the index among its event's `kept` of each value that is stored.
        conflicts: Which pairs of events could not be executed in either order.
        outdates: For each event, the switches whose levels it may change.
        nested: For each switch, those whose levels it may change.
        triggered_by: For each event, the switches in its trigger, padded with −1.
    """

    def __init__(self, equations: Equations, switches: Switches, max_pending: int):
        self._equations, firings = equations, equations.firings
        self._algebraic = [equations.slopes[x] for x in equations.unknowns]
        for firing in firings:
            if any("past" in x.kinds for x in formulas_of(firing)):
                raise UnsupportedSBML(
                    f"`{firing.event.name}` reads an earlier state, and `delay` is not supported "
                    "within an event. The event's own delay is."
                )
        counts = [max_pending if self._may_queue(x) else 1 for x in firings]
        # JAX remembers how it converted an array, so int64 would not survive a change of x64.
        self.owners = np.repeat(np.arange(len(firings), dtype=np.int32), counts)
        self.kept = [(i, j) for i, e in enumerate(self.owners) for j in range(len(firings[e].kept))]
        self.conflicts = self._conflicts()

        inputs = [self._with_rules(x.node.args) for x in switches.members]
        reads, count = list(map(states_in, inputs)), len(inputs)
        self.outdates = np.zeros((len(firings), count), bool)
        for i, firing in enumerate(firings):
            self.outdates[i] = [not own.isdisjoint(firing.updates) for own in reads]
        columns = itertools.zip_longest(
            *(switches.within([x.event.trigger]) for x in firings), fillvalue=-1
        )
        self.triggered_by = np.array(list(columns), int).T
        self.nested = np.zeros((count, count), bool)
        for i, own in enumerate(inputs):
            self.nested[[j for j in switches.within(own) if j != i], i] = True

    def names(self, quantities: list[str]) -> Parts:
        """Of the entries of the state, for the message of a failure."""
        events = [firing.event.name for firing in self._equations.firings]
        switches = [f"switch {i + 1}" for i in range(len(self.nested))]
        slots = [events[e] for e in self.owners]
        kept = [f"a value of {slots[i]}" for i, _ in self.kept]
        times = [f"the time of {name}" for name in slots]
        own = quantities, switches, switches, events, slots, times, kept
        return Parts(*own, *([name] for name in Parts._fields[len(own) :]))

    def _with_rules(self, formulas: Sequence[Formula | None]) -> list[Formula]:
        """The unknowns of a DAE depend on all that its rules read."""
        is_coupled = not states_in(formulas).isdisjoint(self._equations.unknowns)
        return [*filter(None, formulas), *(self._algebraic if is_coupled else ())]

    def _may_queue(self, firing: Firing) -> bool:
        """Whether it could be triggered again before it is executed."""
        event = firing.event
        parts = ordered([event.trigger], lambda x: x.args if x.op == "logical_and" else ())
        factors = (x for x in parts if x.op != "logical_and")
        is_interval = all(is_constant(x) or (moves(x) and line_in_time(x)) for x in factors)
        if is_interval or not event.is_persistent:
            return False
        reads = states_in(self._with_rules([event.trigger]))
        others = (x for x in self._equations.firings if x is not firing)
        return event.delay is not None or any(not reads.isdisjoint(x.updates) for x in others)

    def _conflicts(self) -> np.ndarray:
        firings = self._equations.firings
        conflicts = np.zeros((len(firings),) * 2, bool)
        watched = [
            states_in(self._with_rules([x.event.trigger, x.event.priority])) for x in firings
        ]
        ranked = [i for i, x in enumerate(firings) if x.event.priority is not None]

        def disturbs(a: Firing, b: Firing) -> bool:
            own = b.event.priority, None if b.event.is_persistent else b.event.trigger
            reads = states_in(self._with_rules([*own, *b.updates.values()]))
            return not a.updates.keys().isdisjoint(reads | b.updates.keys())

        for i, j in itertools.combinations(ranked, 2):
            a, b = firings[i], firings[j]
            is_seen = any(x & a.updates.keys() and x & b.updates.keys() for x in watched)
            conflicts[i, j] = conflicts[j, i] = is_seen or disturbs(a, b) or disturbs(b, a)
            timing = [(x.trigger, x.delay, x.priority) for x in (a.event, b.event)]
            if conflicts[i, j] and timing[0] == timing[1]:
                raise UnsupportedSBML(
                    f"`{a.event.name}` and `{b.event.name}` affect each other, and have the same "
                    "trigger and priority. SBML then asks for a random event order, which is not "
                    "supported. Give them different priorities."
                )
        return conflicts
