"""One solve from start to finish, as a traced program that never raises."""

import dataclasses
from typing import Any

import jax

from .._plumbing import full_precision
from .._plumbing.kernels import by_route, closure_of
from .._plumbing.routed_sweeps import Check, routed_with_derivatives
from .._plumbing.routes import routed
from .._plumbing.schedules import Schedule
from ..errors import RESULTS
from ..native import Unsupported
from ..system.compiled import for_compiled_route
from .adjoints import AbstractAdjoint
from .adjoints.failures import unless_lost
from .controllers.base import ControllerState
from .diagnose import diagnose, parameters_in
from .loop.state import LoopState
from .output.saveat import is_sub
from .route import Route, RouteChoice
from .setup.arguments import SolveArguments
from .setup.build import build_integrator
from .setup.integrator import Integrator, Outputs
from .setup.undeclared_switches import warn_of_switches
from .solution import Solution


def run(arguments: SolveArguments, adjoint: AbstractAdjoint, choice: RouteChoice) -> Solution:
    with full_precision():
        if choice.ban is None:
            fields, route = _routed(arguments, adjoint, choice)
        else:
            integrator = build_integrator(arguments)
            warn_of_switches(integrator)
            fields = _fields(integrator, adjoint.execute(integrator), arguments.args)
            route = choice.route_for(Unsupported(choice.ban))
    structure, saved = jax.tree.structure(arguments.subs, is_leaf=is_sub), fields.pop("saved")
    fields["stats"]["max_steps"] = arguments.max_steps
    return Solution(
        t0=arguments.t0.value,
        t1=arguments.t1.value,
        ts=jax.tree.unflatten(structure, [ts for ts, _ in saved]),
        ys=jax.tree.unflatten(structure, [ys for _, ys in saved]),
        **fields,
        _route=route,
    )


def _routed(
    arguments: SolveArguments, adjoint: AbstractAdjoint, choice: RouteChoice
) -> tuple[dict, Route]:
    """All of it is one program, so that on the compiled route XLA has nothing left to compile."""
    found = {}

    def on_xla(given: tuple) -> dict[str, Any]:
        integrator, adjoint, parameters = given
        return _fields(integrator, adjoint.execute(integrator), parameters)

    def compiled(given: tuple) -> dict[str, Any]:
        integrator = _for_compiled_route(given[0], with_derivatives=False)
        return _fields(integrator, integrator.execute(), given[2])

    def differentiated(given: tuple) -> dict[str, Any]:
        return on_xla((_for_compiled_route(given[0], with_derivatives=True), *given[1:]))

    def whole() -> dict[str, Any]:
        integrator = build_integrator(dataclasses.replace(arguments, may_be_compiled=True))
        warn_of_switches(integrator)
        given = integrator, adjoint, parameters_in(arguments.args)
        found["against_batches"] = choice.against_batches(integrator, arguments.lockstep)
        found["compiles_derivatives"] = choice.compiles_derivatives(
            integrator, adjoint, arguments.lockstep
        )
        adjoint.check(integrator)
        try:
            choice.require_worthwhile(integrator)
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
        check = Check(unless_lost, places["_diagnosis"].cause) if arguments.options.throw else None
        results, number = routed_with_derivatives(*call, constant, check)
    else:
        results, number = routed(*call)
    return rebuild(results), Route(number)


def _for_compiled_route(integrator: Integrator, with_derivatives: bool) -> Integrator:
    uses_jacobian = integrator.problem.solver.traits.uses_jacobian
    system = for_compiled_route(integrator.system, uses_jacobian, with_derivatives)
    # A batch goes member by member.
    integrator = integrator.with_problem(system=system)
    return dataclasses.replace(integrator, schedule=Schedule(), is_compiled=True)


def _fields(
    integrator: Integrator, executed: tuple[Outputs, LoopState], args: Any
) -> dict[str, Any]:
    """Of the `Solution`, whose times and values are still `saved`, for each `SubSaveAt`."""
    outputs, end = executed
    diagnosis = diagnose(integrator.problem, end, integrator.y0, args, integrator.fault)
    ending = integrator.problem.events.finalise(integrator.problem, end)
    result = RESULTS.where(ending.is_event, RESULTS.event_occurred, diagnosis.result)
    event_ts, event_ys, event_masks = outputs.events or (None, None, None)
    handed = {
        "controller_state": ControllerState(end.h_abs, end.controller_state),
        "made_jump": ending.made_jump,
    }
    return dict(
        saved=outputs.saved,
        interpolation=outputs.interpolation,
        stats={
            "num_steps": end.attempts,
            "num_accepted_steps": end.accepted,
            "num_rejected_steps": end.attempts - end.accepted,
            "num_field_evaluations": end.stats.evaluations,
            "num_jacobians": end.stats.jacobians,
            "num_repaired_jacobians": end.stats.repairs,
            "num_factorisations": end.stats.factorisations,
            "num_linear_iterations": end.stats.linear_iterations,
            **({} if ending.num_events is None else {"num_events": ending.num_events}),
        },
        result=result,
        solver_state=outputs.solver_state,
        **{
            name: x if name in integrator.options.hands_over else None for name, x in handed.items()
        },
        event_mask=ending.event_mask,
        event_ts=event_ts,
        event_ys=event_ys,
        event_masks=event_masks,
        attempts=outputs.attempts,
        _diagnosis=dataclasses.replace(diagnosis, result=result),
    )
