"""From the arguments to an `Integrator`: choosing its components, and checking the values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._plumbing import axes_in, vary
from ...errors import causes
from ...solvers.stepper import within
from ..common.input_checks import Fault, fault_where, faults_of_dt0, first_fault
from ..common.time import Interval
from ..common.tstops import limits_before, make_tstops, nan_fault
from ..controllers.noise import for_controls
from ..events.conditions import trace_conditions
from ..events.discontinuities import TStopHandler
from ..events.handler import ConditionHandler
from ..loop.problem import EventHandler, Problem
from ..output.recorders import SegmentRecorder
from ..output.saveat import is_sub
from ..output.saving import Saving
from ..output.step_log import AttemptLog
from .arguments import NO_STEP_LIMIT, SolveArguments
from .controlled import faults_of_trees, with_controls_prepared
from .equation import build_system
from .integrator import Integrator
from .lockstep import schedule_for
from .state_scale import scaled_to_state


def build_integrator(arguments: SolveArguments) -> Integrator:
    # Under `shard_map`, only tracing reveals what the user's functions close over.
    return _build_integrator(vary(arguments, axes_in(lambda: _build_integrator(arguments))))


def _build_integrator(arguments: SolveArguments) -> Integrator:
    interval = Interval.between(arguments.t0, arguments.t1, arguments.time_eps)
    arguments, term, faults_of_paths = with_controls_prepared(arguments, interval)
    options, spec, dt0 = arguments.options, arguments.event_spec, arguments.dt0
    known_times, given = spec.known_times() if spec else [], options.given_tstops
    grid = options.controller.given_times()
    tstops, event_tstops = make_tstops(interval, grid, given, known_times)
    t0 = within(limits_before(tstops, jnp.int32(1)), interval.start.value)
    system, solver, given_y0, y0, faults = build_system(arguments, term, interval, t0)
    arguments, system = scaled_to_state(arguments, system, interval, t0, y0)
    options = arguments.options

    max_steps = NO_STEP_LIMIT if arguments.max_steps is None else arguments.max_steps
    savings = [
        Saving(f"subs[{i}]", sub, interval, system, y0, arguments.args, max_steps)
        for i, sub in enumerate(jax.tree.leaves(arguments.subs, is_leaf=is_sub))
    ]
    events = EventHandler() if tstops is None else TStopHandler()
    if spec is not None:
        point = 0 if tstops is None else len(tstops.times.value), system, t0, y0, arguments.args
        events = ConditionHandler(trace_conditions(spec, event_tstops, *point, _context(arguments)))
    recorders = [recorder for saving in savings for recorder in saving.recorders()]
    recorders += [SegmentRecorder("dense", max_steps, 1)] * options.dense + events.recorders()
    if options.dense or any(saving.every for saving in savings):
        recorders.append(AttemptLog("attempts", max_steps))
    controller = options.controller.bind(system, solver, interval, y0, dt0)
    controller = for_controls(controller, system.controls)
    problem = Problem(system, solver, controller, interval, recorders, tstops, events, max_steps)

    faults = [
        *_faults_of_ends(
            interval, can_end_early=arguments.max_steps is not None or spec is not None
        ),
        *faults,
        *faults_of_paths,
        *map(nan_fault, (*given.steps, *given.jumps, *known_times)),
        *faults_of_dt0(interval, dt0),
        *controller.faults(interval),
        *faults_of_trees(problem),
        *(fault for saving in savings for fault in saving.faults()),
    ]
    return Integrator(
        problem=problem,
        savings=savings,
        y0=y0,
        given_y0=given_y0,
        dt0=dt0,
        fault=lax.stop_gradient(first_fault(faults, interval.direction.dtype)),
        options=options,
        schedule=schedule_for(system, solver, controller.is_adaptive, arguments.lockstep),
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
        "stepsize_controller": arguments.options.controller,
        "max_steps": arguments.max_steps,
    }


def _faults_of_ends(interval: Interval, can_end_early: bool) -> list[Fault]:
    t0, t1 = interval.start.value, interval.end.value
    return [
        fault_where(causes.NONFINITE_T0, ~jnp.isfinite(t0), t0),
        fault_where(causes.NONFINITE_T1, jnp.isnan(t1) if can_end_early else ~jnp.isfinite(t1), t1),
    ]
