"""The places where a model's formulas jump: comparisons and `floor`.

One that compares the time with a constant is a known jump. Any other is a *switch*. Its value, the
*level*, is a discrete state that changes where root finding puts it, so that no step sees a jump
(Park & Barton (1996), State event location in differential-algebraic models, ACM TOMACS 6).
"""

from collections.abc import Iterable
from typing import NamedTuple

from .formulas import (
    RELATIONS,
    TIME,
    ZERO,
    Formula,
    Rewriting,
    affine,
    apply,
    is_constant,
    leaf,
    numeric,
    ordered,
    rebuilt,
    where,
)
from .refusals import UnsupportedSBML
from .rounding import decided, excess, is_step, moves

_NEVER = -1  # a time before the start


class Switch(NamedTuple):
    node: Formula
    level: Formula
    # Positive until the level must rise or fall. Each lies half a margin past the threshold, so
    # that a switch which has just changed is clear of the way back. A relation has one for both.
    distances: list[Formula]
    decision: Formula  # the level that the state asks for


def line_in_time(node: Formula) -> tuple[Formula, Formula] | None:
    """For a relation whose sides differ by `a time + b`, the constants `a` and `b`."""
    parts = affine(node.args[0] - node.args[1], TIME) if node.op in RELATIONS else None
    return parts if parts and all(map(is_constant, parts)) else None


def with_kinks_as_steps(node: Formula, args: list[Formula]) -> Formula:
    """The rule of a `Rewriting`. A pulse made of kinks in time could be passed over unseen."""
    node = rebuilt(node, args)
    if "time" not in node.kinds or not node.kinds.isdisjoint(("state", "past")):
        return node
    a, b = (args[0], args[-1]) if args else (node, node)
    kinks = {"abs": (a, ZERO, -a), "maximum": (a, b, b), "minimum": (b, a, b)}
    if node.op not in kinks:
        return node
    larger, smaller, otherwise = kinks[node.op]
    return where(larger >= smaller, a, otherwise)


class Switches:
    """Those in the formulas of the `field`, and in the conditions that are `watched`.

    Attributes:
        jumps: The times of the known jumps. The field reads `jumps[i]` as the leaf ("jump", i).
        in_field, at_event: They rewrite formulas to read the levels.
        refreshed: Each level anew, unless the leaf ("crossed", i) holds the time of its root.
    """

    def __init__(self, field: Iterable[Formula], watched: Iterable[Formula]):
        self.jumps: list[Formula] = []
        self.members: list[Switch] = []
        self._places: dict[Formula, int] = {}
        steps = [x for x in ordered(field) if is_step(x) and moves(x)]
        if any("past" in x.kinds for x in steps):
            raise UnsupportedSBML("`delay` is not supported within a condition, `floor` or `rem`.")
        locking = Rewriting(rule=self._locked)
        for formula in (*watched, *(x for x in steps if not line_in_time(x))):
            locking(formula)

        self.in_field = Rewriting(rule=self._in_field)
        self.at_event = Rewriting(rule=lambda x, args: self._reading(x, args) or decided(x, args))
        self.refreshed = [ZERO] * len(self.members)
        refreshing = Rewriting(rule=self._refreshed)
        for switch in self.members:
            refreshing(switch.node)

    def within(self, formulas: Iterable[Formula]) -> list[int]:
        return [self._places[x] for x in ordered(formulas) if x in self._places]

    def _locked(self, node: Formula, args: list[Formula]) -> Formula:
        if not (is_step(node) and any(map(moves, args))):
            return rebuilt(node, args)
        level, (value, margin) = leaf("level", len(self.members)), excess(node, args)
        if node.op == "floor":
            value = where(apply("isfinite", value), value, level + 0.5)
            distances, decision = [level + 1 - value, value - level], apply("floor", value)
        else:
            distances, decision = [where(level > 0.5, value, -value)], numeric(value > 0)
        self._places[node] = len(self.members)
        self.members.append(Switch(node, level, [x + margin / 2 for x in distances], decision))
        return _read(node, args, level)

    def _reading(self, node: Formula, args: list[Formula]) -> Formula | None:
        place = self._places.get(node)
        return None if place is None else _read(node, args, self.members[place].level)

    def _in_field(self, node: Formula, args: list[Formula]) -> Formula:
        if node in self._places or not (moves(node) and (line := line_in_time(node))):
            return self._reading(node, args) or rebuilt(node, args)
        (slope, offset), has_root = line, abs(line[0]) > 0
        time = where(has_root, -offset / slope, _NEVER)
        self.jumps += [] if time in self.jumps else [time]
        # The loop keeps a step on one side of a jump only if the field reads the very same number.
        jump = leaf("jump", self.jumps.index(time))
        passed = where(slope > 0, apply(node.op, TIME, jump), apply(node.op, jump, TIME))
        return where(has_root, passed, apply(node.op, offset, 0)) > 0.5

    def _refreshed(self, node: Formula, args: list[Formula]) -> Formula:
        if (place := self._places.get(node)) is None:
            return rebuilt(node, args)
        level, fresh = self.members[place].level, decided(node, args)
        is_kept = (leaf("crossed", place) >= 0) | ~apply("isfinite", fresh)
        self.refreshed[place] = where(is_kept, level, fresh)
        return _read(node, args, self.refreshed[place])


def _read(node: Formula, args: list[Formula], level: Formula) -> Formula:
    # `floor` hides the level from the Jacobian.
    return apply("floor", level + 0.5) if node.op == "floor" else level > 0.5
