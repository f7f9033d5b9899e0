"""Switching between an explicit and a stiff method as the solve goes.

Both compare ρ, the rate of the fastest mode, with the step and with the rate at which the solution
itself turns. For the explicit estimate of ρ, Hairer & Wanner, Solving ODEs II, section IV.2.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import irregular, reduce_last, repeat, select, this_member, when
from ..linalg.systems.stepping import times
from .base import AbstractAdaptiveSolver, AbstractSolver, Attempt, Forecast, Interior, Span, Work
from .directional import linear_map
from .explicit import AbstractExplicitRungeKutta, Tsit5
from .jacobian import linearise
from .rosenbrock import AbstractRosenbrock, Rodas5P
from .system import System

# A step looks stiff if hρ passes the second of these shares of the explicit method's stability
# limit; or the first, with ρ this many times the solution's own rate, as at tight tolerances.
_LIMIT_SHARES, _SCALES_APART = (0.05, 0.7), 20
# It looks clearly otherwise if it misses that by this factor.
_MARGIN = 1.5
# A switch takes a lead of this many steps, plus the explicit steps that a stiff one costs. The
# lead to become stiff doubles with each return, so that the solve cannot dither.
_LEAST_LEAD, _MOST_LEAD = 3, 256
_ENTRIES_PER_EXPLICIT_STEP = 1000  # of the Jacobian
_SHORT_SPELL = 12  # stiff steps
# An explicit step this many times its stability limit is taken by the stiff method instead. The
# rate is measured again once steps have doubled, or after about twenty.
_FAR_BEYOND, _TRUSTED_GROWTH, _TRUST_DECAY = 1.5, 2, 0.965
_LARGEST_SWITCHED = 2000  # states; beyond it a dense Jacobian is out of the question


class _State(NamedTuple):
    slope: Array
    is_stiff: Array
    lead: Array  # of the steps that speak for a switch, over those that speak against
    patience: Array  # the lead that makes the solve stiff
    spell: Array  # attempts since the last switch
    mode: Array  # the fastest, as power iteration has it so far
    rate: Array  # of that mode
    trusted: Array  # the longest explicit step that may go by that rate


class _Outcome(NamedTuple):
    """What an attempt of either method gives."""

    increment: Array
    error: Array
    end_slope: Array
    bends: Array
    work: Work
    trouble: Array
    rate: Array  # ρ
    mode: Array


class Auto(AbstractAdaptiveSolver):
    """An explicit method while the problem allows it, and a stiff one while it does not.

    With a mass matrix or fixed steps it is the stiff method throughout. Beyond 2,000 states with no
    `jac_sparsity`, it is the explicit one.

    Args:
        explicit: `Tsit5()`, `Dopri5()`, `Dopri8()`, `Vern7()`, `Vern9()` or `Heun()`.
        stiff: A Rodas method.
    """

    explicit: AbstractExplicitRungeKutta = Tsit5()
    stiff: AbstractRosenbrock = Rodas5P()
    takes_mass_matrix = True
    reads_tolerances = True

    def __check_init__(self) -> None:
        explicit = self.explicit
        is_explicit = isinstance(explicit, AbstractExplicitRungeKutta)
        # Two slopes at the same time tell how the field changes with the state alone.
        if not is_explicit or explicit.tableau.c[len(explicit.tableau.b) - 1] != 1:
            raise TypeError(
                "`explicit` must be `Tsit5()`, `Dopri5()`, `Dopri8()`, `Vern7()`, `Vern9()` or "
                f"`Heun()`, not {explicit!r}."
            )
        if not isinstance(self.stiff, AbstractRosenbrock):
            raise TypeError(
                f"`stiff` must be `Rodas5P()`, `Rodas4P()` or `Rodas3P()`, not {self.stiff!r}."
            )

    def fitted(self, system: System, is_adaptive: bool) -> AbstractSolver:
        if system.mass is None and system.breadth > _LARGEST_SWITCHED:
            return self.explicit
        return self if is_adaptive and system.mass is None else self.stiff

    def order(self, terms: Any) -> int:
        return min(self.explicit.order(terms), self.stiff.order(terms))

    def error_order(self, terms: Any) -> int | None:
        return self.explicit.error_order(terms)

    @property
    def interpolant_degree(self) -> int:
        return max(self.explicit.interpolant_degree, self.stiff.interpolant_degree)

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _State:
        zero, patience = jnp.int32(0), jnp.int32(_first_patience(system))
        nothing = jnp.zeros((), y.dtype)
        return _State(
            slope, jnp.array(False), zero, patience, zero, jnp.zeros_like(y), nothing, nothing
        )

    def shifted(self, system: System, t: Array, y: Array, shift: Array, state: _State) -> _State:
        return state._replace(slope=system.field(t, y))

    def attempt(self, system: System, span: Span, y: Array, state: _State) -> Attempt:
        assert system.newton is not None
        scale = system.newton.scale(lax.stop_gradient(jnp.abs(y)))
        state = self._forewarned(system, span, y, state, scale)
        zeros, count = jnp.zeros_like(y), jnp.int32(0)
        bends = jnp.zeros((self.interpolant_degree - 1, y.size), y.dtype)
        outcome = _Outcome(
            zeros, zeros, zeros, bends, Work.none_like(count), count, zeros[0], state.mode
        )
        for method, chosen in ((self._explicit, ~state.is_stiff), (self._stiff, state.is_stiff)):

            def step(method: Any = method, chosen: Array = chosen) -> _Outcome:
                # Under `vmap`, the members that take the other method stand still here.
                own = span._replace(h=jnp.where(this_member(chosen), span.h, 0))
                return method(system, own, y, state, scale)

            outcome = when(chosen, step, outcome, y)

        after = self._reviewed(
            system, *lax.stop_gradient((state, outcome, span.h.astype(y.dtype), scale))
        )
        orders = [method.error_order(None) for method in (self.explicit, self.stiff)]
        order = jnp.where(state.is_stiff, *orders[::-1]).astype(y.dtype)  # type: ignore
        return Attempt(
            outcome.increment,
            outcome.error,
            outcome.bends,
            after._replace(slope=outcome.end_slope),
            after._replace(slope=state.slope),
            outcome.work,
            outcome.trouble,
            None if orders[0] == orders[1] else Forecast(outcome.error, order),
        )

    def interior(self, system: System, span: Span, y: Array, attempt: Attempt) -> Interior:
        return Interior(attempt.stages, evaluations=0)

    def _forewarned(
        self, system: System, span: Span, y: Array, state: _State, scale: Array
    ) -> _State:
        """The slopes show only modes that the state excites. Its derivatives excite the others."""
        field, t, h, y = lax.stop_gradient(
            (system.field, span.start, jnp.abs(span.h).astype(y.dtype), y)
        )

        def measured() -> tuple[Array, Array, Array]:
            along = linear_map(lambda y: field(t, y), y)
            mode, rate = repeat(0, 2, lambda _, both: _turned(along, both[0], scale), known[:2], y)
            return mode, jnp.where(jnp.isfinite(rate), rate, 0), _TRUSTED_GROWTH * h

        known = lax.stop_gradient((state.mode, state.rate, state.trusted))
        mode, rate, trusted = when(~state.is_stiff & (h > state.trusted), measured, known, y)
        leaps = ~state.is_stiff & (h * rate > _FAR_BEYOND * self.explicit.stability_limit)
        lead, spell = (jnp.where(leaps, 0, count) for count in (state.lead, state.spell))
        return _State(
            state.slope, state.is_stiff | leaps, lead, state.patience, spell, mode, rate, trusted
        )

    def _explicit(
        self, system: System, span: Span, y: Array, state: _State, scale: Array
    ) -> _Outcome:
        system = dataclasses.replace(system, field=system.for_explicit_steps or system.field)
        attempt = self.explicit.attempt(system, span, y, state.slope)
        k, tableau = lax.stop_gradient(attempt.stages), self.explicit.tableau
        last = len(tableau.b) - 1
        apart = span.h.astype(y.dtype) * k.combine(tableau.b - tableau.a[last, : last + 1])
        rate = _ratio(k.vectors[last + 1] - k.vectors[last], apart, scale)
        rate = jnp.maximum(rate, state.rate)
        return self._outcome(self.explicit, system, span, y, attempt, rate, state.mode)

    def _stiff(self, system: System, span: Span, y: Array, state: _State, scale: Array) -> _Outcome:
        # A Jacobian that is not finite must not reach the gradients of the other members.
        given = system, span, y, state.slope
        system, span, y, slope = select(
            this_member(state.is_stiff), given, lax.stop_gradient(given)
        )
        derivatives = linearise(system, span.start, span.h, y, slope)
        attempt = self.stiff.linearised_attempt(system, span, y, slope, derivatives)
        jacobian, mode = lax.stop_gradient((derivatives.jacobian, state.mode))
        mode, rate = _turned(lambda vector: times(jacobian, vector), mode, scale)
        return self._outcome(self.stiff, system, span, y, attempt, rate, mode)

    def _outcome(
        self,
        method: AbstractSolver,
        system: System,
        span: Span,
        y: Array,
        attempt: Attempt,
        rate: Array,
        mode: Array,
    ) -> _Outcome:
        assert attempt.error is not None
        bends, evaluations = method.interior(system, span, y, attempt)
        bends = jnp.pad(bends, ((0, self.interpolant_degree - method.interpolant_degree), (0, 0)))
        work = attempt.work._replace(evaluations=attempt.work.evaluations + evaluations)
        work, trouble = jax.tree.map(jnp.int32, (work, attempt.trouble))
        error, rate, mode = lax.stop_gradient((attempt.error, rate, mode))
        return _Outcome(
            attempt.increment, error, attempt.state_if_accepted, bends, work, trouble, rate, mode
        )

    def _reviewed(
        self, system: System, state: _State, outcome: _Outcome, h: Array, scale: Array
    ) -> _State:
        """The choice of method, after one more attempt."""
        turn = _ratio(outcome.end_slope - state.slope, state.slope, scale)
        limit = self.explicit.stability_limit
        enough = jnp.clip(_SCALES_APART * turn, _LIMIT_SHARES[0] * limit, _LIMIT_SHARES[1] * limit)
        stiffness = jnp.abs(h) * outcome.rate
        # A step that overflowed counts as stiff.
        speaks_for = jnp.where(
            state.is_stiff, stiffness * _MARGIN <= enough, ~(stiffness <= enough)
        )
        lead = jnp.maximum(state.lead + jnp.where(speaks_for, 1, -1), 0).astype(jnp.int32)
        switches = lead >= jnp.where(state.is_stiff, _LEAST_LEAD, state.patience)

        longer = jnp.minimum(2 * state.patience, _MOST_LEAD)
        patience = jnp.where(state.spell < _SHORT_SPELL, longer, _first_patience(system))
        return _State(
            state.slope,
            state.is_stiff ^ switches,
            jnp.where(switches, 0, lead),
            jnp.where(switches & state.is_stiff, patience, state.patience),
            jnp.where(switches, 0, state.spell + 1),
            outcome.mode,
            jnp.where(state.is_stiff, outcome.rate, state.rate),
            jnp.where(state.is_stiff, 0, _TRUST_DECAY * state.trusted),
        )


def _turned(along: Callable[[Array], Array], mode: Array, scale: Array) -> tuple[Array, Array]:
    """The fastest mode and its rate, after two more turns of power iteration.

    Two, so that an oscillating mode comes back to the components that it started from.
    """
    size = jnp.max(jnp.abs(mode) / scale)
    mode = jnp.where(size > 0, mode / size, 0) + 1e-3 * irregular(scale) * scale
    mode, rate = jnp.where(jnp.isfinite(mode), mode, scale), 1
    for _ in range(2):
        image = along(mode)
        growth = _ratio(image, mode, scale)
        mode, rate = image / jnp.where(growth > 0, growth, 1), rate * jnp.sqrt(growth)
    return mode, jnp.asarray(rate)


def _first_patience(system: System) -> int:
    return min(_LEAST_LEAD + system.breadth**2 // _ENTRIES_PER_EXPLICIT_STEP, _MOST_LEAD)


def _ratio(upper: Array, lower: Array, scale: Array) -> Array:
    """Of two sizes, in units of the tolerance. It is zero if `upper` is."""
    above, below = (reduce_last(lax.add, jnp.abs(vector) / scale) for vector in (upper, lower))
    return jnp.where(above == 0, 0, above / below)
