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
    equal,
    is_constant,
    leaf,
    leaves,
    numeric,
    ordered,
    rebuilt,
    replacing,
    where,
)
from .refusals import UnsupportedSBML
from .rounding import decided, decision, gap_and_margin, is_step, moves

_NEVER = -1  # a time before the start
_PARTIAL = {"sqrt", "log", "log2", "log10", "arcsin", "arccos", "arccosh", "arctanh"}


class Switch(NamedTuple):
    """`rise` and `fall` are positive until the level must change. A relation has only the first.

    Equality is reached at the threshold itself, and left two margins past it. So a switch that has
    just changed is clear of the way back.
    """

    node: Formula
    level: Formula
    rise: Formula
    fall: Formula | None
    decision: Formula  # the level that the state asks for


def line_in_time(node: Formula) -> tuple[Formula, Formula] | None:
    """For a relation whose sides differ by `a time + b`, the constants `a` and `b`."""
    parts = affine(node.args[0] - node.args[1], TIME) if node.op in RELATIONS else None
    return parts if parts and all(map(is_constant, parts)) else None


def _kinks(formulas: Iterable[Formula]) -> list[Formula]:
    """A relation for each kink in time, since a pulse made of those could be passed over unseen."""
    kinks = (x for x in ordered(formulas) if x.op in ("abs", "minimum", "maximum"))
    own = (x for x in kinks if "time" in x.kinds and x.kinds.isdisjoint(("state", "past")))
    return [x.args[0] >= (x.args[1] if x.op != "abs" else 0) for x in own]


class Switches:
    """Those in the formulas of the `field`, and in the conditions that are `watched`.

    A DAE has no known jumps. Its unknowns jump with the field, and a value that is saved at that
    very time must be on the side that the comparison asks for.

    Attributes:
        jumps: The times of the known jumps. The field reads `jumps[i]` as the leaf ("jump", i).
        at_event: It rewrites a formula to read the levels.
        refreshed: Each level anew, unless the leaf ("crossed", i) holds the time of its root.
        has_waves: Whether a switch reads the time other than linearly.
    """

    def __init__(self, field: list[Formula], watched: list[Formula], is_dae: bool):
        self.jumps: list[Formula] = []
        self.members: list[Switch] = []
        self.has_waves = False
        self._places: dict[Formula, int] = {}
        kinks = _kinks([*field, *watched])
        steps = [x for x in ordered([*field, *kinks]) if is_step(x) and moves(x)]
        if any("past" in x.kinds for x in steps):
            raise UnsupportedSBML("`delay` is not supported within a condition, `floor` or `rem`.")
        locking = Rewriting(rule=self._locked)
        for formula in (*watched, *(x for x in steps if is_dae or not line_in_time(x))):
            locking(formula)

        self._in_field = Rewriting(rule=self._with_jumps)
        for step in steps:
            self._in_field(step)
        self.at_event = Rewriting(rule=lambda x, args: self._reading(x) or decided(x, args))
        self.refreshed = [ZERO] * len(self.members)
        refreshing = Rewriting(rule=self._refreshed)
        for switch in self.members:
            refreshing(switch.node)

    def within(self, formulas: Iterable[Formula]) -> list[int]:
        return [self._places[x] for x in ordered(formulas) if x in self._places]

    def in_field(self, formula: Formula) -> Formula:
        """Reading the levels and the known jumps.

        A step sees a level a little past its threshold, where a root or a power may have no value.
        There the formula as it was written takes over.
        """
        if formula.op == "sum":
            return rebuilt(formula, list(map(self.in_field, formula.args)))
        locked = self._in_field(formula)
        if "level" not in locked.kinds or not any(map(_has_an_edge, ordered([locked]))):
            return locked
        is_fine = apply("isfinite", locked)
        return where(is_fine, _cut(locked, is_fine), _cut(formula, ~is_fine))

    def _locked(self, node: Formula, args: list[Formula]) -> Formula:
        if not (is_step(node) and any(map(moves, args))):
            return rebuilt(node, args)
        level, (gap, margin) = leaf("level", len(self.members)), gap_and_margin(node, args)
        asked, past = numeric(decision(node, gap, margin)), margin * 2
        if node.op == "floor":
            whole = _read(node, level)
            gap = where(apply("isfinite", gap), gap, whole + 0.5)
            rise, fall = whole + 1 - gap, gap - whole + past
        else:
            up, down = (past - gap, gap) if node.op == "greater" else (-gap, gap + past)
            rise, fall = where(level > 0.5, down, up), None
        self.has_waves |= any(affine(x, TIME) is None for x in args)
        self._places[node] = len(self.members)
        self.members.append(Switch(node, level, rise, fall, asked))
        return _read(node, level)

    def _reading(self, node: Formula) -> Formula | None:
        place = self._places.get(node)
        return None if place is None else _read(node, self.members[place].level)

    def _with_jumps(self, node: Formula, args: list[Formula]) -> Formula:
        if node in self._places or not (moves(node) and (line := line_in_time(node))):
            return self._reading(node) or rebuilt(node, args)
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
        level, fresh = self.members[place].level, decision(node, *gap_and_margin(node, args))
        is_kept = leaf("crossed", place) >= 0
        for inner in self.within(node.args):
            is_kept &= equal(self.refreshed[inner], self.members[inner].level)
        self.refreshed[place] = where(is_kept | ~apply("isfinite", fresh), level, fresh)
        return _read(node, self.refreshed[place])


def _read(node: Formula, level: Formula) -> Formula:
    # `floor` hides the level from the Jacobian, and from the root finder's estimate of noise.
    return apply("floor", level + 0.5) if node.op == "floor" else level > 0.5


def _has_an_edge(node: Formula) -> bool:
    """Whether it is defined for only some real numbers, and the solution could leave those."""
    if node.op == "power":
        return moves(node.args[0]) and not (node.args[1].is_number and node.args[1].value % 1 == 0)
    return node.op in _PARTIAL and moves(node)


def _cut(formula: Formula, is_taken: Formula) -> Formula:
    """With no derivative, and so no NaN in one, unless it `is_taken`."""
    inputs = leaves([formula], "time", "state", "discrete", "past", "value", "jump")
    return replacing({x: apply("frozen", x, is_taken) for x in inputs})(formula)
