"""Limits that keep libSBML safe: it recurses over formulas, and copies all that it expands."""

from collections import Counter
from typing import NamedTuple
from xml.etree.ElementTree import Element

from .formulas import Circular, ordered
from .refusals import InvalidSBML

DEEPEST = 2_000  # libSBML overflows a stack of 8 MB at some 10,000
MOST_ADDED = 500_000  # elements, by expanding functions and submodels


class _Extent(NamedTuple):
    depth: int
    size: int  # in elements
    uses: Counter  # of each name, within a function


_NO_USES: Counter = Counter()


def tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def attribute(element: Element, name: str) -> str | None:
    """In whichever namespace."""
    return next((v for key, v in element.items() if key.rpartition("}")[2] == name), None)


def screen(root: Element, name: str) -> None:
    """Refuses a document that would be too deep or too large once it is expanded."""
    targets, arguments = _references(root)
    try:
        elements = ordered([root], lambda x: [*x, targets[x]] if x in targets else x)
    except Circular:
        raise InvalidSBML(f"{name}: a function or a submodel refers to itself.") from None
    extents: dict[Element, _Extent] = {}
    for element in elements:
        parts = [extents[child] for child in element]
        depth, size = 1 + max([part.depth for part in parts], default=0), 1
        if (target := targets.get(element)) is not None:
            body = extents[target]
            depth, size = depth + body.depth, body.size
            # Each argument is copied as often as the body names it, but for its declaration.
            copies = [body.uses[_name_in(x)] - 1 for x in target if tag(x) == "bvar"]
            parts = [_copied(part, count) for part, count in zip(parts[1:], copies)]
        elif parts and tag(element[0]) in ("plus", "times"):  # libSBML nests their terms in pairs
            depth += len(parts) - 3
        uses = Counter([arguments[element]]) if element in arguments else _NO_USES
        for part in parts:
            size, uses = size + part.size, uses + part.uses if part.uses else uses
        extents[element] = _Extent(depth, size, uses)
        if depth > DEEPEST:
            raise InvalidSBML(
                f"{name} nests a formula more than {DEEPEST:,} deep, which is the limit. Each term "
                "of a sum or a product counts as a level. Split the formula with assignment rules."
            )
        if size > len(elements) + MOST_ADDED:
            raise InvalidSBML(
                f"{name} would grow by more than {MOST_ADDED:,} elements, which is the limit, if "
                "its functions and submodels were expanded. Use assignment rules for shared parts."
            )


def _copied(part: _Extent, count: int) -> _Extent:
    uses = Counter({name: count * own for name, own in part.uses.items()})
    return _Extent(part.depth, count * part.size, uses)


def _name_in(element: Element) -> str:
    return "".join(element.itertext()).strip()


def _references(root: Element) -> tuple[dict[Element, Element], dict[Element, str]]:
    """What each call and submodel expands to, and the names within functions."""
    models = {attribute(x, "id"): x for x in root.iter() if tag(x) in ("model", "modelDefinition")}
    targets, arguments = {}, {}
    for model in models.values():
        definitions = model.iterfind(".//{*}functionDefinition")
        functions = {x.get("id"): y for x in definitions for y in x.iterfind(".//{*}lambda")}
        for function in functions.values():
            arguments |= {x: _name_in(x) for x in function.iterfind(".//{*}ci")}
        for x in model.iterfind(".//{*}submodel"):
            targets[x] = models.get(attribute(x, "modelRef"))
        for x in model.iterfind(".//{*}apply"):
            targets[x] = functions.get(_name_in(x[0])) if len(x) and tag(x[0]) == "ci" else None
    return {x: target for x, target in targets.items() if target is not None}, arguments
