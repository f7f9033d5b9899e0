"""From a file to one valid model with no submodels and no functions, by libSBML."""

import gzip
import urllib.parse
import zlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import libsbml  # pyright: ignore[reportMissingImports]

from .refusals import InvalidSBML, UnsupportedSBML
from .screening import attribute, screen

_MOST_MESSAGES = 5
# libSBML's search for circles takes the fourth power of a chain's length. So beyond this many
# assignments it is shown none of their formulas, and `Equations` finds any circle.
_FEW_ASSIGNMENTS = 100
# None of these bears on the equations, and many published models fail them.
_UNCHECKED = (
    libsbml.LIBSBML_CAT_UNITS_CONSISTENCY,
    libsbml.LIBSBML_CAT_SBO_CONSISTENCY,
    libsbml.LIBSBML_CAT_MODELING_PRACTICE,
)


def text_of(path: Path, seen: frozenset[Path] = frozenset()) -> str:
    """The file's text, once it and the files that it refers to have been screened."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            text = file.read()
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, UnicodeError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InvalidSBML(
            f"{path.name} is not well-formed XML in UTF-8, or that compressed as `.gz`: {error}."
        ) from None
    screen(root, path.name)
    seen |= {path.resolve()}
    for element in root.iterfind(".//{*}externalModelDefinition"):
        if (source := _local(attribute(element, "source") or "", path)).resolve() not in seen:
            text_of(source, seen)
    return text


def _local(source: str, referrer: Path) -> Path:
    address = urllib.parse.urlsplit(source)
    if address.netloc or address.scheme not in ("", "file"):
        raise UnsupportedSBML(
            f"{referrer.name} takes an external model from {source}, and nothing is fetched from a "
            "network. Save that file beside this one, and give its name as the `source`."
        )
    if not (path := referrer.parent / address.path).is_file():
        raise InvalidSBML(f"{referrer.name} takes an external model from {path}, which is missing.")
    return path


def prepared(text: str, path: Path) -> tuple[Any, str]:
    """The document, and a text that gives it again with no other file."""
    # Without a declaration libSBML would add one on a line of its own, and miscount the others.
    body = text.partition("?>")[2] if text.startswith("<?xml ") else text
    document = libsbml.readSBMLFromString(f'<?xml version="1.0" encoding="UTF-8"?>{body}')
    document.setLocationURI(f"file:{path.absolute()}")
    _require_supported(document, path.name)
    _require_no_errors(document, path.name)
    if document.getModel() is None:
        raise InvalidSBML(f"{path.name} holds no model.")
    _validate(document, path.name)
    if document.isPackageEnabled("comp"):
        options = libsbml.ConversionProperties()
        options.addOption("flatten comp", True)
        options.addOption("performValidation", False)
        options.addOption("stripUnflattenablePackages", False)
        _require_success(document.convert(options), document, path.name, "flatten its submodels")
        _require_supported(document, path.name)
        text = libsbml.writeSBMLToString(document)
    return document, text


def _validate(document: Any, name: str) -> None:
    for category in _UNCHECKED:
        document.setConsistencyChecks(category, False)
    if len(_assignments(document)) > _FEW_ASSIGNMENTS:
        blank = document.clone()
        for assignment in _assignments(blank):
            assignment.setMath(libsbml.parseL3Formula("0"))
        _validate_as_set(blank, name)
        document.setConsistencyChecks(libsbml.LIBSBML_CAT_GENERAL_CONSISTENCY, False)
    _validate_as_set(document, name)


def _assignments(document: Any) -> list:
    model = document.getModel()
    rules = (x for x in model.getListOfRules() if x.isAssignment())
    return [*rules, *model.getListOfInitialAssignments()]


def _validate_as_set(document: Any, name: str) -> None:
    document.checkConsistency()
    _require_no_errors(document, name)


def _require_success(status: int, document: Any, name: str, task: str) -> None:
    if status != libsbml.LIBSBML_OPERATION_SUCCESS:
        _require_no_errors(document, name)
        raise InvalidSBML(f"{name}: libSBML could not {task}.")


def _require_no_errors(document: Any, name: str) -> None:
    found = (document.getError(i) for i in range(document.getNumErrors()))
    errors = [x for x in found if x.getSeverity() >= libsbml.LIBSBML_SEV_ERROR]
    lines = [f"line {x.getLine()}: {' '.join(x.getMessage().split())}" for x in errors]
    if len(lines) > _MOST_MESSAGES:
        lines[_MOST_MESSAGES:] = [f"and {len(lines) - _MOST_MESSAGES} more errors."]
    if lines:
        raise InvalidSBML("\n".join([f"{name} is not valid SBML.", *lines]))


def _require_supported(document: Any, name: str) -> None:
    if document.getLevel() == 1:
        raise UnsupportedSBML(f"{name} is SBML Level 1. Convert it to Level 2 or 3.")
    spaces = document.getNamespaces()
    for uri in map(spaces.getURI, range(spaces.getLength())):
        parts = uri.partition("/sbml/level3/")[2].split("/")  # version, package, its version
        if len(parts) == 3 and parts[1] != "comp" and document.getPackageRequired(uri):
            raise UnsupportedSBML(
                f"{name} requires the package `{parts[1]}`, which is unsupported."
            )
    model = document.getModel()
    # Kinetic models use this package too, for charges and chemical formulas.
    if model is not None and (fbc := model.getPlugin("fbc")) is not None:
        has_rates = all(x.isSetKineticLaw() for x in model.getListOfReactions())
        if fbc.getNumObjectives() or fbc.getNumFluxBounds() or not has_rates:
            raise UnsupportedSBML(
                f"{name} is a flux balance model (the package `fbc`), which is unsupported. It "
                "needs a linear program, not a differential equation."
            )
