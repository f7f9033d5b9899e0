"""What a solve reports, from the states that it saved."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._plumbing import stop_gradient_unless
from .delays import lags_in
from .dynamics import Dynamics
from .equations import require_values
from .formulas import Formula, symbol
from .guards import guarding
from .rounding import deciding
from .state import picked


class Outputs:
    """The quantities `names`, of which some species are `amounts` or `concentrations`.

    Attributes:
        lags: The delays at which they read earlier states.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        names: Sequence[str],
        amounts: Collection[str],
        concentrations: Collection[str],
    ):
        self._dynamics, equations, formulas = dynamics, dynamics.derived, []
        for name in names:
            formula, species = symbol(name), equations.network.species.get(name)
            if species and name in amounts:
                formula *= species.volume
            elif species and name in concentrations and species.is_amount:
                formula /= symbol(species.compartment)
            formulas.append(equations.resolved(formula))
        self.lags = lags_in(formulas)
        require_values([*formulas, *self.lags])
        decide, guard = deciding(), guarding()
        self._formulas, self._lags = (
            [guard(decide(x)) for x in own] for own in (formulas, self.lags)
        )
        self.values, self.earlier_times = jax.jit(self._values), jax.jit(self._earlier_times)

    @property
    def lags_read_the_state(self) -> bool:
        return any(not lag.kinds.isdisjoint(("state", "discrete")) for lag in self.lags)

    def _earlier_times(self, ts: Array, ys: Array | None, args: Array) -> Array:
        """A column for each lag. A negative one gives NaN, and so does what is read there."""
        lags = jax.vmap(lambda t, y: self._dynamics.at(t, y, args).stacked(self._lags))(ts, ys)
        return jnp.where(lags >= 0, ts[:, None] - lags, jnp.nan)

    def _values(
        self, ts: Array, ys: Array, args: Array, earlier: tuple[Array, Array] | None
    ) -> Array:
        """A column for each. `earlier` holds the `earlier_times`, and the states saved there."""
        dynamics, places = self._dynamics, self._dynamics.packing.places
        others = [x for x in self._formulas if x.op not in ("state", "discrete")]

        def computed(t: Array, y: Array, earlier: Any) -> Array:
            is_reached = jnp.isfinite(t)

            @functools.cache
            def past(lag: Formula) -> Array:
                then, state = (x[self.lags.index(lag)] for x in earlier)
                history = dynamics.before_start(jnp.where(then < 0, then, 0), args)
                history = jnp.where(jnp.isnan(then), jnp.nan, history)
                return jnp.where(is_reached & (then >= 0), state[: len(history)], history)

            # A slot that the solve did not reach holds infinity, which must spoil no derivative.
            t, y = stop_gradient_unless(is_reached, (t.astype(args.dtype), y))
            values = dynamics.at(t, y, stop_gradient_unless(is_reached, args), past)
            return jnp.where(is_reached, values.stacked(others), jnp.inf)

        parts = [ys, jax.vmap(computed)(ts, ys, earlier)] if others else [ys]
        places = places | {x: ys.shape[1] + i for i, x in enumerate(others)}
        return picked(parts, [places[x] for x in self._formulas])
