"""Stochastic Runge-Kutta methods. Each needs a path with `levy_area=SpaceTimeLevyArea`."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ...system.controls import Controls
from ...system.system import System
from ..base import AbstractAdaptiveSolver, AbstractStratonovichSolver
from ..stepper import Stats, Stepper, StepResult, StepSpan, Traits
from ..tableaux import stochastic as tableaux
from ..tableaux.stochastic import StochasticTableau, Weights
from .base import AbstractIncrementSolver, Increments


class AbstractStochasticRungeKutta(AbstractIncrementSolver, AbstractStratonovichSolver):
    """The stepper for any `StochasticTableau`. `scan_kind` is accepted and changes nothing."""

    scan_kind: str | None = eqx.field(default=None, static=True)
    tableau: ClassVar[StochasticTableau]
    traits = Traits(uses_jacobian=False, moments=2)

    def order(self, terms: object) -> int:
        return self.tableau.order

    def strong_order(self, terms: object) -> float:
        return self.tableau.strong_order

    def takes(self, controls: Controls) -> bool:
        return controls.is_additive or not self.tableau.needs_additive_noise

    def estimates_error_of(self, controls: Controls) -> bool:
        sees_noise = self.tableau.e is not None and bool(self.tableau.e.w)
        return controls.is_commutative and (sees_noise or not controls.product.reads(0))

    def fitted(self, system: System, is_adaptive: bool) -> Stepper:
        if system.controls is not None and not self.takes(system.controls):
            raise ValueError(
                f"`solver={type(self).__name__}()` needs additive noise, but the diffusion reads "
                "`y`. For a Stratonovich equation use `GeneralShARK()`, or with commutative noise "
                "`SlowRK()`. For an Itô one use `ItoMilstein()`."
            )
        return self

    def attempt(self, system: System, span: StepSpan, y: Array, state: None) -> StepResult:
        step, tableau = Increments(system, span, y), self.tableau
        found: tuple[dict[int, Array], ...] = {}, {}, {}  # f h, g W and g H, by stage

        def combine(weights: Weights) -> Array:
            terms = [w * own[j] for row, own in zip(weights, found) for j, w in row.items()]
            return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)

        for i, (c, row) in enumerate(zip(tableau.c, tableau.a)):
            point, (reads_drift, areas) = y + combine(row), tableau.reads(i)
            if reads_drift:
                found[0][i] = step.drift(c, point)
            for own, value in zip(found[1:], step.with_areas(c, point, areas) if areas else []):
                own[i] = value
        increment = combine(tableau.b)
        error = tableau.e and system.gauge.error(combine(tableau.e), y, increment)
        return StepResult(increment, error, None, None, None, Stats(evaluations=len(found[0])))


class SEA(AbstractStochasticRungeKutta):
    """The shifted Euler method of Foster, dos Reis & Strange (2024), for additive noise only.

    There Itô and Stratonovich agree. It has strong order 1, with a smaller error than `Euler`.
    """

    tableau = tableaux.SEA


class SRA1(AbstractStochasticRungeKutta, AbstractAdaptiveSolver):
    """Rößler (2010): strong order 1.5, for additive noise only, so Itô and Stratonovich agree."""

    tableau = tableaux.SRA1


class ShARK(AbstractStochasticRungeKutta, AbstractAdaptiveSolver):
    """Foster, dos Reis & Strange (2024): strong order 1.5, and the first choice for additive noise.

    It takes no other kind, so Itô and Stratonovich agree.
    """

    tableau = tableaux.SHARK


class GeneralShARK(AbstractStochasticRungeKutta):
    """Foster, dos Reis & Strange (2024), for Stratonovich equations.

    It has strong order 0.5 on any noise, 1 on commutative noise and 1.5 on additive noise.
    """

    tableau = tableaux.GENERAL_SHARK


class SlowRK(AbstractStochasticRungeKutta):
    """Foster, dos Reis & Strange (2024), for Stratonovich equations.

    It has strong order 1.5 on commutative noise, and 0.5 on any other. It evaluates the drift twice
    and the diffusion five times.
    """

    tableau = tableaux.SLOW_RK


class SPaRK(AbstractStochasticRungeKutta, AbstractAdaptiveSolver):
    """The splitting path method of Foster & Jelinčič (2023), for Stratonovich equations.

    It has strong order 0.5 on any noise, 1 on commutative noise and 1.5 on additive noise.
    """

    tableau = tableaux.SPARK
