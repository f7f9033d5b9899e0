"""An error estimate for any one-step method, by halving the step.

Hairer, Nørsett & Wanner, Solving Ordinary Differential Equations I, section II.4.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._plumbing import require_instance
from ..errors import causes
from ..paths.moments import joined
from ..system.controls import Controls
from ..system.projection import Projection
from ..system.system import System
from ..terms.structure import TermStructure
from .auto import Auto
from .base import AbstractAdaptiveSolver, AbstractSolver, error_order_on
from .stepper import Calculus, NewtonOptions, StepResult, StepSpan, Traits


class HalfSolver(AbstractAdaptiveSolver):
    """Takes two half steps of `solver`, and estimates their error from a whole one.

    That triples the work of a step, so it is for methods with no estimate of their own.
    """

    solver: AbstractSolver

    def __check_init__(self) -> None:
        require_instance(self.solver, "solver", AbstractSolver, "Euler()")
        if self.solver.history.is_multistep or isinstance(self.solver, Auto):
            raise ValueError(
                f"`HalfSolver` needs one method of one step, which `{type(self.solver).__name__}` "
                "is not. That has an error estimate of its own, so use it as it is."
            )

    @property
    def splitting(self) -> TermStructure:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.splitting

    @property
    def term_structure(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.term_structure

    @property
    def traits(self) -> Traits:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.traits._replace(pieces=2 * self.solver.traits.pieces)

    @property
    def calculus(self) -> Calculus:
        return self.solver.calculus

    def strong_order(self, terms: Any) -> float | None:
        return self.solver.strong_order(terms)

    def takes(self, controls: Controls) -> bool:
        return self.solver.takes(controls)

    def fitted(self, system: System, is_adaptive: bool) -> "HalfSolver":
        return dataclasses.replace(self, solver=self.solver.fitted(system, is_adaptive))

    @property
    def newton_options(self) -> NewtonOptions | None:
        return self.solver.newton_options

    def order(self, terms: Any) -> int:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> float:
        return error_order_on(terms, self, self.order(terms) + 1)

    @property
    def interpolant_degree(self) -> int:
        return self.solver.interpolant_degree

    @property
    def stability_limit(self) -> float | None:
        return self.solver.stability_limit

    def start(self, system: System, t: Array, y: Array, slope: Array) -> Any:
        return self.solver.start(system, t, y, slope)

    def after_projection(self, projection: Projection, state: Any) -> tuple[Any, ArrayLike]:
        return self.solver.after_projection(projection, state)

    def cause_at_step_limit(self, state: Any) -> ArrayLike:
        return self.solver.cause_at_step_limit(state)

    def attempt(self, system: System, span: StepSpan, y: Array, state: Any) -> StepResult:
        h, middle, zero = span.h / 2, span.at(0.5), jnp.zeros_like(span.offset)
        early = span._replace(h=h, end=middle, is_last=jnp.zeros_like(span.is_last))
        late = span._replace(start=middle, offset=zero, h=h)
        if span.moments is not None:
            of_early, of_late = jnp.split(span.moments, 2)
            early, late = early._replace(moments=of_early), late._replace(moments=of_late)
        whole = self.solver.attempt(system, _undivided(span), y, state)
        first = self.solver.attempt(system, early, y, state)
        second = self.solver.attempt(system, late, y + first.increment, first.state_if_accepted)

        increment = first.increment + second.increment
        error = jnp.abs(system.gauge.error(increment - whole.increment, y, increment))
        if self.traits.uses_jacobian and whole.error is not None:
            # Stiff components agree at the ends of any steps. This also covers the interpolant.
            error = jnp.maximum(error, jnp.abs(whole.error))
        failure = whole.failure
        for half in (first, second):
            failure = jnp.where(failure == causes.NONE, half.failure, failure)
        return whole._replace(
            increment=increment,
            error=error,
            stages=whole,
            state_if_accepted=second.state_if_accepted,
            stats=whole.stats.plus(first.stats).plus(second.stats),
            failure=failure,
        )

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        return self.solver.dense_output(system, _undivided(span), y, result.stages)


def _undivided(span: StepSpan) -> StepSpan:
    if span.moments is None:
        return span
    return span._replace(
        moments=jnp.stack(list(map(joined, span.moments[::2], span.moments[1::2])))
    )
