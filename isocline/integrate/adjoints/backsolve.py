"""The adjoint equation beside a second, backward solve for the state."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, require_instance
from ...solvers.base import AbstractSolver
from ...solvers.explicit import Heun
from ..common.time import Time
from ..common.tstops import GivenTStops
from ..controllers import AbstractStepSizeController, ConstantStepSize
from ..controllers.clip import split_times, unclipped
from ..controllers.tolerance import rms_norm
from ..output.recorders import Recorder, Recording
from ..setup.arguments import step_limit
from ..setup.integrator import Integrator
from .adjoint_ode import AbstractBackwardAdjoint
from .continuous import Method, save_times


class BacksolveAdjoint(AbstractBackwardAdjoint):
    """Gradients in constant memory, by solving for the state again, backwards, beside the adjoint.

    That is unstable wherever the solution forgets its past, so it is not for stiff or strongly
    damped problems. With adaptive steps, a backward solve that strays from the saved states fails.
    Its forward mode is that of `ForwardSensitivity`.

    It takes Stratonovich equations and additive noise, on a `VirtualBrownianTree`, in reverse mode.
    If the solver is not valid for any Stratonovich noise, the backward solve uses `Heun()`.

    Args:
        **kwargs: `solver`, `stepsize_controller`, `dt0`, `max_steps` and `throw` for the backward
            solve, where they should differ from the forward one's. `adjoint` has no effect.
    """

    _retraces = True
    kwargs: dict[str, Any]

    def __init__(self, **kwargs: Any):
        known = {"solver", "stepsize_controller", "dt0", "max_steps", "throw", "adjoint"}
        if unknown := sorted(kwargs.keys() - known):
            raise ValueError(f"`BacksolveAdjoint` takes {sorted(known)}, but was given {unknown}.")
        if "solver" in kwargs:
            require_instance(kwargs["solver"], "solver", AbstractSolver, "Tsit5()")
        controller = kwargs.get("stepsize_controller", ConstantStepSize())
        kind = AbstractStepSizeController
        require_instance(controller, "stepsize_controller", kind, "PIDController(...)")
        step_limit(kwargs.get("max_steps"), saves_each_step=False)
        self.kwargs = kwargs

    def check(self, integrator: Integrator) -> None:
        super().check(integrator)
        if integrator.system.has_mass:
            raise ValueError(
                "`BacksolveAdjoint` cannot take a `mass_matrix`. Use the default adjoint, "
                "`InterpolatingAdjoint` or `ForwardSensitivity`."
            )

    def _check_controls(self, integrator: Integrator) -> None:
        if (controls := integrator.system.controls) is None:
            return
        if not controls.is_repeatable:
            raise ValueError(
                "`BacksolveAdjoint` cannot go back along an `UnsafeBrownianPath`. Use the default "
                "adjoint, or a `VirtualBrownianTree`."
            )
        solvers = integrator.problem.solver, self._method(integrator).solver
        is_ito = any(own.calculus == "ito" for own in solvers)
        if is_ito and controls.is_stochastic and not controls.is_additive:
            raise ValueError(
                "`BacksolveAdjoint` cannot retrace an Itô equation whose noise reads `y`. Use the "
                "default adjoint, or write the equation in Stratonovich's sense and use `Heun()`."
            )

    def _method(self, integrator: Integrator) -> Method:
        same, dt0 = super()._method(integrator), self.kwargs.get("dt0", integrator.dt0)
        dtype = integrator.interval.direction.dtype
        controller, *own = unclipped(self.kwargs.get("stepsize_controller", same.controller))
        steps, jumps, _ = lax.stop_gradient(split_times(own[0], own[1], dtype))
        solver, controls = same.solver, integrator.system.controls
        if controls is not None and controls.is_stochastic:
            # The adjoint's noise reads its state, even if that of the solve does not.
            general = dataclasses.replace(controls, is_additive=False, friction=None)
            solver = solver if solver.takes(general) and solver.calculus != "ito" else Heun()
        return Method(
            self.kwargs.get("solver", solver),
            controller,
            None if dt0 is None else jnp.abs(jnp.asarray(dt0, dtype)),
            self.kwargs.get("max_steps", same.max_steps),
            GivenTStops(same.given_tstops.steps + steps, same.given_tstops.jumps + jumps),
        )

    def _throws(self, integrator: Integrator) -> bool:
        return self.kwargs.get("throw", integrator.options.throw)

    def _recorders(self, integrator: Integrator) -> list[Recorder]:
        state = Traced(lambda t, y: y, integrator.interval.start.value, integrator.y0)
        return [dataclasses.replace(user, fn=state) for user in save_times(integrator)]

    def _saved(
        self, integrator: Integrator, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        ys = own[which].entries
        return ys, jax.vmap(integrator.system.field)(times.value, ys)

    def _at_end(
        self, integrator: Integrator, own: list[Recording], t: Time, y: Array
    ) -> tuple[Array, Array]:
        return y[None], integrator.system.field(t.value, y)[None]

    def _recall(
        self, integrator: Integrator, own: list[Recording], t: Array, retraced: Array
    ) -> Array:
        return retraced


def adjoint_rms_seminorm(parts: tuple) -> Array:
    """A `norm` for the controller of a `BacksolveAdjoint` that ignores the parameters' gradients.

    Their errors do not feed back into the solve, so this saves steps: Kidger, Chen & Lyons (2021),
    ICML, PMLR 139, 5443-5452.
    """
    return rms_norm(parts[:2])
