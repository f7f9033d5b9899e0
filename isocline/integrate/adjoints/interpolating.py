"""The adjoint equation along the dense output of the solve."""

import jax
import jax.numpy as jnp
from jax import Array

from ..common.time import Time
from ..output.dense import segment_at
from ..output.recorders import Recorder, Recording, SegmentRecorder
from ..setup.arguments import NO_STEP_LIMIT
from ..setup.integrator import Integrator
from .adjoint_ode import AbstractBackwardAdjoint


class InterpolatingAdjoint(AbstractBackwardAdjoint):
    """Gradients under error control, for many parameters. Stiff problems are served.

    It keeps the solve's dense output, in memory that grows with `max_steps`, and solves the adjoint
    equation backwards along it with the same method and tolerances. Its forward mode is that of
    `ForwardSensitivity`.
    """

    _retraces = False

    def check(self, integrator: Integrator) -> None:
        super().check(integrator)
        if integrator.problem.max_steps == NO_STEP_LIMIT:
            raise ValueError("`InterpolatingAdjoint` keeps every step, so give it a `max_steps`.")

    def _recorders(self, integrator: Integrator) -> list[Recorder]:
        return [SegmentRecorder("dense", integrator.problem.max_steps, 1)]

    def _saved(
        self, integrator: Integrator, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        (count, segments), interval = own[0], integrator.interval

        def at(time: Time) -> tuple[Array, Array]:
            segment = segment_at(segments, count, interval, time)
            return segment.value(time), segment.rate(time)

        return jax.vmap(at)(times)

    def _at_end(
        self, integrator: Integrator, own: list[Recording], t: Time, y: Array
    ) -> tuple[Array, Array]:
        return y[None], self._saved(integrator, own, 0, t.at(None))[1]

    def _recall(
        self, integrator: Integrator, own: list[Recording], t: Array, retraced: Array
    ) -> Array:
        (count, segments), time = own[0], Time(t, jnp.zeros_like(t))
        y = segment_at(segments, count, integrator.interval, time).value(time)
        return jnp.where(count > 0, y, integrator.y0)
