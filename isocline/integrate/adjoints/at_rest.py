"""Derivatives of a solve that has come to rest, from the steady state's own equations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import implicit_in
from ...errors import causes
from ...errors.raising import guard
from ...solvers.equilibrium import Laws, Rest, dense
from ..plan import Outputs, Plan
from ..problem import Progress
from .base import AbstractAdjoint

# The last state is at rest if Newton would move it by less than this share of the state's size.
_NEAR_REST = 0.05
_NOT_AT_REST, _NOT_ISOLATED = 1, 2
_MESSAGES = [
    "",
    "`ImplicitAdjoint` needs a solve that ends at a steady state, and this one does not. Solve to "
    "`t1=inf` with `Event(steady_state_event())`, or use the default adjoint.",
    "The steady state is not isolated, even with the conserved sums held fixed. Where the solve "
    "ends then depends on its path, which `ImplicitAdjoint` cannot see. Use the default adjoint.",
]


class ImplicitAdjoint(AbstractAdjoint):
    """Differentiates the last state as a root of the field, with no pass over the steps.

    Sums of components that the field conserves are found and held, so a singular Jacobian of that
    kind is served. It saves at `t1` only, and its Jacobian is dense.

    Args:
        linear_solver: Accepted for Diffrax programs. It has no effect.
        tags: Likewise.
    """

    def __init__(self, linear_solver: Any = None, tags: Any = frozenset()):
        pass

    def execute(self, plan: Plan) -> tuple[Outputs, Progress]:
        if plan.dense or any(s.t0 or s.every or s.requested is not None for s in plan.savings):
            raise ValueError(
                "`ImplicitAdjoint` serves the last state alone: use `SaveAt(t1=True)`."
            )
        arrays = jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, plan)
        origin = arrays.origin()
        end, recordings = arrays.run(origin)
        last = end.position._replace(y=_at_rest(plan, end))
        plan = dataclasses.replace(arrays, savings=plan.savings)
        return plan.finish(origin, last, end.accepted, recordings), end


def _at_rest(plan: Plan, end: Progress) -> Array:
    def tangent(inputs: tuple, y: Array, change: tuple) -> Array:
        # All of this is traced only if the solve is differentiated.
        system, y0, t, succeeded = inputs
        laws = Laws.of(dense(system), t, jnp.stack([y0, (y0 + y) / 2, y]))
        rest = lax.stop_gradient(Rest(dense(system), t, y0, laws))
        correction, is_regular = rest.correction(lax.stop_gradient(y))
        size = lax.stop_gradient(jnp.max(jnp.maximum(jnp.abs(y0), jnp.abs(y))))
        fault = jnp.where(jnp.max(jnp.abs(correction)) > _NEAR_REST * size, _NOT_AT_REST, 0)
        fault = jnp.where(succeeded, jnp.where(is_regular | (fault != 0), fault, _NOT_ISOLATED), 0)

        def state(system: Any, y0: Array) -> Array:
            return Rest(dense(system), t, y0, laws).known_to_be(y, ~succeeded | (fault != 0))

        moved = jax.jvp(state, (system, y0), change[:2])[1]
        return moved * guard(jnp.ones((), y.dtype), fault, _MESSAGES) if throw else moved

    setting, throw = plan.setting, plan.throw
    inputs = setting.system, setting.y0, end.position.t.value, end.status == causes.NONE
    return implicit_in(tangent, inputs, end.position.y)
