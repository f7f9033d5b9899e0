"""What the loop asks of a step size controller."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ...solvers.base import AbstractSolver, NextOrder
from ...system.mass import RoundoffFloor
from ...system.system import System
from ..common.input_checks import Fault
from ..common.time import Interval

_UNCONTROLLED_SHARE = 1e-3


class Setting(NamedTuple):
    """The solve that a controller is to serve."""

    system: System
    solver: AbstractSolver
    error_order: int | None  # None without an error estimate
    interval: Interval
    y0: Array
    dt0: Array | None


class StepError(NamedTuple):
    """An attempted step, as a controller sees it."""

    h_abs: Array
    y0: Array
    y1: Array
    error: Array | None
    usable: Array  # false if anything in it was non-finite
    next_order: NextOrder | None
    floor: RoundoffFloor | None


class StepDecision(NamedTuple):
    accept: Array
    h_abs: Array  # of the next attempt
    state: Any
    cause: ArrayLike  # why the solve must end here, or `causes.NONE`


class BoundController(eqx.Module):
    """A controller fitted to one solve. It deals in lengths of steps, which are positive."""

    is_adaptive: ClassVar[bool] = False

    @abc.abstractmethod
    def start(self, setting: Setting, slope: Array) -> tuple[Array, Any, int]:
        """The first step's length, the state, and the field evaluations that they took."""

    @abc.abstractmethod
    def adapt_step_size(self, step_error: StepError, state: Any) -> StepDecision:
        """Accepts or rejects a step, and sizes the next."""

    def restart_step_size(self, system: System, rest: Interval, y: Array, slope: Array) -> Array:
        """The step for a method that has lost its past. Only adaptive controls are asked."""
        raise NotImplementedError

    def bounded(self, h_abs: Array) -> Array:
        """The nearest length that it allows."""
        return h_abs

    def scale(self, y0: Array, y1: Array) -> Array:
        """How large an error in each component may be, on a step from `y0` to `y1`."""
        return _UNCONTROLLED_SHARE * jnp.abs(y1 - y0)

    def too_tight(self, y: Array) -> Array:
        """For each component, whether rounding puts its tolerance out of reach."""
        return jnp.zeros(y.shape, bool)

    def faults(self, setting: Setting) -> list[Fault]:
        """Checks of the controller's own numbers."""
        return []


class ControllerWrapper(BoundController):
    """Acts as `controller` does, but for what a subclass overrides."""

    controller: BoundController

    def start(self, setting: Setting, slope: Array) -> tuple[Array, Any, int]:
        return self.controller.start(setting, slope)

    def restart_step_size(self, system: System, rest: Interval, y: Array, slope: Array) -> Array:
        return self.controller.restart_step_size(system, rest, y, slope)

    def scale(self, y0: Array, y1: Array) -> Array:
        return self.controller.scale(y0, y1)


class ControllerState(eqx.Module):
    """The step that a controller would take next, and the errors that it remembers."""

    _length: Array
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
    def bind(self, setting: Setting) -> BoundController:
        """Raises if it cannot serve this solve. It is called on the `as_arrays` copy."""


class AbstractAdaptiveStepSizeController(AbstractStepSizeController):
    """A controller that holds the local error within `rtol` and `atol`, measured by `norm`."""
