"""Comparisons and `floor` of quantities that are known only to rounding.

`time >= 2` must hold at an event that was located at 2, and `time > 2` must not. So a threshold is
moved by a bound on the rounding of what is compared, to the side that its equality asks for.
"""

from .evaluation import EPSILON, TINY
from .formulas import (
    ONE,
    RELATIONS,
    ZERO,
    Formula,
    Rewriting,
    apply,
    ordered,
    rebuilt,
    total,
    where,
)

_ULPS = 16  # half of this must exceed what root finding takes for noise, which is 4


def moves(formula: Formula) -> bool:
    """Whether it changes between events."""
    return not formula.kinds.isdisjoint(("time", "state", "past"))


def is_step(node: Formula) -> bool:
    return node.op in RELATIONS or node.op == "floor"


def excess(node: Formula, args: list[Formula]) -> tuple[Formula, Formula]:
    """How far a relation is from false, or the number to round down; and the margin in that."""
    bound = total(map(_error_bound, args)) * EPSILON * _ULPS
    margin = apply("frozen", where(apply("isfinite", bound), bound, 0)) + TINY / EPSILON
    if node.op == "floor":
        return args[0] + margin, margin
    gap = args[0] - args[1]
    gap = where(apply("isfinite", gap), gap, where(gap > 0, 1, -1))
    return gap - margin if node.op == "greater" else gap + margin, margin


def decided(node: Formula, args: list[Formula]) -> Formula:
    """The rule of a `Rewriting` that decides each step so."""
    if not (is_step(node) and any(map(moves, args))):
        return rebuilt(node, args)
    value = excess(node, args)[0]
    return apply("floor", value) if node.op == "floor" else value > 0


def deciding() -> Rewriting:
    return Rewriting(rule=decided)


def _error_bound(formula: Formula) -> Formula:
    """A running error bound, in epsilons: Higham (2002), Accuracy and stability, section 3.3."""
    bounds: dict[Formula, Formula] = {}

    def operands(x: Formula) -> tuple[Formula, ...]:
        return () if is_step(x) or not moves(x) else x.args[x.op == "where" :]

    for x in ordered([formula], operands):
        if x.op == "where" and operands(x):
            bounds[x] = where(x.args[0], *(bounds[arg] for arg in operands(x)))
            continue
        passed = (_slope(x, i) * bounds[arg] for i, arg in enumerate(operands(x)) if moves(arg))
        bounds[x] = ZERO if is_step(x) else abs(x) + total(passed)
    return bounds[formula]


def _slope(node: Formula, place: int) -> Formula:
    if node.op in ("add", "subtract", "negative", "abs"):
        return ONE
    return abs(apply("slope", *node.args, value=(node.op, place)))
