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
from ..common.tstops import limits_before, make_stops, nan_fault
from ..controllers.base import Control, Setting
from ..events.conditions import trace_conditions
from ..events.log import EventLog
from ..loop.state import Problem
from ..output.recorders import Pieces
from ..output.saveat import is_sub
from ..output.saving import Saving
from ..output.step_log import AttemptLog
from .arguments import NO_STEP_LIMIT, Request
from .equation import pose
from .integrator import Plan
from .lockstep import schedule_for


def make_plan(request: Request) -> Plan:
    plan = _make_plan(request)
    axes = varying_axes(plan)
    # Under `shard_map`, only tracing reveals what the user's functions close over.
    return _make_plan(vary(request, axes)) if axes else plan


def _make_plan(request: Request) -> Plan:
    interval, watchlist = (
        Interval.between(request.t0, request.t1, request.time_eps),
        request.watchlist,
    )
    known_times = watchlist.known_times() if watchlist else []
    grid = request.controller.given_times()
    stops, stops_of_events = make_stops(interval, grid, request.breaks, known_times)
    t0 = within(limits_before(stops, jnp.int32(1)), interval.start.value)
    system, solver, given, y0, faults = pose(request, interval, t0)
    faults += map(nan_fault, (*request.breaks.steps, *request.breaks.jumps, *known_times))

    error_order = solver.error_order(request.term) if solver.has_error_estimate else None
    setting = Setting(system, solver, error_order, interval, y0, request.dt0)
    max_steps = NO_STEP_LIMIT if request.max_steps is None else request.max_steps
    savings = [
        Saving(sub, interval, system, y0, request.args, max_steps)
        for sub in jax.tree.leaves(request.subs, is_leaf=is_sub)
    ]
    recorders = [recorder for saving in savings for recorder in saving.recorders()]
    recorders += [Pieces(max_steps, 1)] if request.dense else []
    conditions = None
    if watchlist is not None:
        point = system, t0, y0, request.args
        conditions = trace_conditions(watchlist, stops_of_events, *point, _context(request))
        recorders.append(EventLog(watchlist.capacity))
    if request.dense or any(saving.every for saving in savings):
        recorders.append(AttemptLog(max_steps))
    control = request.controller.fit(setting)
    fault = _input_fault(setting, faults, control, savings, _can_end_early(request))
    return Plan(
        setting,
        Problem(system, solver, control, interval, recorders, stops, conditions, max_steps),
        savings,
        lax.stop_gradient(fault),
        request.resumption,
        given,
        request.meter,
        request.controller,
        request.breaks,
        request.dense,
        request.throw,
        "solver_state" in request.hands_over,
        schedule_for(system, solver, control.adaptive, request.lockstep),
    )


def _context(request: Request) -> dict[str, Any]:
    """The keywords that a condition may take."""
    return {
        "terms": request.term,
        "solver": request.solver,
        "t0": request.t0.value,
        "t1": request.t1.value,
        "dt0": request.dt0,
        "saveat": request.watchlist and request.watchlist.saveat,
        "stepsize_controller": request.controller,
        "max_steps": request.max_steps,
    }


def _can_end_early(request: Request) -> bool:
    return request.max_steps is not None or request.watchlist is not None


def _input_fault(
    setting: Setting,
    found: list[Fault],
    control: Control,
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
    faults += control.faults(setting)
    faults += [fault for saving in savings for fault in saving.faults()]
    return first_fault(faults, t0.dtype)
