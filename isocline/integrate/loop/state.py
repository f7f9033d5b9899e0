"""What the loop works on: the fixed problem, and the progress that it makes."""

from typing import Any, NamedTuple

import equinox as eqx
from jax import Array

from ...solvers.base import AbstractSolver, Attempt, Work
from ...system.system import System
from ..common.time import Interval, Time
from ..common.tstops import Stops
from ..controllers.base import Control
from ..events.conditions import Conditions
from ..events.state import Watch
from ..output.recorders import Recorder, Step

RUNNING = -1  # a status; any other is a cause


class Problem(eqx.Module):
    """All that stays fixed during a solve."""

    system: System
    solver: AbstractSolver
    control: Control
    interval: Interval
    recorders: list[Recorder]
    stops: Stops | None
    conditions: Conditions | None
    max_steps: int = eqx.field(static=True)

    @property
    def has_breaks(self) -> bool:
        return self.stops is not None or self.conditions is not None


class Position(NamedTuple):
    """Where the solve stands after its last accepted step."""

    t: Time
    y: Array
    dropped: Array  # what rounding has so far kept out of `y`
    stepper: Any
    stop: Array | None = None  # the index of the next one
    watch: Watch | None = None


class Progress(NamedTuple):
    position: Position
    length: Array  # proposed for the next attempt
    controller: Any
    status: Array
    attempts: Array
    accepted: Array
    work: Work


class Stride(NamedTuple):
    """All that an attempt gives, whether or not it is then accepted."""

    step: Step
    there: Position
    attempt: Attempt
    work: Work
    lands: Array  # on a stop, or on the end
    is_last: Array


def is_running(progress: Progress) -> Array:
    return progress.status == RUNNING
