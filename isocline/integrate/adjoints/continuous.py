"""What the adjoints share that solve a differential equation for the derivative."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, select, vary_like
from ...errors import causes
from ...errors.raising import guard
from ...solvers.stepper import Stepper
from ...system.driven import FlatTerm
from ...system.system import BlockTriangularForm
from ...terms.base import ODETerm
from ...terms.multi import MultiTerm
from ..common.time import Time
from ..common.tstops import GivenTStops
from ..controllers import AbstractStepSizeController, PIDController
from ..controllers.tolerance import Tolerance, rms_norm
from ..loop.state import LoopState
from ..output.recorders import AtTimes, Recording
from ..output.saveat import SubSaveAt
from ..setup.arguments import Options, SolveArguments
from ..setup.build import build_integrator
from ..setup.integrator import Integrator, Outputs
from .base import floating
from .step_hints import HintedController

Tree = TypeVar("Tree")

DRIFTED = len(causes.CAUSES)  # a status beyond the causes of any one solve
_MESSAGES = [
    *(
        f"The solve succeeded, but that for its derivative failed. {c.advice}"
        for c in causes.CAUSES
    ),
    "`BacksolveAdjoint` did not retrace the solution, so its gradient would be wrong. The problem "
    "is unstable in reverse time, or the method's order is too low for the tolerances: use the "
    "default adjoint or `InterpolatingAdjoint`.",
]


class Method(NamedTuple):
    """How the equation for the derivative is solved."""

    solver: Stepper
    controller: AbstractStepSizeController
    h_abs: Array | None  # of the first step
    max_steps: int | None
    given_tstops: GivenTStops

    @classmethod
    def like(cls, integrator: Integrator) -> "Method":
        """That of the solve itself. An adaptive one finds its own first step and norm."""
        controller, dt0 = integrator.options.controller, integrator.dt0
        if isinstance(controller, PIDController):
            controller, dt0 = dataclasses.replace(controller, norm=rms_norm), None
        h_abs = None if dt0 is None else jnp.abs(dt0)
        return cls(
            integrator.problem.solver,
            controller,
            h_abs,
            integrator.problem.max_steps,
            lax.stop_gradient(integrator.options.given_tstops),
        )

    def tolerances(self, integrator: Integrator) -> tuple[Array, Array] | None:
        """`rtol` and `atol` for each component of the flat state; None for fixed steps."""
        if not isinstance(self.controller, PIDController):
            return None
        layout, y0 = integrator.system.layout, integrator.y0
        own = Tolerance(self.controller.rtol, self.controller.atol, rms_norm, layout, y0)
        return jnp.broadcast_to(own.rtol, y0.shape), jnp.broadcast_to(own.atol, y0.shape)

    def with_tolerances(self, rtol: tuple, atol: tuple) -> "Method":
        """The same, for a state in several parts."""
        assert isinstance(self.controller, PIDController)
        norm = _worst_part if self.controller.norm is rms_norm else self.controller.norm
        controller = dataclasses.replace(self.controller, rtol=rtol, atol=atol, norm=norm)
        return self._replace(controller=controller)

    def solve(
        self,
        field: Callable,
        state: tuple,
        t0: Time,
        t1: Time,
        times: list[Time],
        eps: float,
        hint_times: Array | None = None,
        mass_matrix: Array | None = None,
        block_form: BlockTriangularForm | None = None,
        driven: FlatTerm | None = None,
    ) -> tuple[list[tuple], tuple, Array]:
        """The states at each of `times`, the last state, and the status."""
        subs = [eqx.tree_at(lambda sub: sub.ts, SubSaveAt(ts=[0.0]), ts) for ts in times]
        backwards = t1.since(t0) < 0
        term = ODETerm(
            lambda t, state, _: field(t.astype(t0.value.dtype), *state), mass_matrix=mass_matrix
        )
        arguments = SolveArguments(
            term=term if driven is None else MultiTerm(term, driven),
            solver=self.solver,
            t0=t0,
            t1=t1,
            dt0=None if self.h_abs is None else jnp.where(backwards, -self.h_abs, self.h_abs),
            y0=state,
            args=None,
            subs=[*subs, SubSaveAt(t1=True)],
            options=Options(self.controller, self.given_tstops),
            max_steps=self.max_steps,
            time_eps=eps,
            block_form=block_form,
        )
        integrator = build_integrator(arguments)
        if hint_times is not None and integrator.problem.controller.is_adaptive and not driven:
            hinted = HintedController(integrator.problem.controller, hint_times)
            integrator = integrator.with_problem(controller=hinted)
        outputs, end = integrator.execute()
        *at_times, last = (states for _, states in outputs.saved)
        return at_times, jax.tree.map(lambda leaf: leaf[0], last), end.status


def _worst_part(parts: tuple) -> Array:
    """So that a part with many entries cannot dilute the error of one with few."""
    return jnp.max(jnp.stack([rms_norm(part).astype(parts[0].dtype) for part in parts]))


def block_form_of(
    integrator: Integrator, is_adjoint: tuple[bool, ...], state: Traced | None = None
) -> BlockTriangularForm | None:
    """How the solve for a derivative uses the structure of the Jacobian, if it has one."""
    system = lax.stop_gradient(integrator.system)
    return None if system.jacobian_form is None else BlockTriangularForm(system, state, is_adjoint)


def typical_size(parameter: Array) -> Array:
    """What a unit change of it means. Never below 1, or a parameter near zero would not count."""
    return jnp.maximum(jnp.abs(parameter), 1)


def save_times(integrator: Integrator) -> list[AtTimes]:
    return [recorder for recorder in integrator.problem.recorders if isinstance(recorder, AtTimes)]


def start_of(integrator: Integrator) -> tuple[Array, Array]:
    """`y0` and `t0`. A later `t0` acts on the solution as a change of −f(t0, y0) in `y0` does."""
    t0, y0 = integrator.interval.start, integrator.y0
    return y0, (t0.value + t0.offset).astype(y0.dtype)


def last_time(integrator: Integrator, end: LoopState) -> Time:
    """Where the solve stopped, with the derivative of `t1` if it got there."""
    return select(end.status == causes.NONE, integrator.interval.end, end.step_state.t)


def times_reached(integrator: Integrator, end: LoopState, counts: list[Array]) -> list[Time]:
    """Each recorder's times, with the last time in place of those that the solve did not reach."""
    return [
        select(jnp.arange(recorder.slots) < count, recorder.times, last_time(integrator, end))
        for recorder, count in zip(save_times(integrator), counts)
    ]


def outputs_from(
    integrator: Integrator, end: LoopState, counts: list, states: list[Array], last: Array
) -> Outputs:
    """The floating outputs of a solve that had these `states` at its save times."""
    recordings, initial = [], integrator.initial_state()
    slope = jnp.nan_to_num(lax.stop_gradient(initial.slope), posinf=0, neginf=0)
    for recorder, count, ys in zip(save_times(integrator), counts, states):
        # At `t0` the interpolant's slope would have to cancel the field's, which may be huge.
        elapsed = recorder.times.since(integrator.interval.start).astype(ys.dtype)[:, None]
        ys = jnp.where(elapsed == 0, integrator.y0[None] + elapsed * slope[None], ys)
        entries = jax.vmap(recorder.fn)(recorder.times.value, ys)
        is_filled = jnp.arange(recorder.slots) < count
        entries = jax.vmap(select)(is_filled, entries, lax.stop_gradient(entries))
        recordings.append(Recording(count, entries))
    step_state = end.step_state._replace(t=last_time(integrator, end), y=last)
    outputs = integrator.finish(initial, step_state, end.accepted, recordings)
    return vary_like(floating(outputs), last)


def require_fixed_jumps(integrator: Integrator, parameters: list) -> None:
    if any(p is times.value for p in parameters for times in integrator.options.given_tstops.jumps):
        raise ValueError(
            "This adjoint cannot differentiate in `jump_ts`. Use the default adjoint, or if the "
            "jumps do not move, pass them through `jax.lax.stop_gradient`."
        )


def unless_failed(derivatives: Tree, status: Array, throw: bool) -> Tree:
    """NaN if the solve for them failed, after raising if `throw` asks for that."""
    derivatives = jax.tree.map(lambda d: jnp.where(status == causes.NONE, d, jnp.nan), derivatives)
    return guard(derivatives, status, _MESSAGES) if throw else derivatives
