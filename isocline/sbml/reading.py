"""From libSBML's model to a `Network`."""

from typing import Any

from .._plumbing.arguments import warn_user
from .formulas import FALSE, ONE, ZERO, Formula, number, symbol, truth
from .mathml import parsed, parsed_number
from .network import ModelEvent, Network, Species
from .refusals import UnsupportedSBML


def network_of(model: Any, text: str) -> Network:
    return _Reader(model).network(text)


class _Reader:
    def __init__(self, model: Any):
        self.model, self.functions = model, model.getListOfFunctionDefinitions()
        self.values: dict[str, float | None] = {}
        self.variables: list[str] = []
        self.ids = {
            x.getId()
            for kind in ("Compartments", "Species", "Parameters", "Reactions")
            for x in getattr(model, f"getListOf{kind}")()
        }
        for reaction in model.getListOfReactions():
            sides = reaction.getListOfReactants(), reaction.getListOfProducts()
            self.ids |= {x.getId() for side in sides for x in side}

    def network(self, text: str) -> Network:
        model, rules = self.model, self.model.getListOfRules()
        compartments = [self.quantity(x, "Size") for x in model.getListOfCompartments()]
        species = {x.getId(): self.species(x) for x in model.getListOfSpecies()}
        parameters = [self.quantity(x, "Value") for x in model.getListOfParameters()]
        reactions = {}
        for reaction in model.getListOfReactions():
            self.add_changes(reaction, species)
            reactions[reaction.getId()] = self.rate(reaction, parameters)
        algebraic = (self.math(x) for x in rules if x.isAlgebraic())
        constraints = (parsed(x, self.functions) for x in model.getListOfConstraints())
        events = [self.event(x, i) for i, x in enumerate(model.getListOfEvents())]
        return Network(
            text=text,
            values=self.values,
            compartments=compartments,
            species=species,
            parameters=parameters,
            variables=self.variables,
            reactions=reactions,
            initial_assignments=self.assignments(model.getListOfInitialAssignments(), "getSymbol"),
            assignment_rules=self.assignments(x for x in rules if x.isAssignment()),
            rate_rules=self.assignments(x for x in rules if x.isRate()),
            algebraic_rules=list(filter(None, algebraic)),
            events=events,
            set_by_events={name for event in events for name in event.assignments},
            constraints=list(map(truth, filter(None, constraints))),
        )

    def math(self, owner: Any, scope: dict[str, str] | None = None) -> Formula | None:
        return parsed_number(owner, self.functions, scope)

    def assignments(self, elements: Any, target: str = "getVariable") -> dict[str, Formula]:
        """SBML gives one with no formula no effect."""
        formulas = {getattr(x, target)(): self.math(x) for x in elements}
        return {name: formula for name, formula in formulas.items() if formula}

    def quantity(self, element: Any, value: str, name: str = "") -> str:
        name, is_set = name or element.getId(), getattr(element, f"isSet{value}")()
        self.values[name] = getattr(element, f"get{value}")() if is_set else None
        self.variables += [] if element.getConstant() else [name]
        return name

    def species(self, element: Any) -> Species:
        starts_as_amount = not element.isSetInitialConcentration()
        self.quantity(element, "InitialAmount" if starts_as_amount else "InitialConcentration")
        compartment = self.model.getCompartment(element.getCompartment())
        is_point = compartment.getSpatialDimensionsAsDouble() == 0
        factor = element.getConversionFactor() or self.model.getConversionFactor()
        return Species(
            compartment=compartment.getId(),
            is_amount=element.getHasOnlySubstanceUnits() or is_point,
            starts_as_amount=starts_as_amount,
            conversion=symbol(factor) if factor else ONE,
            changes=[],
        )

    def add_changes(self, reaction: Any, species: dict[str, Species]) -> None:
        if reaction.getFast():
            raise UnsupportedSBML(
                f"`{reaction.getId()}` is a fast reaction, and those are not supported. Give it a "
                "large rate, or replace it with an algebraic rule for its equilibrium."
            )
        for sign, side in (-1, reaction.getListOfReactants()), (1, reaction.getListOfProducts()):
            for reference in side:
                count, name = self.stoichiometry(reaction, reference), reference.getSpecies()
                if not self.model.getSpecies(name).getBoundaryCondition():
                    species[name].changes.append((reaction.getId(), count * sign))

    def stoichiometry(self, reaction: Any, reference: Any) -> Formula:
        if self.model.getLevel() == 2:
            own = reference.getStoichiometryMath() if reference.isSetStoichiometryMath() else None
            return self.math(own) or number(
                reference.getStoichiometry() / reference.getDenominator()
            )
        if reference.isSetId():
            return symbol(self.quantity(reference, "Stoichiometry"))
        if reference.isSetStoichiometry():
            return number(reference.getStoichiometry())
        name = self.new_id(f"{reaction.getId()}_{reference.getSpecies()}_stoichiometry")
        self.values[name] = None
        return symbol(name)

    def rate(self, reaction: Any, parameters: list[str]) -> Formula:
        """Its local parameters join the `parameters`, under the ids that libSBML would give."""
        law, scope = reaction.getKineticLaw(), {}
        for local in map(law.getParameter, range(law.getNumParameters())) if law else ():
            name = self.new_id(f"{reaction.getId()}_{local.getId()}")
            self.values[name] = local.getValue() if local.isSetValue() else None
            scope[local.getId()] = name
        parameters += scope.values()
        if (rate := self.math(law, scope)) is None:
            warn_user(f"The reaction `{reaction.getId()}` has no kinetic law, so its rate is zero.")
        return rate or ZERO

    def new_id(self, name: str) -> str:
        while name in self.ids or name in self.values:
            name += "_"
        return name

    def event(self, element: Any, place: int) -> ModelEvent:
        trigger = element.getTrigger()
        return ModelEvent(
            name=element.getId() or f"event {place + 1}",
            trigger=truth(parsed(trigger, self.functions) or FALSE),
            was_true=trigger is None or trigger.getInitialValue(),
            is_persistent=trigger is None or trigger.getPersistent(),
            delay=self.math(element.getDelay()),
            priority=self.math(element.getPriority()),
            reads_at_trigger=element.getUseValuesFromTriggerTime(),
            assignments=self.assignments(element.getListOfEventAssignments()),
        )
