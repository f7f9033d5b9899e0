"""One solve from start to finish, as a traced program that never raises."""

import dataclasses

import equinox as eqx
import jax

from .._plumbing import full_precision, select
from ..errors import RESULTS, causes
from .adjoints import AbstractAdjoint
from .breaks import ended_at_jump
from .controllers.base import ControllerState
from .planning import make_plan
from .postmortem import diagnose
from .request import Request
from .saveat import is_sub
from .solution import Solution


@eqx.filter_jit
def run(request: Request, adjoint: AbstractAdjoint) -> Solution:
    with full_precision():
        plan = make_plan(request)
        (saved, interpolation, events, attempts, solver_state), end = adjoint.execute(plan)
        diagnosis = diagnose(plan.problem, end, plan.setting.y0, request.args, plan.fault)
    conditions, watch, event_mask, counts = plan.problem.conditions, end.position.watch, None, {}
    if conditions is not None and watch is not None:
        has_ended = plan.has_ended_by_event(end.position) & (end.status == causes.NONE)
        result = RESULTS.where(has_ended, RESULTS.event_occurred, diagnosis.result)
        diagnosis = dataclasses.replace(diagnosis, result=result)
        event_mask = conditions.ending(select(has_ended, watch.hit.fired, conditions.nothing()))
        counts = {"num_events": watch.events}
    event_ts, event_ys, event_masks = events or (None, None, None)
    handed = {
        "controller_state": lambda: ControllerState(end.length, end.controller),
        "made_jump": lambda: ended_at_jump(plan.problem, end),
    }
    structure = jax.tree.structure(request.subs, is_leaf=is_sub)
    return Solution(
        t0=request.t0.value,
        t1=request.t1.value,
        ts=jax.tree.unflatten(structure, [ts for ts, _ in saved]),
        ys=jax.tree.unflatten(structure, [ys for _, ys in saved]),
        interpolation=interpolation,
        stats={
            "num_steps": end.attempts,
            "num_accepted_steps": end.accepted,
            "num_rejected_steps": end.attempts - end.accepted,
            "max_steps": request.max_steps,
            "num_field_evaluations": end.work.evaluations,
            "num_jacobians": end.work.jacobians,
            "num_factorisations": end.work.factorisations,
            "num_linear_iterations": end.work.linear_iterations,
            **counts,
        },
        result=diagnosis.result,
        solver_state=solver_state,
        **{name: make() if name in request.hands_over else None for name, make in handed.items()},
        event_mask=event_mask,
        event_ts=event_ts,
        event_ys=event_ys,
        event_masks=event_masks,
        attempts=attempts,
        _diagnosis=diagnosis,
    )
