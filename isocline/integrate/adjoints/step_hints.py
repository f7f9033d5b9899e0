"""What a solve leaves, in constant memory, to guide the solve that comes back along it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import row
from ..common.time import Interval, Time
from ..controllers.base import Setting, Trial, Verdict, WrappedControl
from ..output.recorders import Reach, Recorder, Recording, Step
from .checkpoints import Tape

_MARKS = 255


class _Mark(NamedTuple):
    t: Time
    number: Array


class Trail(NamedTuple):
    peak: Array  # the largest size of each component
    marks: Tape  # where evenly many steps began

    def ahead_of(self, t: Time, interval: Interval) -> Array:
        """How far back from `t` each mark lies, nearest first; inf for those that do not."""
        marks = self.marks.checkpoints
        distances = interval.distance(marks.t, t)[:-1]
        is_ahead = (marks.number[:-1] >= 0) & (distances > 0)
        return jnp.sort(jnp.append(jnp.where(is_ahead, distances, jnp.inf), jnp.full(2, jnp.inf)))


class TrailRecorder(Recorder):
    interpolates = False

    @property
    def slots(self) -> int:
        return 0

    def reaches(self, slot: Array, reach: Reach) -> Array:
        return jnp.array(False)

    def entry(self, slot: Array, step: Step) -> PyTree:
        return jnp.abs(step.piece.curve.y1)

    def empty(self, example: Step) -> Recording:
        times = jnp.zeros(_MARKS + 1, example.end.value.dtype)
        marks = Tape(_Mark(Time(times, times), jnp.full(_MARKS + 1, -1, jnp.int32)), jnp.int32(1))
        return Recording(jnp.int32(0), Trail(jnp.abs(example.piece.curve.y0), marks))

    def record(self, recording: Recording, step: Step, reach: Reach, accepted: Array) -> Recording:
        (peak, marks), index = recording.entries, reach.steps - 1
        peak = jnp.where(accepted, jnp.maximum(peak, self.entry(index, step)), peak)
        marks = marks.offer(_Mark(step.piece.start, index), accepted)
        return recording._replace(entries=Trail(peak, marks))


class Guided(WrappedControl):
    """Lets no step cross more than two marks.

    Coming out of a quiet tail, steps grow tenfold each time, and would leap over an early
    transient that no stage happens to land on.
    """

    adaptive = True

    marks: Array  # as `Trail.ahead_of` gives them

    def start(self, setting: Setting, slope: Array) -> tuple[Array, Any, int]:
        length, state, evaluations = self.control.start(setting, slope)
        travelled = jnp.zeros_like(length)
        return self._limited(length, travelled), (state, travelled), evaluations

    def judge(self, trial: Trial, state: Any) -> Verdict:
        verdict = self.control.judge(trial, state[0])
        travelled = state[1] + jnp.where(verdict.accept, trial.length, 0)
        length = self._limited(verdict.length, travelled)
        return verdict._replace(length=length, state=(verdict.state, travelled))

    def _limited(self, length: Array, travelled: Array) -> Array:
        marks = self.marks.astype(length.dtype)
        passed = jnp.sum(marks <= travelled, dtype=jnp.int32)
        return jnp.minimum(length, row(marks, passed + 1) - travelled)
