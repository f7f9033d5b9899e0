"""`delay` as lookups of earlier states. The leaf ("past", (state, lag)) stands for one."""

from collections.abc import Iterable, Mapping

from .formulas import TIME, Formula, Rewriting, Rule, leaf, leaves, ordered, rebuilt, where
from .refusals import UnsupportedSBML
from .rounding import is_step, moves


def resolving_delays(history: Mapping[Formula, Formula]) -> Rule:
    """`history` gives each state before the start."""

    def rule(node: Formula, args: list[Formula]) -> Formula:
        return _delayed(args[0], args[1], history) if node.op == "delay" else rebuilt(node, args)

    return rule


def _delayed(formula: Formula, lag: Formula, history: Mapping[Formula, Formula]) -> Formula:
    def earlier(x: Formula, args: list[Formula]) -> Formula:
        if x.op == "past":
            return _past(x.value[0], lag + shifted(x.value[1]))
        if x.op not in ("state", "discrete"):
            return TIME - lag if x is TIME else rebuilt(x, args)
        # The jumps of a history are written out, so that they are located as any others are.
        if any(is_step(own) and moves(own) for own in ordered([history[x]])):
            return where(TIME >= lag, _past(x, lag), shifted(history[x]))
        return _past(x, lag)

    shifted = Rewriting(rule=earlier)
    return shifted(formula)


def _past(state: Formula, lag: Formula) -> Formula:
    if "past" in lag.kinds:
        raise UnsupportedSBML("A `delay` whose length is itself delayed is not supported.")
    return leaf("past", (state, lag))


def lags_in(formulas: Iterable[Formula]) -> list[Formula]:
    return list(dict.fromkeys(x.value[1] for x in leaves(formulas, "past")))
