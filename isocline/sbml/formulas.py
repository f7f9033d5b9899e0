"""Formulas as a graph in which equal parts are one node. Nothing here recurses."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy.special

Node = TypeVar("Node", bound=Hashable)

RELATIONS = frozenset({"greater", "greater_equal"})
_CONNECTIVES = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})
_LOGICAL = RELATIONS | _CONNECTIVES | {"isfinite"}
# These are not NumPy's. The `value` of a sum holds its weights.
_UNFOLDED = {"delay", "slope", "frozen", "tainted", "sum"}


class Formula:
    """An operation on formulas, named as in NumPy; or a leaf, whose `op` is its kind.

    Attributes:
        value: A leaf's number or name.
        kinds: Those of all the leaves below it, and "delay" if one is there.
    """

    __slots__ = ("op", "args", "value", "kinds", "__weakref__")

    def __init__(self, op: str, args: tuple["Formula", ...], value: Any):
        self.op, self.args, self.value = op, args, value
        own = frozenset([op] if op == "delay" or not args else [])
        self.kinds: frozenset[str] = own.union(*(arg.kinds for arg in args))

    @property
    def is_number(self) -> bool:
        return self.op == "number"

    def __add__(self, other: "Operand") -> "Formula":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Formula":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Formula":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Formula":
        return apply("divide", self, other)

    def __neg__(self) -> "Formula":
        return apply("negative", self)

    def __abs__(self) -> "Formula":
        return apply("abs", self)

    def __gt__(self, other: "Operand") -> "Formula":
        return apply("greater", self, other)

    def __ge__(self, other: "Operand") -> "Formula":
        return apply("greater_equal", self, other)

    def __and__(self, other: "Operand") -> "Formula":
        return apply("logical_and", self, other)

    def __or__(self, other: "Operand") -> "Formula":
        return apply("logical_or", self, other)

    def __invert__(self) -> "Formula":
        return apply("logical_not", self)


Operand = Formula | float

_NODES: weakref.WeakValueDictionary[Hashable, Formula] = weakref.WeakValueDictionary()


def _node(op: str, args: tuple[Formula, ...], value: Any) -> Formula:
    key = op, args, repr(value)  # NaN equals nothing, and True equals 1
    return _NODES.get(key) or _NODES.setdefault(key, Formula(op, args, value))


def leaf(kind: str, name: Any = None) -> Formula:
    return _node(kind, (), name)


def number(value: Any) -> Formula:
    return leaf("number", bool(value) if isinstance(value, bool | np.bool_) else float(value))


def symbol(name: str) -> Formula:
    return leaf("symbol", name)


TIME, ZERO, ONE, TRUE, FALSE = leaf("time"), number(0), number(1), number(True), number(False)


def is_constant(formula: Formula) -> bool:
    return formula.kinds <= {"number", "value", "unset"}


def _is_logical(x: Formula) -> bool:
    return x.op in _LOGICAL or x is TRUE or x is FALSE


def equal(a: Formula, b: Operand) -> Formula:
    return (a >= b) & apply("greater_equal", b, a)


def truth(x: Formula) -> Formula:
    """SBML lets a number stand for a condition, and a condition for 0 or 1."""
    return x if _is_logical(x) else ~equal(x, 0)


def numeric(x: Formula) -> Formula:
    return where(x, 1, 0) if _is_logical(x) else x


def where(condition: Formula, a: Operand, b: Operand) -> Formula:
    return apply("where", condition, a, b)


def total(terms: Iterable[Formula]) -> Formula:
    return functools.reduce(Formula.__add__, terms, ZERO)


def apply(op: str, *operands: Operand, value: Any = None) -> Formula:
    """The operation, simplified only in ways that keep its rounding."""
    conditions = len(operands) if op in _CONNECTIVES else int(op == "where")
    args = tuple(
        (truth if i < conditions else numeric)(x if isinstance(x, Formula) else number(x))
        for i, x in enumerate(operands)
    )
    if op not in _UNFOLDED and all(x.is_number for x in args):
        function = scipy.special.gamma if op == "gamma" else getattr(np, op)
        with np.errstate(all="ignore"):
            return number(np.asarray(function(*(x.value for x in args)))[()])
    a, b = args[0], args[-1]
    if op == "where" and (a.is_number or args[1] is b):
        return b if a is FALSE else args[1]
    neutral = _NEUTRAL.get(op)
    if b is neutral:
        return a
    if a is neutral and op in ("add", "multiply", "logical_and", "logical_or"):
        return b
    if op == "subtract" and a is ZERO:
        return -b
    if (op == "multiply" and ZERO in args) or (op == "divide" and a is ZERO):
        return ZERO
    return _node(op, args, value)


_NEUTRAL = {"add": ZERO, "subtract": ZERO, "multiply": ONE, "divide": ONE, "power": ONE}
_NEUTRAL |= {"logical_and": TRUE, "logical_or": FALSE}


class Circular(ValueError):
    """Its argument lists the nodes that lead to the circle, and those in it."""


def ordered(
    roots: Iterable[Node], operands: Callable[[Any], Iterable[Node]] = lambda x: x.args
) -> list[Node]:
    """Each node that the `roots` reach, once, and after its operands."""
    done: dict[Node, None] = {}
    path: dict[Any, Any] = {None: iter(roots)}
    while path:
        node, rest = next(reversed(path.items()))
        following = next((x for x in rest if x not in done), None)
        if following is None:
            del path[node]
            done[node] = None
        elif following in path:
            raise Circular(list(path)[1:])
        else:
            path[following] = iter(operands(following))
    return list(done)[:-1]


def leaves(roots: Iterable[Formula], *kinds: str) -> list[Formula]:
    def operands(x: Formula) -> Sequence[Formula]:
        return () if x.kinds.isdisjoint(kinds) else x.args

    return [x for x in ordered(roots, operands) if x.op in kinds]


def rebuilt(node: Formula, args: Sequence[Formula]) -> Formula:
    return node if tuple(args) == node.args else apply(node.op, *args, value=node.value)


Rule = Callable[[Formula, list[Formula]], Formula]


class Rewriting:
    """Rewrites formulas from the leaves up, and remembers what it has done.

    A node in `definitions` becomes the rewriting of its definition. Any other becomes
    `rule(node, its new operands)`.
    """

    def __init__(self, definitions: Mapping[Formula, Formula] | None = None, rule: Rule = rebuilt):
        self._definitions, self._rule = definitions or {}, rule
        self._done: dict[Formula, Formula] = {}

    def __call__(self, formula: Formula) -> Formula:
        done, definitions = self._done, self._definitions
        if formula in done:
            return done[formula]

        def operands(x: Formula) -> Sequence[Formula]:
            return () if x in done else [definitions[x]] if x in definitions else x.args

        for x in ordered([formula], operands):
            if x in definitions:
                done[x] = done[definitions[x]]
            elif x not in done:
                done[x] = self._rule(x, [done[arg] for arg in x.args])
        return done[formula]


def replacing(replacements: Mapping[Formula, Formula]) -> Rewriting:
    """Replaces all at once, so that a replacement may hold the node that it replaces."""
    return Rewriting(rule=lambda x, args: replacements.get(x) or rebuilt(x, args))


def affine(formula: Formula, x: Formula) -> tuple[Formula, Formula] | None:
    """`a` and `b` free of `x` such that the formula is `a x + b`, if its form shows that."""
    parts: dict[Formula, tuple[Formula, Formula]] = {}
    for node in ordered([formula]):
        own = [parts[arg] for arg in node.args]
        moves = [slope is not ZERO for slope, _ in own]
        if node is x:
            parts[node] = ONE, ZERO
        elif not any(moves):
            parts[node] = ZERO, rebuilt(node, [rest for _, rest in own])
        elif node.op in ("add", "subtract", "negative"):
            slopes, rests = zip(*own)
            parts[node] = apply(node.op, *slopes), apply(node.op, *rests)
        elif node.op in ("multiply", "divide") and not moves[1]:
            parts[node] = apply(node.op, own[0][0], own[1][1]), apply(node.op, own[0][1], own[1][1])
        elif node.op == "multiply" and not moves[0]:
            parts[node] = own[0][1] * own[1][0], own[0][1] * own[1][1]
        else:
            return None
    return parts[formula]


def factored(formula: Formula) -> tuple[float, Formula]:
    """A product as its numbers, such as the sizes of compartments, and the rest."""
    parts: dict[Formula, tuple[Formula, Formula]] = {}
    products = "multiply", "divide", "negative"
    for node in ordered([formula], lambda x: x.args if x.op in products else ()):
        if node.op in products:
            numbers, rests = zip(*(parts[arg] for arg in node.args))
            rest = rests[0] if node.op == "negative" else apply(node.op, *rests)
            parts[node] = apply(node.op, *numbers), rest
        else:
            parts[node] = (node, ONE) if node.is_number else (ONE, node)
    return parts[formula][0].value, parts[formula][1]
