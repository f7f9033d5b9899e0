"""What an SBML model says, in formulas of its ids and with nothing left of libSBML."""

import dataclasses
from typing import NamedTuple

from .formulas import ONE, Formula, symbol


class Species(NamedTuple):
    compartment: str
    is_amount: bool  # as formulas read it; otherwise they read a concentration
    starts_as_amount: bool  # as the file gives it
    conversion: Formula  # from the extent of a reaction to its amount
    # Each reaction that changes it, with the signed stoichiometry. A boundary species has none.
    changes: list[tuple[str, Formula]]

    @property
    def volume(self) -> Formula:
        """Its amount, over what formulas read."""
        return ONE if self.is_amount else symbol(self.compartment)


class ModelEvent(NamedTuple):
    name: str
    trigger: Formula
    was_true: bool  # just before the start
    is_persistent: bool
    delay: Formula | None
    priority: Formula | None
    reads_at_trigger: bool
    assignments: dict[str, Formula]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Network:
    text: str  # of the document, with any submodels flattened
    values: dict[str, float | None]  # of every quantity, as the file gives them
    compartments: list[str]
    species: dict[str, Species]
    parameters: list[str]  # local ones too
    variables: list[str]  # the quantities that are not declared constant
    reactions: dict[str, Formula]
    initial_assignments: dict[str, Formula]
    assignment_rules: dict[str, Formula]
    rate_rules: dict[str, Formula]
    algebraic_rules: list[Formula]
    events: list[ModelEvent]
    set_by_events: set[str]  # even if the events are dropped
    constraints: list[Formula]

    @property
    def free_parameters(self) -> tuple[str, ...]:
        """Those whose values the file gives as numbers."""
        assigned = self.initial_assignments.keys() | self.assignment_rules.keys()
        return tuple(x for x in self.parameters if x not in assigned and self.values[x] is not None)

    @property
    def formulas(self) -> list[Formula]:
        tables = self.reactions, self.initial_assignments, self.assignment_rules, self.rate_rules
        found = [x for table in tables for x in table.values()]
        found += [count for species in self.species.values() for _, count in species.changes]
        for event in self.events:
            found += filter(None, [event.trigger, event.delay, event.priority])
            found += event.assignments.values()
        return [*found, *self.algebraic_rules, *self.constraints]
