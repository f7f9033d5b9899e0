"""Times that the steps of another controller must land on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from ..._plumbing import as_time_array, require_instance
from ...solvers.stepper import Stepper
from ...system.system import System
from ..common.time import Interval, Time
from ..common.tstops import GivenTStops
from .base import AbstractAdaptiveStepSizeController, AbstractStepSizeController, BoundController
from .by_hand import UsableByHand
from .pid import PIDController


class ClipStepSizeController(UsableByHand, AbstractAdaptiveStepSizeController):
    """The steps of `controller`, shortened to land on given times.

    The times may come in any order, and those outside the interval are ignored.

    Args:
        controller: Any other controller.
        step_ts: Times to step to, such as kinks of the field.
        jump_ts: Times at which the field jumps. Each step sees it from one side only, the solver
            starts afresh after it, and the solution can be differentiated in these times.
        store_rejected_steps: Accepted for Diffrax programs. With noise, the end of every rejected
            step is stepped to anyway.
    """

    controller: AbstractStepSizeController
    step_ts: Any
    jump_ts: Any

    def __init__(
        self,
        controller: AbstractStepSizeController,
        step_ts: Any = None,
        jump_ts: Any = None,
        store_rejected_steps: int | None = None,
    ):
        example = "PIDController(rtol=..., atol=...)"
        require_instance(controller, "controller", AbstractStepSizeController, example)
        self.controller = controller
        self.step_ts = None if step_ts is None else as_time_array(step_ts, "step_ts")
        self.jump_ts = None if jump_ts is None else as_time_array(jump_ts, "jump_ts")

    @property
    def rtol(self) -> Any:
        return getattr(self.controller, "rtol", None)

    @property
    def atol(self) -> Any:
        return getattr(self.controller, "atol", None)

    @property
    def norm(self) -> Callable | None:
        return getattr(self.controller, "norm", None)

    def bind(
        self, system: System, solver: Stepper, interval: Interval, y0: Array, dt0: Array | None
    ) -> BoundController:
        return self.controller.bind(system, solver, interval, y0, dt0)


def unclipped(
    controller: AbstractStepSizeController,
) -> tuple[AbstractStepSizeController, list, list]:
    """The controller that sizes the steps, and all arrays of `step_ts` and of `jump_ts`."""
    if isinstance(controller, ClipStepSizeController):
        inner, steps, jumps = unclipped(controller.controller)
    elif isinstance(controller, PIDController):
        inner, steps, jumps = controller, [], []
        if controller.step_ts is not None or controller.jump_ts is not None:
            inner = dataclasses.replace(controller, step_ts=None, jump_ts=None)
    else:
        return controller, [], []
    for arrays, own in ((steps, controller.step_ts), (jumps, controller.jump_ts)):
        if own is not None:
            arrays.append(own)
    return inner, steps, jumps


def split_times(steps: list, jumps: list, dtype: np.dtype) -> GivenTStops:
    def split(arrays: list) -> list[Time]:
        return [Time.of(times, dtype) for times in arrays if len(times)]

    return GivenTStops(split(steps), split(jumps), are_declared=bool(steps or jumps))
