"""The stochastic theta methods, for a stiff drift. The noise stays explicit.

Kloeden & Platen, Numerical Solution of Stochastic Differential Equations, section 12.2; Higham
(2000), Mean-square and asymptotic stability of the stochastic theta method, SIAM J. Numer. Anal.
38, 753-769.
"""

import abc
import dataclasses
from typing import Any

import equinox as eqx
from jax import Array, lax

from ...system.system import System
from ..base import AbstractItoSolver
from ..implicit.esdirk import ImplicitEuler
from ..stepper import NewtonOptions, StepResult, StepSpan, Traits
from .base import AbstractIncrementSolver, Increments
from .milstein import milstein_noise


class _ThetaMethod(AbstractIncrementSolver, AbstractItoSolver):
    """All that is explicit comes first. An implicit Euler step of θh then ends at the same time."""

    theta: float = eqx.field(static=True)
    implicit: ImplicitEuler
    traits = Traits()

    def __init__(
        self,
        theta: float = 1.0,
        *,
        root_finder: Any = None,
        root_find_max_steps: int | None = None,
        linear_solver: Any = None,
    ):
        if isinstance(theta, bool) or not isinstance(theta, int | float) or not 0.5 <= theta <= 1:
            raise ValueError(f"`theta` must be a Python number from 0.5 to 1, not {theta!r}.")
        self.theta = float(theta)
        self.implicit = ImplicitEuler(root_finder, root_find_max_steps, linear_solver=linear_solver)

    @classmethod
    def like(cls, implicit: ImplicitEuler) -> "_ThetaMethod":
        """With the same options."""
        finder, steps, linear = (
            implicit.root_finder,
            implicit.root_find_max_steps,
            implicit.linear_solver,
        )
        return cls(root_finder=finder, root_find_max_steps=steps, linear_solver=linear)

    @abc.abstractmethod
    def _noise(self, step: Increments) -> Array: ...

    def order(self, terms: Any) -> int:
        return 2 if self.theta == 0.5 else 1

    @property
    def newton_options(self) -> NewtonOptions:
        return self.implicit.newton_options

    def start(self, system: System, t: Array, y: Array, slope: Array) -> Any:
        return self.implicit.start(system, t, y, slope)

    def attempt(self, system: System, span: StepSpan, y: Array, state: Any) -> StepResult:
        step = Increments(system, span, y)
        explicit = self._noise(step)
        if self.theta < 1:
            explicit += (1 - self.theta) * step.drift(0, y)
        known, drift = y + explicit, dataclasses.replace(system, controls=None)
        state = state._replace(field_value=lax.stop_gradient(system.field(span.start, known)))
        result = self.implicit.attempt(drift, span._replace(h=self.theta * span.h), known, state)
        return result._replace(
            increment=explicit + result.increment,
            error=None,
            stats=result.stats.with_evaluations(1 + (self.theta < 1)),
        )


class DriftImplicitEuler(_ThetaMethod):
    """Euler's method with an implicit drift, for stiff Itô equations.

    It has strong order 0.5 on any noise, and 1 on additive noise.

    Args:
        theta: The implicit share of the drift. With 1, a mode far faster than the steps is damped
            at once, and so are its fluctuations. With 0.5 those keep their variance, but the mode
            must start near its balance.
        root_finder: As for `ImplicitEuler`.
        root_find_max_steps: Likewise.
        linear_solver: Likewise.
    """

    def strong_order(self, terms: Any) -> float:
        return 0.5

    def _noise(self, step: Increments) -> Array:
        return step.noise(0, step.y)


class DriftImplicitMilstein(_ThetaMethod):
    """`ItoMilstein` with an implicit drift, for stiff Itô equations.

    It has strong order 1 on commutative noise, and 0.5 on any other. Its arguments are those of
    `DriftImplicitEuler`.
    """

    def strong_order(self, terms: Any) -> float:
        return 1

    def _noise(self, step: Increments) -> Array:
        return milstein_noise(step, is_ito=True)
