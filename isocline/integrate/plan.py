"""A solve in three parts: how it begins, the loop's problem, and how its outputs are put together.

A plan holds only arrays, so an adjoint can differentiate each part in any of them.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import all_finite, select, vary, vary_like, varying_axes
from ..errors import causes
from ..solvers.base import Work
from ..solvers.interpolant import Interpolant
from .controllers.base import AbstractStepSizeController, Control, Setting
from .dense import DenseInterpolation
from .equation import fibre, pose
from .faults import Fault, fault_where, first_fault
from .loop import RUNNING, Position, Problem, Progress, integrate, straight
from .recorders import Piece, Pieces, Recording, Step
from .request import NO_STEP_LIMIT, Request
from .saveat import is_sub
from .saving import Saving, beside_start
from .time import Interval, Time


class Outputs(NamedTuple):
    """The parts of a solution that have derivatives."""

    saved: list[tuple[Array, PyTree]]  # times and values, for each `SubSaveAt`
    interpolation: DenseInterpolation | None


class Plan(eqx.Module):
    setting: Setting
    problem: Problem
    savings: list[Saving]
    fault: Fault  # found in the input
    controller: AbstractStepSizeController  # for adjoints that make solves of their own
    dense: bool = eqx.field(static=True)
    throw: bool = eqx.field(static=True)

    def execute(self) -> tuple[Outputs, Progress]:
        slope = self.first_slope()
        end, recordings = integrate(self.problem, *self.begin(slope))
        return self.finish(slope, end.position.t, end.position.y, end.accepted, recordings), end

    def position_at_start(self, slope: Array) -> Position:
        system, t0, y0 = self.setting.system, self.setting.interval.start, self.setting.y0
        stepper = self.setting.solver.start(system, t0.value, y0, slope)
        return Position(t0, y0, jnp.zeros_like(y0), stepper)

    def begin(self, slope: Array) -> tuple[Progress, list[Recording]]:
        setting, problem = self.setting, self.problem
        length, controller, evaluations = problem.control.start(
            *lax.stop_gradient((setting, slope))
        )
        status = causes.STEP_LIMIT if problem.max_steps == 0 else jnp.int32(RUNNING)
        status = jnp.where(all_finite(slope), status, causes.NONFINITE_STEP)
        status = jnp.where(setting.interval.length == 0, causes.NONE, status)
        zero = jnp.int32(0)
        progress = Progress(
            position=self.position_at_start(slope),
            length=lax.stop_gradient(length),
            controller=controller,
            status=jnp.where(self.fault.cause == causes.NONE, status, self.fault.cause),
            attempts=zero,
            accepted=zero,
            work=Work.none_like(zero)._replace(evaluations=jnp.int32(1 + evaluations)),
        )
        example = Step(self._tangent_line(slope), setting.interval.start)
        return progress, [recorder.empty(example) for recorder in problem.recorders]

    def finish(
        self, slope: Array, t: Time, y: Array, accepted: Array, recordings: list[Recording]
    ) -> Outputs:
        """The outputs of a solve that got to `(t, y)`."""
        interval, tangent = self.setting.interval, self._tangent_line(slope)
        # With no step between them, nothing else makes the last state depend on `t1`.
        is_instant = interval.length == 0
        t = select(is_instant, interval.end, t)
        y = jnp.where(is_instant, beside_start(tangent, select(is_instant, t, interval.start)), y)

        remaining = iter(recordings)
        saved = [
            saving.assemble(remaining, tangent, t.value, y, accepted) for saving in self.savings
        ]
        if not self.dense:
            return vary_like(Outputs(saved, None), y)
        # Until a step replaces it, the tangent line answers for the starting time.
        pieces = jax.tree.map(
            lambda buffer, first: buffer.at[0].set(jnp.where(accepted == 0, first, buffer[0])),
            next(remaining).entries,
            tangent,
        )
        covered = Interval(interval.start, t, interval.direction, interval.eps)
        system = self.setting.system
        dense = DenseInterpolation(pieces, accepted, covered, system.nonnegative, system.layout)
        return vary_like(Outputs(saved, dense), y)

    def first_slope(self) -> Array:
        system, interval, y0 = self.setting.system, self.setting.interval, self.setting.y0
        if system.mass is None:
            return system.field(interval.start.value, y0)
        return fibre(system, interval, interval.start.value, system.times_mass(y0)).slope(y0)

    def _tangent_line(self, slope: Array) -> Piece:
        y0, h = self.setting.y0, self.setting.interval.direction
        increment = h.astype(y0.dtype) * slope
        curve = Interpolant(y0, y0 + increment, increment, straight(self.setting.solver, y0))
        return Piece(self.setting.interval.start, h, curve)


def make_plan(request: Request) -> Plan:
    plan = _make_plan(request)
    axes = varying_axes(plan)
    # Under `shard_map`, only tracing reveals what the user's functions close over.
    return _make_plan(vary(request, axes)) if axes else plan


def _make_plan(request: Request) -> Plan:
    interval = Interval.between(request.t0, request.t1, request.time_eps)
    system, solver, y0, faults = pose(request, interval)
    setting = Setting(system, solver, solver.error_order(request.term), interval, y0, request.dt0)
    max_steps = NO_STEP_LIMIT if request.max_steps is None else request.max_steps
    savings = [
        Saving(sub, interval, system, y0, request.args, max_steps)
        for sub in jax.tree.leaves(request.subs, is_leaf=is_sub)
    ]
    recorders = [recorder for saving in savings for recorder in saving.recorders()]
    recorders += [Pieces(max_steps, 1)] if request.dense else []
    control = request.controller.fit(setting)
    problem = Problem(system, solver, control, interval, recorders, max_steps)
    fault = _input_fault(setting, faults, control, savings, request.max_steps is not None)
    return Plan(
        setting,
        problem,
        savings,
        lax.stop_gradient(fault),
        request.controller,
        request.dense,
        request.throw,
    )


def _input_fault(
    setting: Setting,
    of_y0: list[Fault],
    control: Control,
    savings: list[Saving],
    has_step_limit: bool,
) -> Fault:
    interval, dt0 = setting.interval, setting.dt0
    t0, t1 = interval.start.value, interval.end.value
    faults = [
        fault_where(causes.NONFINITE_T0, ~jnp.isfinite(t0), t0),
        fault_where(
            causes.NONFINITE_T1, jnp.isnan(t1) if has_step_limit else ~jnp.isfinite(t1), t1
        ),
        *of_y0,
    ]
    if dt0 is not None:
        misdirected = (interval.direction * dt0 <= 0) & (interval.length > 0)
        faults.append(fault_where(causes.NONFINITE_DT0, ~jnp.isfinite(dt0), dt0))
        faults.append(fault_where(causes.DT0_MISDIRECTED, misdirected, dt0))
    faults += control.faults(setting)
    faults += [fault for saving in savings for fault in saving.faults()]
    return first_fault(faults, t0.dtype)
