"""One solve from start to finish, as a traced program that never raises."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from .._plumbing import full_precision, vary, varying_axes
from ..errors import causes
from ..solvers.base import Work
from ..solvers.interpolant import Interpolant
from ..solvers.system import flatten_system
from .controllers.base import Setting
from .dense import DenseInterpolation
from .faults import Fault, fault_where, first_fault
from .loop import RUNNING, Position, Problem, Progress, integrate, map_recorders, straight
from .postmortem import diagnose
from .recorders import EveryPiece, Piece
from .request import NO_STEP_LIMIT, Request
from .saveat import is_sub
from .saving import Saving
from .solution import Solution
from .time import Interval


class _Plan(NamedTuple):
    setting: Setting
    savings: list[Saving]
    problem: Problem


@eqx.filter_jit
def run(request: Request) -> Solution:
    with full_precision():
        plan = _plan(request)
        axes = varying_axes(plan)
        if axes:
            # Under `shard_map`: only tracing reveals what the user's functions close over.
            plan = _plan(vary(request, axes))
        setting, _, problem = plan

        fault = _input_fault(plan, request.max_steps is not None)
        slope = setting.system.field(setting.interval.start.value, setting.y0)
        tangent = _tangent_line(setting, slope)
        buffers = map_recorders(lambda recorder: recorder.empty(tangent), problem)
        end, buffers = integrate(problem, _start(plan, slope, fault), buffers)
        return _solution(request, plan, end, buffers, fault)


def _plan(request: Request) -> _Plan:
    interval = Interval.between(request.t0, request.t1, request.time_eps)
    system, y0 = flatten_system(request.term, request.t0.value, request.y0, request.args)
    y0 = vary(y0, varying_axes(request.t0))
    error_order = request.solver.error_order(request.term)
    setting = Setting(system, request.solver, error_order, interval, y0, request.dt0)
    max_steps = NO_STEP_LIMIT if request.max_steps is None else request.max_steps
    savings = [
        Saving(sub, interval, system.layout, y0, request.args, max_steps)
        for sub in jax.tree.leaves(request.subs, is_leaf=is_sub)
    ]
    recorders = (
        [saving.recorders() for saving in savings],
        EveryPiece(max_steps) if request.dense else None,
    )
    control = request.controller.fit(setting)
    problem = Problem(system, request.solver, control, interval, recorders, max_steps)
    return _Plan(setting, savings, problem)


def _input_fault(plan: _Plan, has_step_limit: bool) -> Fault:
    setting, savings, problem = plan
    interval, y0, dt0 = setting.interval, setting.y0, setting.dt0
    t0, t1 = interval.start.value, interval.end.value
    bad_y0 = fault_where(causes.NONFINITE_Y0, ~jnp.isfinite(y0), y0)
    faults = [
        fault_where(causes.NONFINITE_T0, ~jnp.isfinite(t0), t0),
        fault_where(
            causes.NONFINITE_T1, jnp.isnan(t1) if has_step_limit else ~jnp.isfinite(t1), t1
        ),
        bad_y0._replace(index=setting.system.layout.entry(bad_y0.index)),
    ]
    if dt0 is not None:
        misdirected = (interval.direction * dt0 <= 0) & (interval.length > 0)
        faults.append(fault_where(causes.NONFINITE_DT0, ~jnp.isfinite(dt0), dt0))
        faults.append(fault_where(causes.DT0_MISDIRECTED, misdirected, dt0))
    faults += problem.control.faults(setting)
    faults += [fault for saving in savings for fault in saving.faults()]
    return first_fault(faults, t0.dtype)


def _tangent_line(setting: Setting, slope: Array) -> Piece:
    y0, h = setting.y0, setting.interval.direction
    increment = h.astype(y0.dtype) * slope
    curve = Interpolant(y0, y0 + increment, increment, straight(setting.solver, y0))
    return Piece(setting.interval.start, h, curve)


def _start(plan: _Plan, slope: Array, fault: Fault) -> Progress:
    setting, _, problem = plan
    t0, y0 = setting.interval.start, setting.y0
    length, controller, evaluations = problem.control.start(setting, slope)
    stepper = setting.solver.start(setting.system, t0.value, y0, slope)

    status = causes.STEP_LIMIT if problem.max_steps == 0 else jnp.int32(RUNNING)
    status = jnp.where(jnp.all(jnp.isfinite(slope)), status, causes.NONFINITE_STEP)
    status = jnp.where(setting.interval.length == 0, causes.NONE, status)
    zero = jnp.int32(0)
    return Progress(
        position=Position(t0, y0, jnp.zeros_like(y0), stepper),
        length=jax.lax.stop_gradient(length),
        controller=controller,
        status=jnp.where(fault.cause == causes.NONE, status, fault.cause),
        attempts=zero,
        accepted=zero,
        work=Work(jnp.int32(1 + evaluations), zero, zero),
    )


def _solution(
    request: Request, plan: _Plan, end: Progress, buffers: PyTree, fault: Fault
) -> Solution:
    setting, savings, problem = plan
    interval, (saved, pieces) = setting.interval, buffers
    t, y = end.position.t, end.position.y
    rows = [
        saving.assemble(own, setting.y0, t.value, y, end.accepted)
        for saving, own in zip(savings, saved)
    ]
    structure = jax.tree.structure(request.subs, is_leaf=is_sub)
    interpolation = None
    if request.dense:
        covered = Interval(interval.start, t, interval.direction, interval.eps)
        interpolation = DenseInterpolation(pieces, end.accepted, covered, setting.system.layout)
    diagnosis = diagnose(problem, end, setting.y0, request.args, fault)
    return Solution(
        t0=interval.start.value,
        t1=interval.end.value,
        ts=jax.tree.unflatten(structure, [ts for ts, _ in rows]),
        ys=jax.tree.unflatten(structure, [ys for _, ys in rows]),
        interpolation=interpolation,
        stats={
            "num_steps": end.attempts,
            "num_accepted_steps": end.accepted,
            "num_rejected_steps": end.attempts - end.accepted,
            "max_steps": request.max_steps,
            "num_field_evaluations": end.work.evaluations,
            "num_jacobians": end.work.jacobians,
            "num_factorisations": end.work.factorisations,
        },
        result=diagnosis.result,
        solver_state=None,
        controller_state=None,
        made_jump=None,
        event_mask=None,
        _diagnosis=diagnosis,
    )
