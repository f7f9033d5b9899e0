"""What stays fixed during a solve, and what the loop asks of its events."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ...solvers.stepper import Stepper
from ...system.system import System
from ..common.time import Interval
from ..common.tstops import TStops
from ..controllers.base import BoundController, StepDecision
from ..delays.equation import Delays
from ..output.recorders import Recorder, Recording, SaveHorizon, Step
from .state import InitialState, LoopState, StepState, TrialStep


class Problem(eqx.Module):
    system: System
    solver: Stepper
    controller: BoundController
    interval: Interval
    recorders: list[Recorder]
    tstops: TStops | None
    events: "EventHandler"
    max_steps: int = eqx.field(static=True)
    delays: Delays | None = None

    def by_name(self, recordings: list[Recording]) -> dict[str, Recording]:
        return {recorder.name: own for recorder, own in zip(self.recorders, recordings)}


class Landing(eqx.Module):
    """How an accepted step ended, which a replay must repeat. By default it ran its full size."""

    @property
    def is_truncated(self) -> ArrayLike:
        return False

    def is_next_after(self, earlier: StepState, gap: Array) -> ArrayLike:
        """Whether no other event lies between it and a state a time `gap` before it."""
        return True

    def is_passed_by(self, state: StepState) -> ArrayLike:
        """Whether a replay that got to `state` has met its event already."""
        return False


class Ending(NamedTuple):
    """What the events add to a `Solution`."""

    made_jump: Array
    is_event: ArrayLike = False
    event_mask: PyTree = None
    num_events: Array | None = None


class EventHandler(eqx.Module):
    """What can end an accepted step other than its size. Here nothing can.

    Its subclasses, for tstops and for conditions, are in `events/`.
    """

    is_empty: ClassVar[bool] = True

    @property
    def locates_roots(self) -> bool:
        """Whether it reads the interpolant of every step."""
        return False

    @property
    def has_effects(self) -> bool:
        return False

    def recorders(self) -> list[Recorder]:
        return []

    def init(self, problem: Problem, initial: InitialState) -> InitialState:
        return initial

    def after_step(
        self,
        problem: Problem,
        loop_state: LoopState,
        trial: TrialStep,
        decision: StepDecision,
        running: Array,
    ) -> tuple[TrialStep, StepDecision]:
        """The attempt, ended at its first event and after any effect; and the decision on it."""
        return trial, decision

    def save_horizon(
        self, problem: Problem, state: StepState, steps: Array, is_last: Array
    ) -> SaveHorizon:
        return SaveHorizon(state.t, steps)

    def landing(self, state: StepState) -> Landing:
        """That of the step that led to `state`."""
        return Landing()

    def replay(
        self, problem: Problem, current: StepState, trial: TrialStep, landing: Any, theta: Array
    ) -> TrialStep:
        """`after_step` for a step that is known to end at the share `theta`, to differentiate."""
        return trial

    def listed(self, problem: Problem, recorded: dict[str, Recording], start: Step) -> Any:
        """The times, states and masks of the events met."""
        return None

    def finalise(self, problem: Problem, end: LoopState) -> Ending:
        return Ending(jnp.array(False))
