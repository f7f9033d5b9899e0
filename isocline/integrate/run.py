"""One solve from start to finish, as a traced program that never raises."""

import dataclasses
from typing import Any

import equinox as eqx
import jax

from .._plumbing import full_precision, select
from .._plumbing.kernels import by_route, closure_of
from .._plumbing.routed_sweeps import routed_with_derivatives
from .._plumbing.routes import routed
from .._plumbing.schedules import Schedule
from ..errors import RESULTS, causes
from ..native import Unsupported
from ..system.compiled import for_compiled_route
from .adjoints import AbstractAdjoint
from .controllers.base import ControllerState
from .diagnose import diagnose, parameters_in
from .loop.discontinuities import ended_at_jump
from .loop.state import Progress
from .output.saveat import is_sub
from .route import Choice, Route
from .setup.arguments import Request
from .setup.build import make_plan
from .setup.integrator import Outputs, Plan
from .solution import Solution


@eqx.filter_jit
def run(request: Request, adjoint: AbstractAdjoint, choice: Choice) -> Solution:
    with full_precision():
        if choice.ban is None:
            fields, route = _routed(request, adjoint, choice)
        else:
            plan = make_plan(request)
            fields = _fields(plan, adjoint.execute(plan), request.args, request.hands_over)
            route = choice.route_for(Unsupported(choice.ban))
    structure, saved = jax.tree.structure(request.subs, is_leaf=is_sub), fields.pop("saved")
    fields["stats"]["max_steps"] = request.max_steps
    return Solution(
        t0=request.t0.value,
        t1=request.t1.value,
        ts=jax.tree.unflatten(structure, [ts for ts, _ in saved]),
        ys=jax.tree.unflatten(structure, [ys for _, ys in saved]),
        **fields,
        _route=route,
    )


def _routed(request: Request, adjoint: AbstractAdjoint, choice: Choice) -> tuple[dict, Route]:
    """All of it is one program, so that on the compiled route XLA has nothing left to compile."""
    hands_over, found = request.hands_over, {}

    def on_xla(given: tuple) -> dict[str, Any]:
        plan, adjoint, parameters = given
        return _fields(plan, adjoint.execute(plan), parameters, hands_over)

    def compiled(given: tuple) -> dict[str, Any]:
        plan = _for_compiled_route(given[0], with_derivatives=False)
        return _fields(plan, plan.execute(), given[2], hands_over)

    def differentiated(given: tuple) -> dict[str, Any]:
        return on_xla((_for_compiled_route(given[0], with_derivatives=True), *given[1:]))

    def whole() -> dict[str, Any]:
        plan = make_plan(dataclasses.replace(request, may_be_compiled=True))
        given = plan, adjoint, parameters_in(request.args)
        found["against_batches"] = choice.against_batches(plan, request.lockstep)
        found["compiles_derivatives"] = choice.compiles_derivatives(plan, adjoint)
        adjoint.check(plan)
        try:
            choice.require_worthwhile(plan)
            return by_route(compiled, differentiated, on_xla, given)
        except Unsupported as obstacle:
            found["obstacle"] = obstacle.with_traceback(None)
        return on_xla(given)

    program, operands, rebuild = closure_of(whole)
    if obstacle := found.get("obstacle") or program.side_effect():
        route = choice.route_for(obstacle)
        return rebuild(program(*operands)), route
    call = program, operands, choice, found["against_batches"]
    if found["compiles_derivatives"]:
        places = rebuild(range(len(program.result_types)))
        constant = jax.tree.leaves([places["_diagnosis"], places["controller_state"]])
        results, number = routed_with_derivatives(*call, constant)
    else:
        results, number = routed(*call)
    return rebuild(results), Route(number)


def _for_compiled_route(plan: Plan, with_derivatives: bool) -> Plan:
    problem = plan.problem
    uses_jacobian = problem.solver.innermost.uses_jacobian
    system = for_compiled_route(problem.system, uses_jacobian, with_derivatives)
    return dataclasses.replace(
        plan,
        setting=plan.setting._replace(system=system),
        problem=dataclasses.replace(problem, system=system),
        schedule=Schedule(),  # a batch goes member by member
    )


def _fields(
    plan: Plan, executed: tuple[Outputs, Progress], args: Any, hands_over: tuple[str, ...]
) -> dict[str, Any]:
    """Of the `Solution`, whose times and values are still `saved`, for each `SubSaveAt`."""
    outputs, end = executed
    diagnosis = diagnose(plan.problem, end, plan.setting.y0, args, plan.fault)
    conditions, watch, event_mask, counts = plan.problem.conditions, end.position.watch, None, {}
    if conditions is not None and watch is not None:
        has_ended = plan.has_ended_by_event(end.position) & (end.status == causes.NONE)
        result = RESULTS.where(has_ended, RESULTS.event_occurred, diagnosis.result)
        diagnosis = dataclasses.replace(diagnosis, result=result)
        event_mask = conditions.ending(select(has_ended, watch.hit.fired, conditions.nothing()))
        counts = {"num_events": watch.events}
    event_ts, event_ys, event_masks = outputs.events or (None, None, None)
    handed = {
        "controller_state": lambda: ControllerState(end.length, end.controller),
        "made_jump": lambda: ended_at_jump(plan.problem, end),
    }
    return dict(
        saved=outputs.saved,
        interpolation=outputs.interpolation,
        stats={
            "num_steps": end.attempts,
            "num_accepted_steps": end.accepted,
            "num_rejected_steps": end.attempts - end.accepted,
            "num_field_evaluations": end.work.evaluations,
            "num_jacobians": end.work.jacobians,
            "num_factorisations": end.work.factorisations,
            "num_linear_iterations": end.work.linear_iterations,
            **counts,
        },
        result=diagnosis.result,
        solver_state=outputs.solver_state,
        **{name: make() if name in hands_over else None for name, make in handed.items()},
        event_mask=event_mask,
        event_ts=event_ts,
        event_ys=event_ys,
        event_masks=event_masks,
        attempts=outputs.attempts,
        _diagnosis=diagnosis,
    )
