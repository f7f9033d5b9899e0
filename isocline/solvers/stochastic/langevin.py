"""Methods for underdamped Langevin dynamics, which treat the friction exactly.

Foster, Lyons & Oberhauser (2021), The shifted ODE method for underdamped Langevin MCMC,
arXiv:2101.03446. Here α = γh, F = −u ∇f, and W, H and K include their factor √(2γu).
"""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ...system.controls import Controls
from ...system.system import System
from ...terms.langevin import UnderdampedLangevinDiffusionTerm, UnderdampedLangevinDriftTerm
from ...terms.multi import MultiTerm
from ..base import AbstractAdaptiveSolver, AbstractStratonovichSolver
from ..stepper import Stats, Stepper, StepResult, StepSpan, Traits
from .base import AbstractIncrementSolver, Increments

_SERIES_TERMS = {4: 8, 8: 16}  # by the size of a float; they reach its precision up to α = 1
_GAUSS_NODES = 1 / 2 - math.sqrt(3) / 6, 1 / 2 + math.sqrt(3) / 6


def phi_functions(alpha: Array) -> list[Array]:
    """φ_k(−α) = Σ_n (−α)ⁿ / (n + k)!, for k from 0 to 4.

    They obey φ_k = 1 / k! − α φ_(k+1), which is stable downwards for small α and upwards for large.
    """
    is_small = jnp.abs(alpha) < 1
    small, large = jnp.where(is_small, alpha, 0), jnp.where(is_small, 1, alpha)
    falling, rising = [jnp.zeros_like(alpha)], [jnp.exp(-large)]
    for k in reversed(range(4 + _SERIES_TERMS[alpha.dtype.itemsize])):
        falling.insert(0, 1 / math.factorial(k) - small * falling[0])
    for k in range(4):
        rising.append((1 / math.factorial(k) - rising[k]) / large)
    return [jnp.where(is_small, *pair) for pair in zip(falling, rising)]


class _Step(NamedTuple):
    increments: Increments
    x: Array
    v: Array
    h: Array
    alpha: Array
    noise: list[Array]  # W, H and perhaps K

    def force(self, c: float, moved: Array) -> Array:
        return _force(self.increments.system, self.increments.time(c), self.x + moved)

    def unforced(self, phi: list[Array]) -> tuple[Array, Array]:
        """The changes of x and v without the force: their means, given the noise's moments."""
        weights = phi[2], 6 * (phi[2] - 2 * phi[3]), 60 * (phi[2] - 6 * phi[3] + 12 * phi[4])
        mean_velocity = sum((w * own for w, own in zip(weights, self.noise)), phi[1] * self.v)
        return self.h * mean_velocity, self.noise[0] - self.alpha * mean_velocity

    def shifted(self, c: float, phi: list[Array], impulse: Any = 0) -> Array:
        """The change of x at the share `c`, whose `phi` these are, along the shifted equation.

        There the noise is a jump at each end and a steady push, to which the `impulse` is added.
        """
        w, h, k = self.noise
        return c * self.h * (phi[1] * (self.v + h + 6 * k) + c * phi[2] * (w - 12 * k + impulse))


def _force(system: System, t: Array, x: Array) -> Array:
    return system.field(t, jnp.concatenate([x, jnp.zeros_like(x)]))[x.size :]


class _Changes(NamedTuple):
    x: Array
    v: Array
    evaluations: int
    force: Array | None = None  # at the end
    error: Array | None = None  # of v


class AbstractLangevinSolver(AbstractIncrementSolver, AbstractStratonovichSolver):
    """Its state is the force at the current position. `taylor_threshold` changes nothing."""

    taylor_threshold: float = eqx.field(default=0.1, static=True)
    term_structure = MultiTerm[
        tuple[UnderdampedLangevinDriftTerm, UnderdampedLangevinDiffusionTerm]
    ]
    traits = Traits(uses_jacobian=False, moments=3)

    @abc.abstractmethod
    def _changes(self, step: _Step, force: Array) -> _Changes: ...

    def strong_order(self, terms: Any) -> float:
        return self.order(terms)

    def fitted(self, system: System, is_adaptive: bool) -> Stepper:
        if system.controls is None or not self.takes(system.controls):
            raise ValueError(
                f"`solver={type(self).__name__}()` takes only `MultiTerm("
                "UnderdampedLangevinDriftTerm(...), UnderdampedLangevinDiffusionTerm(...))`. For "
                "other equations with additive noise, use `ShARK()`."
            )
        return self

    def takes(self, controls: Controls) -> bool:
        return controls.friction is not None

    def start(self, system: System, t: Array, y: Array, slope: Array) -> Array | None:
        return _force(system, t, y[: y.size // 2])

    def attempt(self, system: System, span: StepSpan, y: Array, state: Array) -> StepResult:
        assert system.controls is not None and system.controls.friction is not None
        increments, (x, v) = Increments(system, span, y), jnp.split(y, 2)
        noise = [own[x.size :] for own in increments.with_areas(0, y, self.traits.moments)]
        h = increments.h
        own = self._changes(_Step(increments, x, v, h, h * system.controls.friction, noise), state)
        error = None if own.error is None else jnp.concatenate([jnp.zeros_like(x), own.error])
        increment = jnp.concatenate([own.x, own.v])
        return StepResult(increment, error, None, own.force, state, Stats(own.evaluations))


class ALIGN(AbstractLangevinSolver, AbstractAdaptiveSolver):
    """Foster's adaptive method for the Langevin terms: strong order 2, at one gradient a step.

    The noise is additive, so Itô and Stratonovich agree. It needs `SpaceTimeLevyArea`.
    """

    traits = Traits(uses_jacobian=False, moments=2)

    def order(self, terms: Any) -> int:
        return 2

    def estimates_error_of(self, controls: Controls) -> bool:
        return True

    def _changes(self, step: _Step, force: Array) -> _Changes:
        h, phi = step.h, phi_functions(step.alpha)
        dx, dv = step.unforced(phi)
        dx += h * h * phi[2] * force
        last = step.force(1, dx)
        correction = h * phi[2] * (last - force)
        return _Changes(dx, dv + h * phi[1] * force + correction, 1, last, correction)


class ShOULD(AbstractLangevinSolver):
    """Foster, Lyons & Oberhauser (2021), for the Langevin terms: strong order 3, at two gradients.

    The noise is additive, so Itô and Stratonovich agree. It needs `SpaceTimeTimeLevyArea`.
    """

    def order(self, terms: Any) -> int:
        return 3

    def _changes(self, step: _Step, force: Array) -> _Changes:
        h, phi, halfway = step.h, phi_functions(step.alpha), phi_functions(step.alpha / 2)
        middle = step.force(1 / 2, step.shifted(1 / 2, halfway, h * force))
        dx, dv = step.unforced(phi)
        dx += h * h * phi[2] * (force + 2 * middle) / 3
        last = step.force(1, dx)
        return _Changes(dx, dv + h * (phi[0] * force + 4 * halfway[0] * middle + last) / 6, 2, last)


class QUICSORT(AbstractLangevinSolver):
    """Scott, O'Kane, Jelinčič & Foster (2025), for the Langevin terms: strong order 3.

    It takes two gradients a step, at the nodes of Gauss's quadrature. The noise is additive, so Itô
    and Stratonovich agree. It needs `SpaceTimeTimeLevyArea`.
    """

    def order(self, terms: Any) -> int:
        return 3

    def start(self, system: System, t: Array, y: Array, slope: Array) -> None:
        return None

    def _changes(self, step: _Step, force: Array) -> _Changes:
        (left, right), h = _GAUSS_NODES, step.h
        early, late, third, phi = (phi_functions(c * step.alpha) for c in (left, right, 1 / 3, 1))
        first = step.force(left, step.shifted(left, early))
        second = step.force(right, step.shifted(right, late) + h * h / 3 * third[1] * first)
        moved = step.shifted(1, phi)
        pulled = h * (right * late[1] * first + left * early[1] * second) / 2
        w, area, skew = step.noise
        dv = phi[1] * (w - 12 * skew - step.alpha * (step.v + area + 6 * skew)) + 12 * skew
        return _Changes(moved + h * pulled, dv + h * (late[0] * first + early[0] * second) / 2, 2)
