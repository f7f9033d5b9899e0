"""Which quantity each algebraic rule determines, and the rules that can be solved for theirs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from .formulas import ZERO, Formula, Rewriting, affine, leaves, symbol
from .network import Network
from .refusals import InvalidSBML, UnsupportedSBML


class Algebraic(NamedTuple):
    solved: dict[str, Formula]  # these are as good as assignment rules
    residuals: dict[str, Formula]  # for the others, each beside an unknown of the DAE


def determined(network: Network, definitions: Mapping[Formula, Formula]) -> Algebraic:
    """`definitions` are those of the rules, the reactions and the rates of change."""
    rules = list(map(Rewriting(definitions), network.algebraic_rules))
    residuals = dict(zip(_matched(network, rules), rules))
    solved: dict[str, Formula] = {}
    # A rule with one unknown left is singular only where the whole system is, so needs no pivoting.
    while found := next(filter(None, (_solution(network, residuals, x) for x in residuals)), None):
        name, solved[name] = found
        known = Rewriting({symbol(name): solved[name]})
        residuals = {x: known(residual) for x, residual in residuals.items() if x != name}
    return Algebraic(solved, residuals)


def _names(formula: Formula) -> set[str]:
    return {x.value for x in leaves([formula], "symbol")}


def _solution(
    network: Network, residuals: dict[str, Formula], name: str
) -> tuple[str, Formula] | None:
    others = _names(residuals[name]) - {name}
    # A concentration moves with its compartment.
    others |= {network.species[x].volume.value for x in others & network.species.keys()}
    parts = None if others & residuals.keys() else affine(residuals[name], symbol(name))
    return None if parts is None or parts[0] is ZERO else (name, -parts[1] / parts[0])


def _matched(network: Network, rules: list[Formula]) -> list[str]:
    """A maximum matching, as in appendix B of the specification of SBML Level 3."""
    fixed = {*network.assignment_rules, *network.rate_rules, *network.set_by_events}
    fixed |= {name for name, species in network.species.items() if species.changes}
    read = list(map(_names, rules))
    free = [x for x in network.variables if x not in fixed and any(x in own for own in read)]
    # Where there is a choice, a quantity with no value must be meant.
    has_value = [network.values[x] is not None or x in network.initial_assignments for x in free]
    costs = np.where([[x in own for x in free] for own in read], has_value, np.inf)
    costs = costs.reshape(len(rules), len(free))

    def matching(bias: float) -> list[str]:
        try:
            columns = linear_sum_assignment(costs + bias * np.arange(len(free)))[1]
        except ValueError:
            columns = ()
        if len(columns) < len(rules):
            raise InvalidSBML(
                "The model is overdetermined: an algebraic rule has no quantity of its own that is "
                "free of reactions, other rules and events, and is not constant."
            )
        return [free[i] for i in columns]

    bias = 1 / (1 + len(free)) ** 2
    first, last = matching(bias), matching(-bias)
    if doubtful := sorted(set(first) ^ set(last)):
        raise UnsupportedSBML(
            f"The algebraic rules are underdetermined: they could be solved for any of {doubtful}. "
            "Declare those that are known as constant."
        )
    return first
