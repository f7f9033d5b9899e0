"""The adjoint equation along the dense output of the solve."""

import jax
import jax.numpy as jnp
from jax import Array

from ..common.time import Time
from ..output.dense import piece_at
from ..output.recorders import Pieces, Recorder, Recording
from ..setup.arguments import NO_STEP_LIMIT
from ..setup.integrator import Plan
from .adjoint_ode import AbstractBackwardAdjoint


class InterpolatingAdjoint(AbstractBackwardAdjoint):
    """Gradients under error control, for many parameters. Stiff problems are served.

    It keeps the solve's dense output, in memory that grows with `max_steps`, and solves the adjoint
    equation backwards along it with the same method and tolerances. Its forward mode is that of
    `ForwardSensitivity`.
    """

    _retraces = False

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if plan.problem.max_steps == NO_STEP_LIMIT:
            raise ValueError("`InterpolatingAdjoint` keeps every step, so give it a `max_steps`.")

    def _recorders(self, plan: Plan) -> list[Recorder]:
        return [Pieces(plan.problem.max_steps, 1)]

    def _saved(
        self, plan: Plan, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        (count, pieces), interval = own[0], plan.setting.interval

        def at(time: Time) -> tuple[Array, Array]:
            piece = piece_at(pieces, count, interval, time)
            return piece.value(time), piece.rate(time)

        return jax.vmap(at)(times)

    def _at_end(self, plan: Plan, own: list[Recording], t: Time, y: Array) -> tuple[Array, Array]:
        return y[None], self._saved(plan, own, 0, t.at(None))[1]

    def _recall(self, plan: Plan, own: list[Recording], t: Array, retraced: Array) -> Array:
        (count, pieces), time = own[0], Time(t, jnp.zeros_like(t))
        y = piece_at(pieces, count, plan.setting.interval, time).value(time)
        return jnp.where(count > 0, y, plan.setting.y0)
