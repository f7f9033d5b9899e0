"""Methods of order 2 that evaluate the drift once a step, and can be undone exactly."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..._plumbing import select
from ...system.controls import Controls
from ...system.system import System
from ...terms.base import AbstractTerm
from ..base import AbstractAdaptiveSolver, AbstractStratonovichSolver
from ..stepper import Stats, StepResult, StepSpan, Traits
from ..warm_start import History
from .base import AbstractIncrementSolver, Increments


class _WholeState(History):
    def of(self, state: Any) -> Any:
        return state

    def restored(self, state: Any, history: Any, is_smooth: ArrayLike) -> Any:
        return select(jnp.asarray(is_smooth), history, state)


class _Reversible(AbstractIncrementSolver, AbstractStratonovichSolver):
    term_structure = AbstractTerm
    traits = Traits(uses_jacobian=False, sums_controls=True)

    def order(self, terms: Any) -> int:
        return 2

    def strong_order(self, terms: Any) -> float:
        return 0.5

    @property
    def history(self) -> History:
        return _WholeState()


class _Companion(NamedTuple):
    """The second state, at which the fields are evaluated."""

    lead: Array  # over the solution
    drift: Array


class ReversibleHeun(_Reversible, AbstractAdaptiveSolver):
    """Kidger, Foster, Li & Lyons (2021), for Stratonovich equations, and order 2(1) without noise.

    It has strong order 0.5 on any noise, and 1 on additive noise. It is unstable on a solution
    that decays, so it is for short times.
    """

    def estimates_error_of(self, controls: Controls) -> bool:
        return controls.is_commutative

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _Companion:
        return _Companion(jnp.zeros_like(y), slope)

    def attempt(self, system: System, span: StepSpan, y: Array, state: _Companion) -> StepResult:
        step = Increments(system, span, y)
        first = step.h * state.drift + step.noise(0, y + state.lead)
        companion = y + (first - state.lead)
        drift = system.field(step.time(1), companion)
        second = step.h * drift + step.noise(1, companion)
        increment, difference = (first + second) / 2, (second - first) / 2
        error = system.gauge.error(difference, y, increment)
        after = _Companion(-state.lead - difference, drift)
        return StepResult(increment, error, None, after, state, Stats(evaluations=1))


class _LastStep(NamedTuple):
    increment: Array
    h: Array
    dx: Array


class LeapfrogMidpoint(_Reversible):
    """The explicit midpoint rule over two steps, of order 2. Its first step is Euler's.

    With noise it is for Stratonovich equations: strong order 0.5 on any noise. It takes equal
    steps, and is unstable on a solution that decays. Hairer, Nørsett & Wanner, section III.1.
    """

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _LastStep:
        dx = y[:0] if system.controls is None else system.controls.at_rest(y)
        return _LastStep(jnp.zeros_like(y), jnp.zeros_like(y, shape=()), dx)

    def attempt(self, system: System, span: StepSpan, y: Array, state: _LastStep) -> StepResult:
        step = Increments(system, span, y)
        both = (state.h + step.h) * system.field(span.start, y) + step.noise(
            0, y, state.dx + step.dx
        )
        increment = both - state.increment
        after = _LastStep(increment, step.h, step.dx)
        return StepResult(increment, None, None, after, state, Stats(evaluations=1))
