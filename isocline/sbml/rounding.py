"""Comparisons and `floor` of quantities that are known only to rounding.

Two sides count as equal while they differ by less than a *margin*, a few times a bound on their
rounding. So `time >= 2` holds at an event that was located at 2, and `time > 2` only after it.
"""

from .evaluation import EPSILON, TINY
from .formulas import (
    ONE,
    RELATIONS,
    TIME,
    ZERO,
    Formula,
    Rewriting,
    affine,
    apply,
    is_constant,
    ordered,
    rebuilt,
    total,
    where,
)

_ULPS = 4  # for each side, so that two exceed what root finding takes for noise
LATENESS = 4 * _ULPS  # of `time > T`, in epsilons of T: two margins, each for two sides


def moves(formula: Formula) -> bool:
    """Whether it changes between events."""
    return not formula.kinds.isdisjoint(("time", "state", "past"))


def is_step(node: Formula) -> bool:
    return node.op in RELATIONS or node.op == "floor"


def gap_and_margin(node: Formula, args: list[Formula]) -> tuple[Formula, Formula]:
    """The difference of a relation's sides, or the number to round down; and its margin."""
    if node.op == "floor":
        gap, bound = args[0], _error_bound(args[0]) * 2
    else:
        # Gathering the constants makes `time + 100 >= 102` the same instant as `time >= 2`.
        line = affine(args[0] - args[1], TIME)
        a, b = (line[0] * TIME, -line[1]) if line and line[0] is not ZERO else args
        gap = where(apply("isfinite", a - b), a - b, where(a > b, 1, -1))
        bound = _error_bound(a) + _error_bound(b)
    margin = where(apply("isfinite", bound), bound, 0) * EPSILON * _ULPS
    return gap, apply("frozen", margin) + TINY / EPSILON


def decision(node: Formula, gap: Formula, margin: Formula) -> Formula:
    if node.op == "floor":
        return apply("floor", gap + margin)
    return gap > (margin if node.op == "greater" else -margin)


def decided(node: Formula, args: list[Formula]) -> Formula:
    """The rule of a `Rewriting` that decides each step so."""
    if not (is_step(node) and any(map(moves, args))):
        return rebuilt(node, args)
    gap, margin = gap_and_margin(node, args)
    # The margin of a large number must not carry it to the next whole one.
    return decision(node, gap, apply("minimum", margin, 0.25) if node.op == "floor" else margin)


def deciding() -> Rewriting:
    return Rewriting(rule=decided)


def _error_bound(formula: Formula) -> Formula:
    """A running error bound, in epsilons: Higham (2002), Accuracy and stability, section 3.3."""
    bounds: dict[Formula, Formula] = {}

    def operands(x: Formula) -> tuple[Formula, ...]:
        return () if is_step(x) or is_constant(x) else x.args[x.op == "where" :]

    for x in ordered([formula], operands):
        if x.op == "where" and operands(x):
            bounds[x] = where(x.args[0], *(bounds[arg] for arg in operands(x)))
            continue
        varying = [(i, arg) for i, arg in enumerate(operands(x)) if not is_constant(arg)]
        passed = (_slope(x, i) * bounds[arg] for i, arg in varying)
        bounds[x] = ZERO if is_step(x) else abs(x) + total(passed)
    return bounds[formula]


def _slope(node: Formula, place: int) -> Formula:
    if node.op in ("add", "subtract", "negative", "abs"):
        return ONE
    if node.op == "multiply":
        return abs(node.args[1 - place])
    return abs(apply("slope", *node.args, value=(node.op, place)))
