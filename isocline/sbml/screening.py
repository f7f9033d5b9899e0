"""Limits that keep libSBML safe: it recurses over formulas, and copies all that it expands."""

from collections import Counter
from typing import NamedTuple
from xml.etree.ElementTree import Element

from .formulas import Circular, ordered
from .refusals import InvalidSBML

DEEPEST = 2_000  # libSBML overflows a stack of 8 MB at some 10,000
MOST_ADDED = 500_000  # elements, by expanding functions and submodels

_OTHER = ""  # counts the elements that are not names


class _Extent(NamedTuple):
    depth: int
    counts: Counter  # of the elements, by the argument of a function that they name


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
        depth = 1 + max((part.depth for part in parts), default=0)
        copies, counts = [1] * len(parts), Counter({arguments.get(element, _OTHER): 1})
        if (target := targets.get(element)) is not None:
            body = extents[target]
            names = [_name_in(x) for x in target if tag(x) == "bvar"]
            uses = [max(body.counts[x] - 1, 0) for x in names]  # one of them declares it
            copies = [0, *uses, *copies] if tag(element) == "apply" else copies
            depth, counts[_OTHER] = depth + body.depth, body.counts.total()
        elif parts and tag(element[0]) in ("plus", "times"):  # libSBML nests their terms in pairs
            depth += len(parts) - 3
        for count, part in zip(copies, parts):
            for key, own in part.counts.items():
                counts[key] += count * own
        extents[element] = _Extent(depth, counts)
        if depth > DEEPEST:
            raise InvalidSBML(
                f"{name} nests a formula more than {DEEPEST:,} deep, which is the limit. Each term "
                "of a sum or a product counts as a level. Split the formula with assignment rules."
            )
        if counts.total() > len(elements) + MOST_ADDED:
            raise InvalidSBML(
                f"{name} would grow by more than {MOST_ADDED:,} elements, which is the limit, if "
                "its functions and submodels were expanded. Use assignment rules for shared parts."
            )


def _name_in(element: Element) -> str:
    return "".join(element.itertext()).strip()


def _references(root: Element) -> tuple[dict[Element, Element], dict[Element, str]]:
    """What each call and submodel expands to, and the names within functions."""
    models = {attribute(x, "id"): x for x in root.iter() if tag(x) in ("model", "modelDefinition")}
    targets, arguments = {}, {}
    for model in models.values():
        definitions = [x for x in model.iter() if tag(x) == "functionDefinition"]
        functions = {x.get("id"): y for x in definitions for y in x.iter() if tag(y) == "lambda"}
        for function in functions.values():
            arguments |= {x: _name_in(x) for x in function.iter() if tag(x) == "ci"}
        for x in model.iter():
            if tag(x) == "submodel":
                targets[x] = models.get(attribute(x, "modelRef"))
            elif tag(x) == "apply" and len(x) and tag(x[0]) == "ci":
                targets[x] = functions.get(_name_in(x[0]))
    return {x: target for x, target in targets.items() if target is not None}, arguments
