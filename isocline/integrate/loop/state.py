"""What changes as the loop turns."""

from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from ...solvers.stepper import Stats, StepResult
from ...system.controls import Walk
from ..common.time import Time
from ..delays.past import Past
from ..output.recorders import EventOutcome, Step

RUNNING = -1  # a status; any other is a cause


class Chord(NamedTuple):
    """The straight line that the controls follow up to where they have been read."""

    end: Time
    rate: Array


class StepState(NamedTuple):
    """Where the solve stands after its last accepted step."""

    t: Time
    y: Array
    compensation: Array  # what rounding has so far kept out of `y`
    solver_state: Any
    tstop: Array | None = None  # the index of the next one
    event_state: Any = None  # the `EventHandler`'s own
    chord: Chord | None = None  # if an event can act within a step that has controls
    position: Any = None  # of any delays among their breaking points


class InitialState(NamedTuple):
    """Where the first step starts from, after any event at the start."""

    step_state: StepState
    slope: Array
    status: Array
    event: EventOutcome | None = None


class LoopState(NamedTuple):
    step_state: StepState
    h_abs: Array  # proposed for the next attempt
    controller_state: Any
    status: Array
    attempts: Array
    accepted: Array
    stats: Stats
    walk: Walk | None = None  # along the system's controls
    past: Past | None = None  # that any delays read


class TrialStep(NamedTuple):
    """All that an attempt gives, whether or not it is then accepted."""

    step: Step
    candidate: StepState
    result: StepResult
    hits_tstop: Array  # or the end
    is_last: Array
    walk: Walk | None
    outlook: Any = None  # on the past, if there are delays

    def with_evaluations(self, more: ArrayLike) -> "TrialStep":
        stats = self.result.stats.with_evaluations(more)
        return self._replace(result=self.result._replace(stats=stats))


def is_running(loop_state: LoopState) -> Array:
    return loop_state.status == RUNNING
