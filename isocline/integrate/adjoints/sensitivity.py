"""Forward sensitivities under error control.

The tangent s of the state obeys s' = f_y s + f_p dp, and is solved for beside it: Hairer, Nørsett &
Wanner, Solving Ordinary Differential Equations I, section I.14.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import vary_like
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ...system.layout import Layout
from ...system.mass import Mass
from ..events.handler import ConditionHandler
from ..loop.state import LoopState
from ..setup.integrator import Integrator, Outputs
from .base import AbstractSweepingAdjoint, Primal, require_no_controls, require_no_delays
from .continuous import (
    Method,
    block_form_of,
    last_time,
    outputs_from,
    require_fixed_jumps,
    save_times,
    start_of,
    times_reached,
    typical_size,
    unless_failed,
)


class AbstractContinuousAdjoint(AbstractSweepingAdjoint):
    """An adjoint whose forward mode solves the sensitivity equation."""

    def check(self, integrator: Integrator) -> None:
        if isinstance(integrator.problem.events, ConditionHandler):
            raise ValueError(
                f"`adjoint={type(self).__name__}()` cannot follow an `event`. Use the default "
                "adjoint, or for a steady state `ImplicitAdjoint()`."
            )
        self._check_controls(integrator)
        require_no_delays(integrator, self)
        if not integrator.problem.solver.splitting.takes_one_term:
            raise ValueError(
                f"`adjoint={type(self).__name__}()` cannot use `SemiImplicitEuler`. Use the "
                "default adjoint, which is exact for fixed steps."
            )
        if len(save_times(integrator)) != len(integrator.problem.recorders):
            raise ValueError(
                f"`adjoint={type(self).__name__}()` takes its own steps, so it cannot "
                "differentiate `steps` or `dense` output. Save at `ts`, or use the default adjoint."
            )
        if integrator.system.has_mass and integrator.system.jacobian_form is not None:
            raise ValueError(
                f"`adjoint={type(self).__name__}()` takes a `mass_matrix` only with a dense "
                "Jacobian. With `jac_sparsity` or GMRES, use the default adjoint."
            )
        if integrator.system.domain.is_bounded:
            raise ValueError(
                f"`adjoint={type(self).__name__}()` cannot see a component come to rest at zero, "
                "so it cannot be combined with `nonnegative`. Use the default adjoint."
            )

    def _check_controls(self, integrator: Integrator) -> None:
        require_no_controls(integrator, f"`adjoint={type(self).__name__}()`")

    def jvp(self, primal: Primal, tangents: Leaves) -> Outputs:
        (integrator_of, parameters, end, _), integrator = primal, primal.integrator
        require_no_controls(integrator, f"The forward mode of `{type(self).__name__}`")
        require_fixed_jumps(integrator, parameters)
        # The tolerances are meant for the state, so the change must be of a like size.
        sizes = [
            jnp.max(jnp.abs(d) / typical_size(p), initial=0) for p, d in zip(parameters, tangents)
        ]
        size = lax.stop_gradient(jnp.max(jnp.stack([s.astype(integrator.y0.dtype) for s in sizes])))
        size = jnp.where(size > 0, size, 1)
        change = [d / size.astype(d.dtype) for d in tangents]

        def field(t: Array, y: Array, s: Array) -> tuple[Array, Array]:
            def slope(parameters: Leaves, y: Array) -> Array:
                return integrator_of(parameters).system.field(t, y)

            return jax.jvp(slope, (parameters, y), (change, s))

        (y0, _), (dy0, dt0) = jax.jvp(
            lambda p: start_of(integrator_of(p)), (parameters,), (change,)
        )
        start = (y0, dy0 - dt0 * integrator.initial_state().slope)
        method, mass = Method.like(integrator), None
        if isinstance(given := integrator.system.mass, Mass):  # P s' + dP y' = f_y s + f_p dp
            own, moved = jax.jvp(
                lambda p: integrator_of(p).system.mass.matrix, (parameters,), (change,)
            )
            moved = jnp.where(given.is_algebraic[:, None], 0, moved)  # the rank stays
            mass = jnp.block([[own, jnp.zeros_like(own)], [moved, own]])
        if (tolerances := method.tolerances(integrator)) is not None:
            method = method.with_tolerances(*((each, each) for each in tolerances))
        interval, succeeded = integrator.interval, end.status == causes.NONE
        counts = [
            jnp.sum(interval.distance(recorder.times, end.step_state.t) >= 0, dtype=jnp.int32)
            for recorder in save_times(integrator)
        ]

        def outputs(parameters: Leaves, amount: Array) -> tuple[Outputs, Array]:
            """Linear in `amount` of the change; in the times, the interpolant is differentiated."""
            moved = integrator_of(parameters)
            t1, times = last_time(moved, end), times_reached(moved, end, counts)
            saved, last, status = method.solve(
                field,
                start,
                interval.start,
                t1,
                times,
                interval.eps,
                None,
                mass,
                block_form_of(integrator, (False, False)),
            )
            last = unless_failed(last, status, throw=False)
            *states, last = (y + amount * s for y, s in (*saved, last))
            return outputs_from(moved, end, counts, states, last), status

        zero = vary_like(jnp.zeros_like(size), size)
        _, changes, status = jax.jvp(outputs, (parameters, zero), (tangents, size), has_aux=True)
        # A solve that failed itself keeps the derivatives of what it saved on the way.
        return unless_failed(
            changes, jnp.where(succeeded, status, causes.NONE), integrator.options.throw
        )


class ForwardSensitivity(AbstractContinuousAdjoint):
    """Derivatives under error control, from the sensitivity equations. For few parameters.

    Each direction is solved for beside the state, with the solve's own method and tolerances, so
    stiff problems are served. Reverse mode takes one direction for each number differentiated.
    """

    def record(self, integrator: Integrator) -> tuple[Outputs, LoopState, None]:
        return *integrator.execute(), None

    def vjp(self, primal: Primal, cotangents: Outputs, needed: Array) -> Leaves:
        parameters = primal.parameters
        layout = Layout.of(parameters)

        def entry(direction: Array) -> Array:
            changes = self.jvp(primal, layout.unflatten(direction))
            pairs = zip(jax.tree.leaves(cotangents), jax.tree.leaves(changes))
            terms = [jnp.sum(jnp.where(c != 0, c * d, 0)).real for c, d in pairs]
            return jnp.sum(jnp.stack([term.astype(layout.dtype) for term in terms]))

        directions = jnp.eye(layout.flatten(parameters).size, dtype=layout.dtype)
        gradient = jax.vmap(entry)(vary_like(directions, parameters))
        return list(map(jnp.conj, layout.unflatten(gradient)))  # JAX's convention for cotangents
