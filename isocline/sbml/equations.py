"""A model's equations: which quantities are states, and each quantity as a formula of those.

The leaves of these formulas are the time, "value" for a number that the caller gives, "state" for a
state that steps change, "discrete" for one that only events change, and "unset" for a value that
is missing. `delay` is resolved to "past".
"""

import collections
import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .algebraic import determined
from .delays import resolving_delays
from .formulas import (
    ONE,
    TIME,
    TRUE,
    ZERO,
    Circular,
    Formula,
    Rewriting,
    apply,
    factored,
    is_constant,
    leaf,
    leaves,
    number,
    replacing,
    symbol,
    total,
    where,
)
from .network import ModelEvent, Network
from .refusals import InvalidSBML, UnsupportedSBML


class Firing(NamedTuple):
    """An event, in formulas of the state."""

    event: ModelEvent
    kept: list[Formula]  # computed when it is triggered
    updates: dict[Formula, Formula]  # of states. They read `kept[i]` as the leaf ("kept", i)


class Equations:
    """For a `network` in which the values of the `given` ids are leaves, and the others numbers.

    Attributes:
        slopes: For each state that steps change; for an unknown of a DAE, its residual.
        unknowns: Those of a DAE.
        history: Of each state, up to time 0.
        labels: Of each state, the discrete ones last.
    """

    def __init__(self, network: Network, given: Collection[str]):
        self.network, self._given = network, given
        try:
            self._derive()
        except Circular as circle:
            names = dict.fromkeys(x.value for x in circle.args[0] if x.op in ("symbol", "rate"))
            raise InvalidSBML(f"The formulas of {list(names)} depend on each other.") from None

    def _derive(self) -> None:
        network = self.network
        rules = network.assignment_rules | network.reactions
        self._varying = {*rules, *network.rate_rules}
        self._varying |= {name for event in network.events for name in event.assignments}
        shared = _by_symbol(rules) | self._rates()
        solved, residuals = determined(network, shared)
        self._varying |= {*solved, *residuals}
        self.assigned = rules.keys() | solved.keys()
        shared |= _by_symbol(solved)

        starts = {x: self._start(x, x in residuals) for x in network.values}
        self._before = Rewriting(_by_symbol(starts) | shared, resolving_delays({}))
        self._at_zero = replacing({TIME: ZERO})
        self._choose_states(residuals)
        readings = {x: self.initial(x) for x in network.values if x not in self.assigned}
        readings |= {x: state * self._dilutions[x] for x, state in self._states.items()}
        self.history = {
            state: self._before(symbol(x) / self._dilutions[x]) for x, state in self._states.items()
        }
        self.resolved = Rewriting(_by_symbol(readings) | shared, resolving_delays(self.history))

        self._factors = functools.cache(lambda formula: factored(self.resolved(formula)))
        for name in rules:  # so that a fault in one that only an output reads is found now
            self.resolved(symbol(name))
        self.slopes = {
            state: self.resolved(residuals[x]) if x in residuals else self._slope(x)
            for x, state in self._states.items()
            if state.op == "state"
        }
        self.unknowns = [self._states[x] for x in residuals]
        self.labels = {state: self._label(x) for x, state in self._states.items()}
        self.firings = [self._firing(event) for event in network.events if event.assignments]
        self.constraints = list(map(self.resolved, network.constraints))
        self._require_known_start(starts, shared, residuals)

    def _choose_states(self, unknowns: Collection[str]) -> None:
        network = self.network
        free = [x for x in network.values if x not in self.assigned]
        states = {x: self._state(x, x in unknowns) for x in free}
        by_kind = sorted(filter(None, states.values()), key=lambda state: state.op == "discrete")
        self._states = {state.value: state for state in by_kind}
        diluted = [x for x in self._states if x not in unknowns and self._is_diluted(x)]
        self._scales = {x: self._scale(network.species[x].compartment, unknowns) for x in diluted}
        self._dilutions = dict.fromkeys(self._states, ONE)  # what formulas read, over the state
        self._dilutions |= {x: own / network.species[x].volume for x, own in self._scales.items()}

    def initial(self, name: str) -> Formula:
        return self.at_start(self._before(symbol(name)))

    def at_start(self, formula: Formula) -> Formula:
        return self._at_zero(formula)

    def _start(self, name: str, is_unknown: bool) -> Formula:
        network = self.network
        if name in self._given:
            return leaf("value", name)
        if name in network.initial_assignments:
            return network.initial_assignments[name]
        if (value := network.values[name]) is None:
            return ONE if is_unknown else leaf("unset", name)
        species = network.species.get(name)
        if species is None or species.starts_as_amount == species.is_amount:
            return number(value)
        size = symbol(species.compartment)
        return number(value) / size if species.starts_as_amount else number(value) * size

    def _is_diluted(self, name: str) -> bool:
        """Whether it is a concentration that follows from its amount, in a changing compartment."""
        species = self.network.species.get(name)
        is_free = species is not None and name not in self.network.rate_rules
        return species is not None and is_free and species.volume.value in self._varying

    def _state(self, name: str, is_unknown: bool) -> Formula | None:
        species = self.network.species.get(name)
        if is_unknown or name in self.network.rate_rules or (species and species.changes):
            return leaf("state", name)
        # `delay` reads an initial assignment at the times before the start.
        has_history = "time" in self._before(symbol(name)).kinds and name in self.network.variables
        if name in self._varying or self._is_diluted(name) or has_history:
            return leaf("discrete", name)
        return None

    def _scale(self, compartment: str, unknowns: Collection[str]) -> Formula:
        """A diluted species is stored as its amount, which reactions conserve, divided by this.

        That gives it the units of the other concentrations.
        """
        first = ONE if compartment in unknowns else self.initial(compartment)
        return where(first > 0, first, 1)

    def _label(self, name: str) -> str:
        if name not in self._scales:
            return name
        size = self.network.species[name].compartment
        return f"{name}*{size}/{size}(0)"

    def _rates(self) -> dict[Formula, Formula]:
        """Of the quantities that `rateOf` reads. `delay` finds them at rest before the start."""
        formulas = self.network.formulas
        names = [x.value for x in leaves(formulas, "rate")]
        names += self.network.compartments if names else []
        has_begun = TIME >= 0 if any("delay" in x.kinds for x in formulas) else TRUE
        return {leaf("rate", x): where(has_begun, self._rate(x), 0) for x in names}

    def _rate(self, name: str) -> Formula:
        network, species = self.network, self.network.species.get(name)
        if name in network.rate_rules or species is None:
            return network.rate_rules.get(name, ZERO)
        growth = ZERO if species.is_amount else leaf("rate", species.compartment)
        production = total(count * symbol(x) for x, count in species.changes) * species.conversion
        return (production - symbol(name) * growth) / species.volume

    def _slope(self, name: str) -> Formula:
        if name in self.network.rate_rules:
            return self.resolved(self.network.rate_rules[name])
        species, factors = self.network.species[name], self._factors
        # Rates are usually multiplied by the size that they are divided by here, which cancels.
        share, rest = factors(species.conversion / self._scales.get(name, species.volume))
        weights: dict[Formula, float] = collections.defaultdict(float)
        for reaction, count in species.changes:
            (a, count), (b, rate) = factors(count), factors(symbol(reaction))
            weights[rate if count is rest is ONE else count * rate * rest] += a * b * share
        return apply("sum", *weights, value=tuple(weights.values()))

    def _firing(self, event: ModelEvent) -> Firing:
        resolved, kept, updates = self.resolved, [], {}
        for name, formula in event.assignments.items():
            value = resolved(formula)
            if event.reads_at_trigger and not is_constant(value):
                kept.append(value)
                value = leaf("kept", len(kept) - 1)
            updates[self._states[name]] = value / resolved(self._dilutions[name])
        # A compartment that jumps keeps the amounts in it, which a rate rule's state is not.
        after = replacing(dict(updates))
        for name in self.network.rate_rules:
            if (species := self.network.species.get(name)) is not None:
                state, size = self._states[name], resolved(species.volume)
                if after(size) is not size:
                    updates[state] = updates.get(state, state) * size / after(size)
        event = event._replace(
            trigger=resolved(event.trigger),
            delay=event.delay and resolved(event.delay),
            priority=event.priority and resolved(event.priority),
        )
        return Firing(event, kept, updates)

    def _require_known_start(
        self, starts: dict[str, Formula], shared: dict[Formula, Formula], unknowns: Collection[str]
    ) -> None:
        """The unknowns of a DAE start from guesses, which no other value may be computed from."""
        if not unknowns:
            return
        guesses = {symbol(x): leaf("guess", x) for x in unknowns}
        marked = Rewriting(_by_symbol(starts) | shared | guesses)
        for name in starts.keys() - self.assigned - set(unknowns):
            species = self.network.species.get(name)
            formula = symbol(name) * (species.volume if species and self._is_diluted(name) else ONE)
            for guess in leaves([marked(formula)], "guess"):
                raise UnsupportedSBML(
                    f"The initial value of `{name}` depends on `{guess.value}`, which a nonlinear "
                    "or coupled algebraic rule determines. That is not supported: give a number."
                )


def require_values(formulas: Iterable[Formula]) -> None:
    if missing := [x.value for x in leaves(formulas, "unset")]:
        raise ValueError(
            f"The model gives no value for {', '.join(map(repr, missing))}. Pass one in "
            "`parameters`, or to `with_parameters`."
        )


def _by_symbol(formulas: dict[str, Formula]) -> dict[Formula, Formula]:
    return {symbol(name): formula for name, formula in formulas.items()}
