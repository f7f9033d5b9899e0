"""Derivatives of a solve that has come to rest, from the steady state's own equations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import epsilon, implicit_in
from ...errors import causes
from ...errors.raising import guard
from ...linalg.systems.stepping import abs_matvec
from ...system.conservation_laws import ConservationLaws
from ...system.steady_state import SteadyStateEquations, dense
from ...system.system import System
from ..loop.state import LoopState
from ..setup.integrator import Integrator, Outputs
from .base import AbstractAdjoint, require_no_controls, require_no_delays

# The last state is at rest if Newton would move it by less than this share of the state's size.
_NEAR_REST = 0.05
_EARLY = 0.037  # a share of the solve at which a passing source may still show
_NOT_AT_REST, _NOT_ISOLATED = 1, 2
_MESSAGES = [
    "",
    "`ImplicitAdjoint` needs a solve that ends at a steady state, and this one does not. Solve to "
    "`t1=inf` with `Event(steady_state_event())`, or use the default adjoint.",
    "The steady state is not isolated, or a dose or a source changed a conserved sum. Where the "
    "solve ends then depends on its path, which `ImplicitAdjoint` cannot see. Use the default "
    "adjoint.",
]


class ImplicitAdjoint(AbstractAdjoint):
    """Differentiates the last state as a root of the field, with no pass over the steps.

    Sums of components that the field conserves are found and kept fixed, so a singular Jacobian
    of that kind is served. It saves at `t1` only, and its Jacobian is dense.

    Args:
        linear_solver: Accepted for Diffrax programs. It has no effect.
        tags: Likewise.
    """

    def __init__(self, linear_solver: Any = None, tags: Any = frozenset()):
        pass

    def check(self, integrator: Integrator) -> None:
        require_no_controls(integrator, "`ImplicitAdjoint`")
        require_no_delays(integrator, self)
        if integrator.options.dense or any(
            s.t0 or s.every or s.requested is not None for s in integrator.savings
        ):
            raise ValueError(
                "`ImplicitAdjoint` serves the last state alone: use `SaveAt(t1=True)`."
            )

    def execute(self, integrator: Integrator) -> tuple[Outputs, LoopState]:
        self.check(integrator)
        arrays = jax.tree.map(
            lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, integrator
        )
        initial = arrays.initial_state()
        end, recordings = arrays.run(initial)
        last = end.step_state._replace(y=_at_rest(integrator, end))
        integrator = dataclasses.replace(arrays, savings=integrator.savings)
        return integrator.finish(initial, last, end.accepted, recordings), end


def _at_rest(integrator: Integrator, end: LoopState) -> Array:
    def tangent(inputs: tuple, y: Array, change: tuple) -> Array:
        # All of this is traced only if the solve is differentiated.
        system, y0, ts, succeeded = inputs

        def state(system: System, y0: Array) -> tuple[Array, Array]:
            rest = SteadyStateEquations(
                dense(system), ts[-1], y0, ConservationLaws.of(dense(system), ts, y)
            )
            fault = jnp.where(succeeded, _fault(*lax.stop_gradient((rest, y)), has_effects), 0)
            return rest.with_implicit_derivative(y, ~succeeded | (fault != 0)), fault

        _, moved, fault = jax.jvp(state, (system, y0), change[:2], has_aux=True)
        return moved * guard(jnp.ones((), y.dtype), fault, _MESSAGES) if throw else moved

    throw, has_effects = integrator.options.throw, integrator.problem.events.has_effects
    t0, t1 = lax.stop_gradient(integrator.interval.start.value), end.step_state.t.value
    inputs = (
        integrator.system,
        integrator.y0,
        jnp.stack([t0, t0 + _EARLY * (t1 - t0), t1]),
        end.status == causes.NONE,
    )
    return implicit_in(tangent, inputs, end.step_state.y)


def _fault(rest: SteadyStateEquations, y: Array, has_effects: bool) -> Array:
    correction, is_regular = rest.correction(y)
    size = jnp.max(jnp.maximum(jnp.abs(rest.origin), jnp.abs(y)))
    is_far = jnp.max(jnp.abs(correction)) > _NEAR_REST * size
    fault = jnp.where(is_far, _NOT_AT_REST, jnp.where(is_regular, 0, _NOT_ISOLATED))
    # The sums must have held all the way.
    rounding = epsilon(y, 0.5) * abs_matvec(rest.sums, jnp.full_like(y, size))
    has_moved = has_effects | (jnp.abs(rest.residual(y)) > rounding)
    return jnp.where(jnp.any(rest.laws.replaces & has_moved), _NOT_ISOLATED, fault)
