"""Switching between an explicit and a stiff method as the solve goes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._plumbing import frozen_unless, this_member, when
from ..linalg.systems.stepping import times
from ..system.jacobian import linearise
from ..system.projection import Cut
from ..system.system import System
from .base import AbstractAdaptiveSolver, AbstractSolver, Attempt, Forecast, Interior, Span, Work
from .explicit import AbstractExplicitRungeKutta, Tsit5
from .rosenbrock import AbstractRosenbrock, Rodas5P
from .stiffness_detection import Choice, Fastest, ratio

_LARGEST_SWITCHED = 2000  # states; beyond it a dense Jacobian is out of the question


class _State(NamedTuple):
    slope: Array
    choice: Choice


class _Outcome(NamedTuple):
    """What an attempt of either method gives."""

    increment: Array
    error: Array
    end_slope: Array
    bends: Array
    work: Work
    trouble: Array
    fastest: Fastest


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

    def error_order(self, terms: Any) -> int:
        return self.explicit.error_order(terms)

    @property
    def interpolant_degree(self) -> int:
        return max(self.explicit.interpolant_degree, self.stiff.interpolant_degree)

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _State:
        return _State(slope, Choice.first(system, y))

    def memory(self, state: _State) -> Choice:
        return state.choice

    def recalling(self, state: _State, memory: Choice, is_smooth: ArrayLike) -> _State:
        return state._replace(choice=memory)

    def after_cut(self, cut: Cut, state: _State) -> _State:
        return state._replace(slope=cut.slope)

    def attempt(self, system: System, span: Span, y: Array, state: _State) -> Attempt:
        assert system.newton is not None
        frozen, t, h, start, choice = lax.stop_gradient(
            (system, span.start, span.h, y, state.choice)
        )
        scale, length = system.newton.scale(jnp.abs(start)), jnp.abs(h).astype(y.dtype)
        limit = self.explicit.stability_limit
        choice = choice.before_step(frozen, t, length, start, scale, limit)
        state, zeros, count = state._replace(choice=choice), jnp.zeros_like(y), jnp.int32(0)
        bends = jnp.zeros((self.interpolant_degree - 1, y.size), y.dtype)
        outcome = _Outcome(zeros, zeros, zeros, bends, Work.none_like(count), count, choice.fastest)
        for method, chosen in ((self._explicit, ~choice.is_stiff), (self._stiff, choice.is_stiff)):

            def step(method: Any = method, chosen: Array = chosen) -> _Outcome:
                # Under `vmap`, the members that take the other method stand still here.
                own = span._replace(h=jnp.where(this_member(chosen), span.h, 0))
                return method(system, own, y, state, scale)

            outcome = when(chosen, step, outcome, y)

        turn = lax.stop_gradient(ratio(outcome.end_slope - state.slope, state.slope, scale))
        after = lax.stop_gradient(choice.after_step(system, length, outcome.fastest, turn, limit))
        orders = [method.error_order(None) for method in (self.explicit, self.stiff)]
        order = jnp.where(choice.is_stiff, *orders[::-1]).astype(y.dtype)  # type: ignore
        return Attempt(
            outcome.increment,
            outcome.error,
            outcome.bends,
            _State(outcome.end_slope, after),
            _State(state.slope, after),
            outcome.work,
            outcome.trouble,
            None if orders[0] == orders[1] else Forecast(outcome.error, order),
        )

    def interior(self, system: System, span: Span, y: Array, attempt: Attempt) -> Interior:
        return Interior(attempt.stages, evaluations=0)

    def _explicit(
        self, system: System, span: Span, y: Array, state: _State, scale: Array
    ) -> _Outcome:
        system = dataclasses.replace(system, field=system.for_explicit_steps or system.field)
        attempt = self.explicit.attempt(system, span, y, state.slope)
        k, tableau = lax.stop_gradient(attempt.stages), self.explicit.tableau
        last = len(tableau.b) - 1
        apart = span.h.astype(y.dtype) * k.combine(tableau.b - tableau.a[last, : last + 1])
        mode, rate = state.choice.fastest
        rate = jnp.maximum(ratio(k.vectors[last + 1] - k.vectors[last], apart, scale), rate)
        return self._outcome(self.explicit, system, span, y, attempt, Fastest(mode, rate))

    def _stiff(self, system: System, span: Span, y: Array, state: _State, scale: Array) -> _Outcome:
        # A Jacobian that is not finite must not reach the gradients of the other members.
        given = system, span, y, state.slope
        system, span, y, slope = frozen_unless(this_member(state.choice.is_stiff), given)
        derivatives = linearise(system, span.start, span.h, y, slope)
        attempt = self.stiff.linearised_attempt(system, span, y, slope, derivatives)
        jacobian = lax.stop_gradient(derivatives.jacobian)
        fastest = state.choice.fastest.turned(lambda vector: times(jacobian, vector), scale)
        return self._outcome(self.stiff, system, span, y, attempt, fastest)

    def _outcome(
        self,
        method: AbstractSolver,
        system: System,
        span: Span,
        y: Array,
        attempt: Attempt,
        fastest: Fastest,
    ) -> _Outcome:
        assert attempt.error is not None
        bends, evaluations = method.interior(system, span, y, attempt)
        bends = jnp.pad(bends, ((0, self.interpolant_degree - method.interpolant_degree), (0, 0)))
        work = attempt.work._replace(evaluations=attempt.work.evaluations + evaluations)
        work, trouble = jax.tree.map(jnp.int32, (work, attempt.trouble))
        error, fastest = lax.stop_gradient((attempt.error, fastest))
        return _Outcome(
            attempt.increment, error, attempt.state_if_accepted, bends, work, trouble, fastest
        )
