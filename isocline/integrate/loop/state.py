"""What the loop works on: the fixed problem, and the progress that it makes."""

from typing import Any, NamedTuple

import equinox as eqx
from jax import Array

from ...solvers.base import AbstractSolver, Stats, StepResult
from ...system.system import System
from ..common.time import Interval, Time
from ..common.tstops import TStops
from ..controllers.base import BoundController
from ..events.conditions import Conditions
from ..events.state import EventState
from ..output.recorders import Recorder, Step

RUNNING = -1  # a status; any other is a cause


class Problem(eqx.Module):
    """All that stays fixed during a solve."""

    system: System
    solver: AbstractSolver
    controller: BoundController
    interval: Interval
    recorders: list[Recorder]
    tstops: TStops | None
    conditions: Conditions | None
    max_steps: int = eqx.field(static=True)

    @property
    def has_discontinuities(self) -> bool:
        return self.tstops is not None or self.conditions is not None


class StepState(NamedTuple):
    """Where the solve stands after its last accepted step."""

    t: Time
    y: Array
    compensation: Array  # what rounding has so far kept out of `y`
    solver_state: Any
    tstop: Array | None = None  # the index of the next one
    event_state: EventState | None = None


class LoopState(NamedTuple):
    step_state: StepState
    h_abs: Array  # proposed for the next attempt
    controller_state: Any
    status: Array
    attempts: Array
    accepted: Array
    stats: Stats


class TrialStep(NamedTuple):
    """All that an attempt gives, whether or not it is then accepted."""

    step: Step
    candidate: StepState
    result: StepResult
    stats: Stats
    hits_tstop: Array  # on a stop, or on the end
    is_last: Array


def is_running(loop_state: LoopState) -> Array:
    return loop_state.status == RUNNING
