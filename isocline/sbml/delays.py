"""`delay` as lookups of earlier states. The leaf ("past", (state, lag)) stands for one."""

from collections.abc import Iterable

from .formulas import TIME, Formula, Rewriting, leaf, leaves, rebuilt
from .refusals import UnsupportedSBML


def with_delays_resolved(node: Formula, args: list[Formula]) -> Formula:
    """The rule of a `Rewriting`."""
    if node.op != "delay":
        return rebuilt(node, args)
    formula, lag = args

    def earlier(x: Formula, args: list[Formula]) -> Formula:
        if x.op in ("state", "discrete", "past"):
            state, more = (x.value[0], lag + shifted(x.value[1])) if x.op == "past" else (x, lag)
            if "past" in more.kinds:
                raise UnsupportedSBML("A `delay` whose length is itself delayed is not supported.")
            return leaf("past", (state, more))
        return TIME - lag if x is TIME else rebuilt(x, args)

    shifted = Rewriting(rule=earlier)
    return shifted(formula)


def lags_in(formulas: Iterable[Formula]) -> list[Formula]:
    return list(dict.fromkeys(x.value[1] for x in leaves(formulas, "past")))
