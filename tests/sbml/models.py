"""Small SBML files, written from formulas."""

import itertools
import tempfile
from pathlib import Path

import libsbml

import isocline as iso

_FOLDER, _COUNT = tempfile.TemporaryDirectory(), itertools.count()


def set_math(element, formula):
    tree = libsbml.parseL3Formula(str(formula))
    assert tree is not None, libsbml.getLastParseL3Error()
    assert element.setMath(tree) == 0


def created(element, **attributes):
    for name, value in attributes.items():
        if value is not None:
            getattr(element, f"set{name}")(value)
    return element


def event(trigger, delay=None, priority=None, *, fires_at_0=False, flags="", **assignments):
    """`flags` may hold "fleeting" for one that is not persistent, and "late" for late values."""
    return trigger, delay, priority, fires_at_0, flags, assignments


def fill(
    model,
    *,
    compartments=None,
    species=None,
    parameters=None,
    reactions=None,
    initial=None,
    rules=None,
    rates=None,
    algebraic=(),
    unknowns=(),
    events=(),
    functions=None,
    constraints=(),
):
    """A species is a concentration, or a dict of attributes. A reaction is (changes, rate, ...)."""
    rules, rates = rules or {}, rates or {}
    varying = {*rules, *rates, *unknowns, *(name for own in events for name in own[-1])}
    compartments = compartments or ({"cell": 1} if species else {})
    for name, formula in (functions or {}).items():
        set_math(created(model.createFunctionDefinition(), Id=name), formula)
    for name, size in compartments.items():
        created(model.createCompartment(), Id=name, Size=size, Constant=name not in varying)
    for name, own in (species or {}).items():
        flags = dict.fromkeys(["HasOnlySubstanceUnits", "BoundaryCondition", "Constant"], False)
        own = own if isinstance(own, dict) else {"InitialConcentration": own}
        place = {"Id": name, "Compartment": next(iter(compartments))}
        created(model.createSpecies(), **place | flags | own)
    others = dict.fromkeys(x for x in (*rules, *unknowns) if model.getElementBySId(x) is None)
    for name, value in (others | (parameters or {})).items():
        created(model.createParameter(), Id=name, Value=value, Constant=name not in varying)
    for name, (changes, rate, *local) in (reactions or {}).items():
        _add_reaction(model, name, changes, rate, dict(*local))
    for name, formula in (initial or {}).items():
        set_math(created(model.createInitialAssignment(), Symbol=name), formula)
    for formulas, create in (rules, model.createAssignmentRule), (rates, model.createRateRule):
        for name, formula in formulas.items():
            set_math(created(create(), Variable=name), formula)
    for formula in algebraic:
        set_math(model.createAlgebraicRule(), formula)
    for formula in constraints:
        set_math(model.createConstraint(), formula)
    for i, own in enumerate(events):
        _add_event(model, f"E{i}", *own)


def _add_reaction(model, name, changes, rate, local):
    reaction = created(model.createReaction(), Id=name, Reversible=False, Fast=False)
    for species, count in changes.items():
        if count == 0:
            created(reaction.createModifier(), Species=species)
        else:
            reference = reaction.createProduct() if count > 0 else reaction.createReactant()
            created(reference, Species=species, Stoichiometry=abs(count), Constant=True)
    law = reaction.createKineticLaw()
    set_math(law, rate)
    for name, value in local.items():
        create = law.createLocalParameter if model.getLevel() == 3 else law.createParameter
        created(create(), Id=name, Value=value)


def _add_event(model, name, trigger, delay, priority, fires_at_0, flags, assignments):
    own = created(model.createEvent(), Id=name, UseValuesFromTriggerTime="late" not in flags)
    settings = {"InitialValue": not fires_at_0, "Persistent": "fleeting" not in flags}
    set_math(created(own.createTrigger(), **settings), trigger)
    for formula, create in (delay, own.createDelay), (priority, own.createPriority):
        if formula is not None:
            set_math(create(), formula)
    for name, formula in assignments.items():
        set_math(created(own.createEventAssignment(), Variable=name), formula)


def text(level=(3, 2), edit=None, **parts):
    document = libsbml.SBMLDocument(*level)
    fill(document.createModel(), **parts)
    if edit:
        edit(document.getModel())
    return libsbml.writeSBMLToString(document)


def loaded(content):
    path = Path(_FOLDER.name) / f"model{next(_COUNT)}.xml"
    path.write_text(content, encoding="utf-8")
    return iso.sbml.load(path)


def model(**parts):
    return loaded(text(**parts))


DECAY = dict(
    compartments={"cell": 2},
    species={"A": 3, "B": 0},
    parameters={"k": 0.5},
    reactions={"R": ({"A": -1, "B": 2}, "cell * k * A")},
)
