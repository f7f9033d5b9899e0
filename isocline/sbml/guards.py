"""Rewritings that keep a formula's derivatives from being zero times infinity."""

import math
from collections.abc import Callable, Iterable

from .formulas import (
    Formula,
    Rewriting,
    apply,
    equal,
    is_constant,
    ordered,
    rebuilt,
    total,
    where,
)

# Their values and slopes are finite wherever their operands are.
_TAME = {"add", "subtract", "multiply", "negative", "abs", "minimum", "maximum", "sin", "cos"}
_TAME |= {"tanh", "floor", "sign", "where", "sum", "tainted"}


def guarding() -> Callable[[Formula], Formula]:
    """Cuts the derivatives of each branch that is not taken, and those beneath a singular point.

    `piecewise(sqrt(x), x > 0, 0)` is an example of the first. At `x = 0`, `(x / K)^0.5` and
    `1 / (1 + K / x)` are zero whatever `K` is, so only a change of `x` itself gives NaN.
    """
    rules = _with_infinite_divisor, _with_branches_cut, _with_root_of_zero
    first, second, third = (
        Rewriting(rule=lambda x, args, rule=rule: rule(rebuilt(x, args))) for rule in rules
    )
    return lambda formula: third(second(first(formula)))


def _with_branches_cut(node: Formula) -> Formula:
    if node.op != "where":
        return node
    condition, a, b = node.args
    return where(condition, _cut_unless(condition, a), _cut_unless(~condition, b))


def _cut_unless(is_taken: Formula, formula: Formula) -> Formula:
    done: dict[Formula, Formula] = {}  # the nodes at and above a wild one

    def cut(x: Formula) -> Formula:
        return done.get(x) or (x if x.is_number else apply("frozen", x, is_taken))

    for x in ordered([formula], lambda x: () if x.op == "where" else x.args):
        if x.args and x.op != "where" and (x.op not in _TAME or done.keys() & x.args):
            done[x] = rebuilt(x, list(map(cut, x.args)))
    return done.get(formula, formula)


def _with_root_of_zero(node: Formula) -> Formula:
    if node.op not in ("sqrt", "power"):
        return node
    base, *exponent = node.args
    if base.is_number or any(x.is_number and not 0 < x.value < 1 for x in exponent):
        return node
    is_singular = equal(base, 0)
    for x in exponent:
        is_singular &= (x > 0) & ~(x >= 1)
    regular = rebuilt(node, [apply("frozen", base, ~is_singular), *exponent])
    return where(is_singular, _tainted_by(_factors(base)), regular)


def _with_infinite_divisor(node: Formula) -> Formula:
    """A quotient such as `x / K`, of what changes over a constant, is taken to be finite."""
    if node.op != "divide":
        return node
    dividend, divisor = node.args
    quotients = (x.args for x in ordered([divisor]) if x.op == "divide")
    inner = [b for a, b in quotients if not b.is_number and (is_constant(a) or not is_constant(b))]
    if not inner:
        return node
    zero = apply("frozen", dividend) / math.inf
    return where(abs(divisor) >= math.inf, zero + _tainted_by(_factors(*inner)), node)


def _factors(*formulas: Formula) -> list[Formula]:
    """The parts of which one must be zero if a formula is."""

    def operands(x: Formula) -> tuple[Formula, ...]:
        if x.op in ("divide", "frozen") and x.args[1:]:
            return x.args[:1]
        return x.args if x.op in ("multiply", "negative") else ()

    def selected(x: Formula) -> Formula:
        """JAX would multiply the NaN of the operand that is not chosen by zero."""
        if x.op not in ("maximum", "minimum"):
            return x
        a, b = x.args
        return where(a > b if x.op == "maximum" else b > a, a, b)

    return [selected(x) for x in ordered(formulas, operands) if not (operands(x) or x.is_number)]


def _tainted_by(sources: Iterable[Formula]) -> Formula:
    """Zero, with a NaN derivative in those that are zero."""
    return total(apply("tainted", apply("frozen", x, equal(x, 0))) for x in sources)
