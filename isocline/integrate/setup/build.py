"""From a request to a plan: tracing the user's functions, and checking the values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._plumbing import vary, varying_axes
from ...errors import causes
from ...solvers.base import within
from ..common.input_checks import Fault, fault_where, first_fault
from ..common.time import Interval
from ..common.tstops import limits_before, make_tstops, nan_fault
from ..controllers.base import BoundController, Setting
from ..events.conditions import trace_conditions
from ..events.log import EventLog
from ..loop.state import Problem
from ..output.recorders import SegmentRecorder
from ..output.saveat import is_sub
from ..output.saving import Saving
from ..output.step_log import AttemptLog
from .arguments import NO_STEP_LIMIT, SolveArguments
from .equation import pose
from .integrator import Integrator
from .lockstep import schedule_for


def build_integrator(arguments: SolveArguments) -> Integrator:
    integrator = _build_integrator(arguments)
    axes = varying_axes(integrator)
    # Under `shard_map`, only tracing reveals what the user's functions close over.
    return _build_integrator(vary(arguments, axes)) if axes else integrator


def _build_integrator(arguments: SolveArguments) -> Integrator:
    interval, event_spec = (
        Interval.between(arguments.t0, arguments.t1, arguments.time_eps),
        arguments.event_spec,
    )
    known_times = event_spec.known_times() if event_spec else []
    grid = arguments.controller.given_times()
    tstops, event_tstops = make_tstops(interval, grid, arguments.given_tstops, known_times)
    t0 = within(limits_before(tstops, jnp.int32(1)), interval.start.value)
    system, solver, given, y0, faults = pose(arguments, interval, t0)
    faults += map(
        nan_fault, (*arguments.given_tstops.steps, *arguments.given_tstops.jumps, *known_times)
    )

    error_order = solver.error_order(arguments.term) if solver.has_error_estimate else None
    setting = Setting(system, solver, error_order, interval, y0, arguments.dt0)
    max_steps = NO_STEP_LIMIT if arguments.max_steps is None else arguments.max_steps
    savings = [
        Saving(sub, interval, system, y0, arguments.args, max_steps)
        for sub in jax.tree.leaves(arguments.subs, is_leaf=is_sub)
    ]
    recorders = [recorder for saving in savings for recorder in saving.recorders()]
    recorders += [SegmentRecorder(max_steps, 1)] if arguments.dense else []
    conditions = None
    if event_spec is not None:
        point = system, t0, y0, arguments.args
        conditions = trace_conditions(event_spec, event_tstops, *point, _context(arguments))
        recorders.append(EventLog(event_spec.capacity))
    if arguments.dense or any(saving.every for saving in savings):
        recorders.append(AttemptLog(max_steps))
    controller = arguments.controller.bind(setting)
    fault = _input_fault(setting, faults, controller, savings, _can_end_early(arguments))
    return Integrator(
        setting,
        Problem(system, solver, controller, interval, recorders, tstops, conditions, max_steps),
        savings,
        lax.stop_gradient(fault),
        arguments.warm_start,
        given,
        arguments.meter,
        arguments.controller,
        arguments.given_tstops,
        arguments.dense,
        arguments.throw,
        "solver_state" in arguments.hands_over,
        schedule_for(system, solver, controller.is_adaptive, arguments.lockstep),
    )


def _context(arguments: SolveArguments) -> dict[str, Any]:
    """The keywords that a condition may take."""
    return {
        "terms": arguments.term,
        "solver": arguments.solver,
        "t0": arguments.t0.value,
        "t1": arguments.t1.value,
        "dt0": arguments.dt0,
        "saveat": arguments.event_spec and arguments.event_spec.saveat,
        "stepsize_controller": arguments.controller,
        "max_steps": arguments.max_steps,
    }


def _can_end_early(arguments: SolveArguments) -> bool:
    return arguments.max_steps is not None or arguments.event_spec is not None


def _input_fault(
    setting: Setting,
    found: list[Fault],
    controller: BoundController,
    savings: list[Saving],
    can_end_early: bool,
) -> Fault:
    interval, dt0 = setting.interval, setting.dt0
    t0, t1 = interval.start.value, interval.end.value
    faults = [
        fault_where(causes.NONFINITE_T0, ~jnp.isfinite(t0), t0),
        fault_where(causes.NONFINITE_T1, jnp.isnan(t1) if can_end_early else ~jnp.isfinite(t1), t1),
        *found,
    ]
    if dt0 is not None:
        misdirected = (interval.direction * dt0 <= 0) & (interval.length > 0)
        faults.append(fault_where(causes.NONFINITE_DT0, ~jnp.isfinite(dt0), dt0))
        faults.append(fault_where(causes.DT0_MISDIRECTED, misdirected, dt0))
    faults += controller.faults(setting)
    faults += [fault for saving in savings for fault in saving.faults()]
    return first_fault(faults, t0.dtype)
