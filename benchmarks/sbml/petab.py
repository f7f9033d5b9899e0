"""A model at the values of its PEtab tables, as one text that both libraries read."""

import csv
from pathlib import Path

import libsbml

from .catalogue import Entry


def at_nominal_values(entry: Entry, condition: int) -> libsbml.SBMLDocument:
    """In that row of its table of conditions. Its local parameters become global ones."""
    document = libsbml.readSBMLFromFile(str(entry.sbml))
    if (model := document.getModel()) is None:
        raise ValueError(f"{entry.sbml.name} holds no SBML model")
    options = libsbml.ConversionProperties()
    options.addOption("promoteLocalParameters", True)
    document.convert(options)
    for name, value in _values(entry, condition).items():
        if (parameter := model.getParameter(name)) is not None:
            parameter.setValue(value)
        elif (species := model.getSpecies(name)) is not None:
            is_amount = species.getHasOnlySubstanceUnits()
            (species.setInitialAmount if is_amount else species.setInitialConcentration)(value)
            model.removeInitialAssignment(name)
    return document


def _values(entry: Entry, condition: int) -> dict[str, float]:
    values = {row["parameterId"]: float(row["nominalValue"]) for row in _table(entry.parameters)}
    conditions = _table(entry.conditions) or [{}]
    if condition not in range(len(conditions)):
        raise ValueError(f"{entry.conditions.name} has no row {condition}")
    for name, cell in conditions[condition].items():
        if name not in ("conditionId", "conditionName") and cell:
            values[name] = values[cell] if cell in values else float(cell)
    return values


def _table(path: Path) -> list[dict[str, str]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return list(csv.DictReader(lines, delimiter="\t"))
