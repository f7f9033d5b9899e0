"""Steps that are known before the solve."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._plumbing import as_time_array
from ...errors import causes
from ...solvers.stepper import Stepper
from ...system.system import System
from ..common.input_checks import Fault, fault_where
from ..common.time import Interval, Time
from .base import BoundController, ErrorEstimate, StepDecision
from .by_hand import UsableByHand


class ConstantStepSize(UsableByHand):
    """Steps of `dt0`, with a shorter last one. The error is not controlled."""

    def bind(
        self, system: System, solver: Stepper, interval: Interval, y0: Array, dt0: Array | None
    ) -> BoundController:
        if dt0 is None:
            raise ValueError(
                "`dt0` is None, but fixed steps need a size. Give `dt0`, or pass "
                "`stepsize_controller=PIDController(rtol=..., atol=...)` to have steps chosen."
            )
        return _BoundConstant(jnp.abs(dt0))


class _BoundConstant(BoundController):
    h_abs: Array

    def start(
        self, system: System, interval: Interval, y: Array, slope: Array
    ) -> tuple[Array, None, int]:
        return self.h_abs, None, 0

    def adapt_step_size(self, estimate: ErrorEstimate, state: None) -> StepDecision:
        return StepDecision(estimate.is_usable, self.h_abs, None, causes.NONE)

    def longest_steps(self, interval: Interval) -> Array:
        return self.h_abs


class StepTo(UsableByHand):
    """Steps to each of the times `ts`, which run from `t0` to `t1`. `dt0` must be None."""

    ts: Any

    def __init__(self, ts: Any):
        self.ts = as_time_array(ts, "ts")
        if len(self.ts) < 2:
            raise ValueError("The `ts` of `StepTo` needs at least two entries, `t0` and `t1`.")

    def as_arrays(self, time_dtype: np.dtype) -> "StepTo":
        return eqx.tree_at(lambda controller: controller.ts, self, Time.of(self.ts, time_dtype))

    def given_times(self) -> list:
        return [self.ts]

    def bind(
        self, system: System, solver: Stepper, interval: Interval, y0: Array, dt0: Array | None
    ) -> BoundController:
        if dt0 is not None:
            raise ValueError("`StepTo` fixes every step, the first too. Pass `dt0=None`.")
        return _BoundGrid(jnp.full_like(interval.direction, jnp.inf), self.ts)


class _BoundGrid(_BoundConstant):
    """Proposes unlimited steps, which the tstops then shorten."""

    ts: Time

    def longest_steps(self, interval: Interval) -> Array:
        return interval.distance(self.ts.at(slice(-1)), self.ts.at(slice(1, None)))

    def faults(self, interval: Interval) -> list[Fault]:
        ts = self.ts
        starts = jnp.abs(ts.at(0).since(interval.start)) <= interval.start_slack
        ends = jnp.abs(ts.at(-1).since(interval.end)) <= interval.end_slack
        advances = interval.distance(ts.at(slice(-1)), ts.at(slice(1, None))) > 0
        good = jnp.concatenate([starts[None], advances[:-1], (advances[-1] & ends)[None]])
        return [fault_where(causes.STEP_TIMES, ~(good & jnp.isfinite(ts.value)), ts.value)]
