"""What a solve reports, from the states that it saved."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .delays import lags_in
from .equations import require_values
from .evaluation import guarding
from .formulas import symbol
from .rounding import deciding
from .system import System


class Outputs:
    """The quantities `names`, of which some species are `amounts` or `concentrations`.

    Attributes:
        lags: The delays at which they read earlier states.
    """

    def __init__(
        self,
        system: System,
        names: Sequence[str],
        amounts: Collection[str],
        concentrations: Collection[str],
    ):
        self._system, equations, formulas = system, system.equations, []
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
        """A row for each lag. A negative one gives NaN, which the solve refuses."""
        values = self._system.at(ts, ys, args)
        lags = jnp.stack([jnp.broadcast_to(values(lag), ts.shape) for lag in self._lags])
        return jnp.where(lags >= 0, ts - lags, jnp.nan)

    def _values(
        self, ts: Array, ys: Array, args: Array, earlier: tuple[Array, Array] | None
    ) -> list[Array]:
        """`earlier` holds the times from `earlier_times`, and the states at those from 0 on."""
        system, is_reached = self._system, jnp.isfinite(ts)
        # Slots that the solve did not reach hold infinity, which must not spoil a derivative.
        ts, ys = jnp.where(is_reached, ts, 0), jnp.where(is_reached[:, None], ys, 1)

        @functools.cache
        def past(lag: object) -> Array:
            assert earlier is not None
            times, states = (x[self.lags.index(lag)] for x in earlier)  # pyright: ignore[reportArgumentType]
            history = jax.vmap(system.before_start, (0, None))(jnp.minimum(times, 0), args)
            is_saved = (is_reached & (times >= 0))[:, None]
            return jnp.where(is_saved, states[:, : history.shape[1]], history)

        values = system.at(ts.astype(args.dtype), ys, args, past)
        return [
            jnp.where(is_reached, values(x), jnp.inf).astype(args.dtype) for x in self._formulas
        ]
