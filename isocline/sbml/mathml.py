"""From libSBML's trees to formulas, in as few operations as express all of SBML's MathML."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import libsbml  # pyright: ignore[reportMissingImports]

from .formulas import (
    FALSE,
    ONE,
    TIME,
    TRUE,
    ZERO,
    Formula,
    apply,
    equal,
    leaf,
    number,
    numeric,
    symbol,
    where,
)
from .refusals import InvalidSBML, UnsupportedSBML

_AVOGADRO = 6.02214179e23  # as SBML Level 3 fixes it


def _of(op: str) -> Callable[..., Formula]:
    return functools.partial(apply, op)


def _folded(op: str, empty: Formula) -> Callable[..., Formula]:
    return lambda *xs: functools.reduce(_of(op), xs or [empty])


def _chained(relation: Callable[[Formula, Formula], Formula]) -> Callable[..., Formula]:
    return lambda *xs: _folded("logical_and", TRUE)(*(relation(*x) for x in itertools.pairwise(xs)))


def _piecewise(*xs: Formula) -> Formula:
    value = xs[-1] if len(xs) % 2 else number(math.nan)
    for branch, condition in reversed(list(zip(xs[::2], xs[1::2]))):
        value = where(condition, branch, value)
    return value


def _ceiling(x: Formula) -> Formula:
    return -apply("floor", -x)


def _quotient(a: Formula, b: Formula) -> Formula:
    return where(a / b >= 0, 1, -1) * apply("floor", abs(a / b))


def _remainder(a: Formula, b: Formula) -> Formula:
    return a - where(apply("isfinite", b), b, 0) * _quotient(a, b)


def _root(degree: Formula, x: Formula) -> Formula:
    if degree is number(2):
        return apply("sqrt", x)
    if degree.is_number and degree.value % 2 == 1:  # which is real for a negative number too
        return apply("sign", x) * apply("power", abs(x), ONE / degree)
    return apply("power", x, ONE / degree)


def _log(base: Formula, x: Formula) -> Formula:
    if base.is_number and base.value in (2, 10):
        return apply(f"log{base.value:g}", x)
    return apply("log", x) / apply("log", base)


def _rate_of(x: Formula) -> Formula:
    if x.op != "symbol":
        raise InvalidSBML("`rateOf` must be applied to an id, but a function passes it a formula.")
    return leaf("rate", x.value)


_OPERATIONS: dict[str, Callable[..., Formula]] = {
    "NAME_TIME": lambda: TIME,
    "NAME_AVOGADRO": lambda: number(_AVOGADRO),
    "CONSTANT_E": lambda: number(math.e),
    "CONSTANT_PI": lambda: number(math.pi),
    "CONSTANT_TRUE": lambda: TRUE,
    "CONSTANT_FALSE": lambda: FALSE,
    "PLUS": _folded("add", ZERO),
    "TIMES": _folded("multiply", ONE),
    "MINUS": lambda a, b=None: -a if b is None else a - b,
    "DIVIDE": _of("divide"),
    "POWER": _of("power"),
    "FUNCTION_POWER": _of("power"),
    "FUNCTION_ROOT": lambda *xs: _root(*(number(2), *xs)[-2:]),
    "FUNCTION_ABS": _of("abs"),
    "FUNCTION_EXP": _of("exp"),
    "FUNCTION_LN": _of("log"),
    "FUNCTION_LOG": lambda *xs: _log(*(number(10), *xs)[-2:]),
    "FUNCTION_FLOOR": _of("floor"),
    "FUNCTION_CEILING": _ceiling,
    "FUNCTION_FACTORIAL": lambda x: apply("gamma", x + 1),
    "FUNCTION_QUOTIENT": _quotient,
    "FUNCTION_REM": _remainder,
    "FUNCTION_MIN": _folded("minimum", number(math.inf)),
    "FUNCTION_MAX": _folded("maximum", number(-math.inf)),
    "FUNCTION_PIECEWISE": _piecewise,
    "FUNCTION_DELAY": _of("delay"),
    "FUNCTION_RATE_OF": _rate_of,
    "LOGICAL_AND": lambda *xs: _folded("logical_and", TRUE)(TRUE, *xs),
    "LOGICAL_OR": lambda *xs: _folded("logical_or", FALSE)(FALSE, *xs),
    "LOGICAL_XOR": lambda *xs: _folded("logical_xor", FALSE)(FALSE, *xs),
    "LOGICAL_NOT": Formula.__invert__,
    "LOGICAL_IMPLIES": lambda a, b: ~a | b,
    "RELATIONAL_EQ": _chained(equal),
    "RELATIONAL_NEQ": lambda a, b: ~equal(a, b),
    "RELATIONAL_GT": _chained(lambda a, b: a > b),
    "RELATIONAL_GEQ": _chained(lambda a, b: a >= b),
    "RELATIONAL_LT": _chained(lambda a, b: b > a),
    "RELATIONAL_LEQ": _chained(lambda a, b: b >= a),
}
for _name, _reciprocal in ("sin", "csc"), ("cos", "sec"), ("tan", "cot"):
    for _own, _other in (_name, _reciprocal), (f"{_name}h", f"{_reciprocal}h"):
        _OPERATIONS |= {
            f"FUNCTION_{_own}".upper(): _of(_own),
            f"FUNCTION_ARC{_own}".upper(): _of(f"arc{_own}"),
            f"FUNCTION_{_other}".upper(): lambda x, op=_own: ONE / apply(op, x),
            f"FUNCTION_ARC{_other}".upper(): lambda x, op=_own: apply(f"arc{op}", ONE / x),
        }
_BY_TYPE = {getattr(libsbml, f"AST_{name}"): own for name, own in _OPERATIONS.items()}


def parsed(owner: Any, functions: Any, scope: Mapping[str, str] | None = None) -> Formula | None:
    """The `math` of an element, if it has any. `scope` gives the ids of local parameters."""
    if owner is None or not owner.isSetMath():
        return None
    root = owner.getMath().deepCopy()
    libsbml.SBMLTransforms.replaceFD(root, functions)
    nodes = [root]
    counts = []
    for node in nodes:  # breadth first, so that the operands of a node lie side by side
        counts.append(node.getNumChildren())
        nodes += map(node.getChild, range(counts[-1]))
    formulas, end = [ZERO] * len(nodes), len(nodes)
    for i in reversed(range(len(nodes))):
        node, operands, end = nodes[i], formulas[end - counts[i] : end], end - counts[i]
        if (kind := node.getType()) == libsbml.AST_NAME:
            name: str = node.getName()
            formulas[i] = symbol((scope or {}).get(name, name))
        elif kind in _BY_TYPE:
            formulas[i] = _BY_TYPE[kind](*operands)
        elif node.isNumber():
            formulas[i] = number(node.getValue())
        else:
            raise UnsupportedSBML(
                f"The function `{node.getName()}`, on line {owner.getLine()}, is not supported or "
                "has no definition."
            )
    return formulas[0]


def parsed_number(
    owner: Any, functions: Any, scope: Mapping[str, str] | None = None
) -> Formula | None:
    formula = parsed(owner, functions, scope)
    return formula and numeric(formula)
