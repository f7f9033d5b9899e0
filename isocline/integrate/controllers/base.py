"""What the loop asks of a step size controller."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ...solvers.stepper import Stepper
from ...system.system import System
from ..common.input_checks import Fault
from ..common.time import Interval
from .tolerance import ErrorEstimate, Tolerance

_UNCONTROLLED_SHARE = 1e-3


class StepDecision(NamedTuple):
    accept: Array
    h_abs: Array  # of the next attempt
    state: Any
    cause: ArrayLike  # why the solve must end here, or `causes.NONE`
    is_usable: Array | None = None  # as in the estimate, if the controller found it on its way


class BoundController(eqx.Module):
    """A controller bound to one solve. It deals in step sizes, which are positive."""

    @property
    def is_adaptive(self) -> bool:
        return False

    @abc.abstractmethod
    def start(
        self, system: System, interval: Interval, y: Array, slope: Array
    ) -> tuple[Array, Any, int]:
        """The first step's size, the state, and the field evaluations that they took."""

    @abc.abstractmethod
    def adapt_step_size(self, estimate: ErrorEstimate, state: Any) -> StepDecision:
        """Accepts or rejects a step, and sizes the next."""

    def restart_step_size(self, system: System, rest: Interval, y: Array, slope: Array) -> Array:
        """The step for a method that has lost its past. Only adaptive ones are asked."""
        raise NotImplementedError

    def tolerances(self) -> Tolerance:
        """Only adaptive ones are asked."""
        raise NotImplementedError

    def longest_steps(self, interval: Interval) -> Array:
        """A bound on the size of each, or one for all."""
        return self.bounded(jnp.full_like(interval.direction, jnp.inf))

    def bounded(self, h_abs: Array) -> Array:
        """The nearest step size that it allows."""
        return h_abs

    def scale(self, y0: Array, y1: Array) -> Array:
        """How large an error in each component may be, on a step from `y0` to `y1`."""
        return _UNCONTROLLED_SHARE * jnp.abs(y1 - y0)

    def too_tight(self, y: Array) -> Array:
        """For each component, whether rounding puts its tolerance out of reach."""
        return jnp.zeros(y.shape, bool)

    def faults(self, interval: Interval) -> list[Fault]:
        """Checks of the controller's own numbers."""
        return []


class ControllerWrapper(BoundController):
    """Acts as `controller` does, but for what a subclass overrides."""

    controller: BoundController

    @property
    def is_adaptive(self) -> bool:
        return self.controller.is_adaptive

    def start(
        self, system: System, interval: Interval, y: Array, slope: Array
    ) -> tuple[Array, Any, int]:
        return self.controller.start(system, interval, y, slope)

    def restart_step_size(self, system: System, rest: Interval, y: Array, slope: Array) -> Array:
        return self.controller.restart_step_size(system, rest, y, slope)

    def scale(self, y0: Array, y1: Array) -> Array:
        return self.controller.scale(y0, y1)


class ControllerState(eqx.Module):
    """The step that a controller would take next, and the errors that it remembers."""

    _length: Array  # the step size, under the name that pickles hold
    _history: Any


class AbstractStepSizeController(eqx.Module):
    """Chooses the steps of a solve."""

    def as_arrays(self, time_dtype: np.dtype) -> "AbstractStepSizeController":
        """A copy whose numbers are arrays, so that changing one does not recompile."""
        return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, self)

    def given_times(self) -> list:
        """The arrays of times that fix its steps."""
        return []

    @abc.abstractmethod
    def bind(
        self, system: System, solver: Stepper, interval: Interval, y0: Array, dt0: Array | None
    ) -> BoundController:
        """Raises if it cannot serve this solve. It is called on the `as_arrays` copy."""


class AbstractAdaptiveStepSizeController(AbstractStepSizeController):
    """A controller that holds the local error within `rtol` and `atol`, measured by `norm`."""
