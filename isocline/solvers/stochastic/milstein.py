"""Euler's step for the drift, with a better one for the noise.

Kloeden & Platen, Numerical Solution of Stochastic Differential Equations, sections 10.3 and 11.1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import scan
from ..._plumbing.arguments import warn_user
from ...system.system import System
from ..base import AbstractItoSolver, AbstractStratonovichSolver
from ..stepper import Stats, StepResult, StepSpan
from .base import AbstractIncrementSolver, Increments

_COLUMNS_AT_ONCE = 32  # of the diffusion, which bounds the memory of their derivatives


def milstein_noise(step: Increments, is_ito: bool) -> Array:
    """g W + g'g (W W − h) / 2, where Stratonovich's sense lacks the h."""
    y, controls = step.y, step.system.controls
    first = step.noise(0, y)
    if controls is None or controls.is_additive:
        return first

    def change_along(direction: Array, dx: Array) -> Array:
        change = jax.jvp(lambda y: step.noise(0, y, dx), (y,), (direction,))[1]
        return jnp.where(jnp.isfinite(change), change, 0)  # a root at zero gets Euler's step

    def of_column(column: Array) -> Array:
        return change_along(
            step.noise(0, y, column), controls.noise_in(controls.covariance(column))
        )

    def add_columns(total: Array, numbers: Array) -> tuple[Array, None]:
        columns = (numbers[:, None] == jnp.arange(controls.size)[None]).astype(y.dtype)
        return total + jnp.sum(jax.vmap(of_column)(columns), axis=0), None

    if not is_ito:
        return first + change_along(first, step.dx) / 2
    if not controls.has_known_covariance:
        raise ValueError(
            "Milstein's method for Itô equations needs the covariance of the noise, which a "
            "function around a Brownian path hides. Give the path itself to `ControlTerm`, and put "
            "any scale or mixing matrix in its `vector_field`."
        )
    if not controls.is_stochastic:
        warn_user(
            "Milstein's method for Itô equations takes a control for standard Brownian motion. If "
            "this one is a sample of that, subclass `AbstractBrownianPath` to say so. If it is a "
            "signal, the result is wrong: use `Heun()` or `Tsit5()`."
        )
    noise = controls.noise_in(step.dx)  # a jump gets Euler's step, which is Itô's sense for it
    second = change_along(first if noise is step.dx else step.noise(0, y, noise), noise)
    if controls.is_diagonal and len(controls.sources) == 1:  # no column reads another's entry
        mean = of_column(jnp.ones_like(step.dx))
    else:
        width = min(controls.size, _COLUMNS_AT_ONCE)
        groups = jnp.arange(-(-controls.size // width) * width).reshape(-1, width)
        mean = scan(add_columns, jnp.zeros_like(y), groups, (y, step.dx))[0]
    return first + (second - jnp.abs(step.h) * mean) / 2


class _Milstein(AbstractIncrementSolver):
    def order(self, terms: Any) -> int:
        return 1

    def strong_order(self, terms: Any) -> float:
        return 1

    def attempt(self, system: System, span: StepSpan, y: Array, state: None) -> StepResult:
        step = Increments(system, span, y)
        increment = step.drift(0, y) + milstein_noise(step, self.calculus == "ito")
        return StepResult(increment, None, None, None, None, Stats(evaluations=1))


class ItoMilstein(_Milstein, AbstractItoSolver):
    """Milstein (1974), for Itô equations: strong order 1 on commutative noise, 0.5 on any other.

    It differentiates the diffusion once for each entry of the noise; but only once in all if that
    is diagonal, and each entry is worked out from its own component of the state.
    """


class StratonovichMilstein(_Milstein, AbstractStratonovichSolver):
    """Milstein (1974), for Stratonovich equations.

    It has strong order 1 on commutative noise, and 0.5 on any other.
    """


class EulerHeun(AbstractIncrementSolver, AbstractStratonovichSolver):
    """Euler's step for the drift and Heun's for the noise, for Stratonovich equations.

    It has strong order 0.5 on any noise, and 1 on commutative noise.
    """

    def order(self, terms: Any) -> int:
        return 1

    def strong_order(self, terms: Any) -> float:
        return 0.5

    def attempt(self, system: System, span: StepSpan, y: Array, state: None) -> StepResult:
        step = Increments(system, span, y)
        first = step.noise(0, y)
        increment = step.drift(0, y) + (first + step.noise(0, y + first)) / 2
        return StepResult(increment, None, None, None, None, Stats(evaluations=1))
