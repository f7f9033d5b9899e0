"""Forward sensitivities under error control.

The tangent s of the state obeys s' = f_y s + f_p dp, and is solved for beside it: Hairer, Nørsett &
Wanner, Solving Ordinary Differential Equations I, section I.14.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import vary_like
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ...solvers.layout import Layout
from ..loop import Progress
from ..plan import Outputs, Plan
from .base import AbstractAdjoint, PlanOf
from .continuous import (
    Method,
    outputs_from,
    save_times,
    start_at_fixed_time,
    typical_size,
    unless_failed,
)


class AbstractContinuousAdjoint(AbstractAdjoint):
    """An adjoint whose forward mode solves the sensitivity equation."""

    def check(self, plan: Plan) -> None:
        if len(save_times(plan)) != len(plan.problem.recorders):
            raise ValueError(
                f"`adjoint={type(self).__name__}()` takes its own steps, so it cannot "
                "differentiate `steps` or `dense` output. Save at `ts`, or use the default adjoint."
            )

    def push(self, plan_of: PlanOf, parameters: Leaves, end: Progress, tangents: Leaves) -> Outputs:
        plan = plan_of(parameters)
        # The tolerances are meant for the state, so the change must be of a like size.
        sizes = [
            jnp.max(jnp.abs(d) / typical_size(p), initial=0) for p, d in zip(parameters, tangents)
        ]
        size = lax.stop_gradient(
            jnp.max(jnp.stack([s.astype(plan.setting.y0.dtype) for s in sizes]))
        )
        size = jnp.where(size > 0, size, 1)
        change = [d / size.astype(d.dtype) for d in tangents]

        def field(t: Array, y: Array, s: Array) -> tuple[Array, Array]:
            def slope(parameters: Leaves, y: Array) -> Array:
                return plan_of(parameters).setting.system.field(t, y)

            return jax.jvp(slope, (parameters, y), (change, s))

        start = jax.jvp(lambda p: start_at_fixed_time(plan_of(p)), (parameters,), (change,))
        method = Method.like(plan, lambda tolerance: (tolerance, tolerance))

        def outputs(parameters: Leaves, amount: Array) -> tuple[Outputs, Array]:
            """Linear in `amount` of the change; in the times, the interpolant is differentiated."""
            moved = plan_of(parameters)
            t0, interval = plan.setting.interval.start, moved.setting.interval
            times = [recorder.times for recorder in save_times(moved)]
            saved, last, status = method.solve(field, start, t0, interval.end, times, interval.eps)
            *states, last = (y + amount * s for y, s in (*saved, last))
            counts = [jnp.int32(len(ys)) for ys in states]
            return outputs_from(moved, end, counts, states, last), status

        zero = vary_like(jnp.zeros_like(size), size)
        _, changes, status = jax.jvp(outputs, (parameters, zero), (tangents, size), has_aux=True)
        # A solve that failed itself has raised already, or was asked not to.
        changes = unless_failed(changes, end.status, throw=False)
        return unless_failed(changes, jnp.where(end.status == causes.NONE, status, 0), plan.throw)


class ForwardSensitivity(AbstractContinuousAdjoint):
    """Derivatives under error control, from the sensitivity equations. For few parameters.

    Each direction is solved for beside the state, with the solve's own method and tolerances, so
    stiff problems are served. Reverse mode takes one direction for each number differentiated.
    """

    def record(self, plan: Plan) -> tuple[Outputs, Progress, None]:
        return *plan.execute(), None

    def pull(
        self,
        plan_of: PlanOf,
        parameters: Leaves,
        end: Progress,
        tape: Any,
        cotangents: Outputs,
        needed: Array,
    ) -> Leaves:
        layout = Layout.of(parameters)

        def entry(direction: Array) -> Array:
            changes = self.push(plan_of, parameters, end, layout.unflatten(direction))
            pairs = zip(jax.tree.leaves(cotangents), jax.tree.leaves(changes))
            return sum(
                (jnp.sum(c * d).real.astype(layout.dtype) for c, d in pairs), direction[0] * 0
            )

        directions = jnp.eye(layout.flatten(parameters).size, dtype=layout.dtype)
        gradient = jax.vmap(entry)(vary_like(directions, parameters))
        return list(map(jnp.conj, layout.unflatten(gradient)))  # JAX's convention for cotangents
