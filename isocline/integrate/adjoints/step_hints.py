"""What a solve leaves, in constant memory, to guide the solve that comes back along it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import row
from ...system.system import System
from ..common.time import Interval, Time
from ..controllers.base import ControllerWrapper, ErrorEstimate, StepDecision
from ..output.recorders import Recording, SaveHorizon, Step, SummaryRecorder
from .checkpoints import Tape

_HINTS = 255


class _Hint(NamedTuple):
    t: Time
    number: Array


class StepHints(NamedTuple):
    peak: Array  # the largest size of each component
    hint_times: Tape  # where evenly many steps began

    def ahead_of(self, t: Time, interval: Interval) -> Array:
        """How far back from `t` each hint lies, nearest first; inf for those that do not."""
        hint_times = self.hint_times.checkpoints
        distances = interval.distance(hint_times.t, t)[:-1]
        is_ahead = (hint_times.number[:-1] >= 0) & (distances > 0)
        return jnp.sort(jnp.append(jnp.where(is_ahead, distances, jnp.inf), jnp.full(2, jnp.inf)))


class HintRecorder(SummaryRecorder):
    def entry(self, slot: Array, step: Step) -> PyTree:
        return jnp.abs(step.segment.interpolant.y1)

    def empty(self, example: Step) -> Recording:
        times = jnp.zeros(_HINTS + 1, example.end.value.dtype)
        hint_times = Tape(
            _Hint(Time(times, times), jnp.full(_HINTS + 1, -1, jnp.int32)), jnp.int32(1)
        )
        return Recording(
            jnp.int32(0), StepHints(jnp.abs(example.segment.interpolant.y0), hint_times)
        )

    def record(
        self, recording: Recording, step: Step, horizon: SaveHorizon, accepted: Array
    ) -> Recording:
        (peak, hint_times), index = recording.entries, horizon.steps - 1
        peak = jnp.where(accepted, jnp.maximum(peak, self.entry(index, step)), peak)
        hint_times = hint_times.offer(_Hint(step.segment.start, index), accepted)
        return recording._replace(entries=StepHints(peak, hint_times))


class HintedController(ControllerWrapper):
    """Lets no step cross more than two hint times.

    Coming out of a quiet tail, steps grow tenfold each time, and would leap over an early
    transient that no stage happens to land on.
    """

    hint_times: Array  # as `StepHints.ahead_of` gives them

    def start(
        self, system: System, interval: Interval, y: Array, slope: Array
    ) -> tuple[Array, Any, int]:
        h_abs, state, evaluations = self.controller.start(system, interval, y, slope)
        travelled = jnp.zeros_like(h_abs)
        return self._limited(h_abs, travelled), (state, travelled), evaluations

    def adapt_step_size(self, estimate: ErrorEstimate, state: Any) -> StepDecision:
        decision = self.controller.adapt_step_size(estimate, state[0])
        travelled = state[1] + jnp.where(decision.accept, estimate.h_abs, 0)
        h_abs = self._limited(decision.h_abs, travelled)
        return decision._replace(h_abs=h_abs, state=(decision.state, travelled))

    def _limited(self, h_abs: Array, travelled: Array) -> Array:
        hint_times = self.hint_times.astype(h_abs.dtype)
        passed = jnp.sum(hint_times <= travelled, dtype=jnp.int32)
        return jnp.minimum(h_abs, row(hint_times, passed + 1) - travelled)
