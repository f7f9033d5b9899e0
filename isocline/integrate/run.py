"""One solve from start to finish, as a traced program that never raises."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .._plumbing import full_precision, is_tracer
from .._plumbing.derivatives import Leaves
from .._plumbing.kernels import by_route, closure_of, distinct_leaves, for_compiled_derivatives
from .._plumbing.programs import Program
from .._plumbing.routed_sweeps import Resumable, routed_with_derivatives
from .._plumbing.routes import routed
from .._plumbing.schedules import Schedule
from ..errors import RESULTS
from ..native import Unsupported
from ..system.compiled import for_compiled_route
from .adjoints import AbstractAdjoint
from .adjoints.base import floating
from .adjoints.discrete import DiscreteAdjoint
from .adjoints.failures import unless_lost
from .controllers.base import ControllerState
from .diagnose import diagnose, parameters_in
from .loop import delayed
from .loop.state import LoopState
from .output.saveat import is_sub
from .route import Route, RouteChoice, has_whole_derivatives
from .setup.arguments import SolveArguments
from .setup.build import build_integrator
from .setup.controlled import warn_of_long_steps
from .setup.integrator import Integrator, Outputs
from .setup.undeclared_switches import warn_of_switches
from .solution import Solution


class _Results(NamedTuple):
    floats: Outputs  # which alone have derivatives
    others: Outputs
    fields: dict[str, Any]  # the rest of the `Solution`


class _Prepared(NamedTuple):
    """A solve that is ready for its loop."""

    integrator: Integrator
    adjoint: AbstractAdjoint
    parameters: Any

    @classmethod
    def of(cls, arguments: SolveArguments, adjoint: AbstractAdjoint) -> "_Prepared":
        integrator = build_integrator(arguments)
        warn_of_switches(integrator)
        warn_of_long_steps(integrator.problem, integrator.options)
        adjoint.check(integrator)
        return cls(integrator, adjoint, parameters_in(arguments.args))

    def compiled(self, with_derivatives: bool = False) -> "_Prepared":
        integrator = self.integrator
        uses_jacobian = integrator.problem.solver.traits.uses_jacobian
        system = integrator.system
        if not (with_derivatives and has_whole_derivatives(integrator)):
            system = for_compiled_route(system, uses_jacobian, with_derivatives)
        # A batch goes member by member.
        integrator = dataclasses.replace(integrator, schedule=Schedule(), is_compiled=True)
        return self._replace(integrator=integrator.with_problem(system=system))

    def for_xla(self) -> "_Prepared":
        problem = self.integrator.problem
        recorders = [own.for_xla() for own in problem.recorders]
        integrator = self.integrator.with_problem(
            system=problem.system.for_xla(), recorders=recorders
        )
        return self._replace(integrator=integrator)

    def solved(self) -> _Results:
        """The compiled route takes its derivatives from outside."""
        own = self.integrator
        return self._results(*(own.execute() if own.is_compiled else self.adjoint.execute(own)))

    def recorded(self) -> tuple[_Results, Any]:
        assert isinstance(self.adjoint, DiscreteAdjoint)
        outputs, end, summary = self.adjoint.summarise(self.integrator)
        results = self._results(outputs, end)
        return results, (results.fields["_diagnosis"].cause, summary)

    def _results(self, outputs: Outputs, end: LoopState) -> _Results:
        fields = _fields(self.integrator, end, self.parameters)
        return _Results(*eqx.partition(outputs, eqx.is_inexact_array), fields)


def _by_route(method: Callable[[_Prepared], Any], prepared: _Prepared) -> Any:
    return by_route(lambda own: method(own.compiled()), lambda own: method(own.for_xla()), prepared)


@dataclasses.dataclass(eq=False)
class _Solve(Resumable):
    """As a function of the arrays that its `setup` reads."""

    setup: Program
    rebuild: Callable[[Leaves], _Prepared]
    throws: bool

    def prepared(self, x: Leaves, with_derivatives: bool = False) -> _Prepared:
        setup = for_compiled_derivatives(self.setup) if with_derivatives else self.setup
        return self.rebuild(list(map(jnp.asarray, setup(*x))))

    def record(self, x: Leaves) -> tuple[_Results, Any]:
        return _by_route(_Prepared.recorded, self.prepared(x))

    def resume(self, tape: Any, is_compiled: bool, is_thread: bool, x: Leaves) -> Leaves:
        own = self.prepared(x, is_compiled)
        own = own.compiled(with_derivatives=True) if is_compiled else own.for_xla()
        integrator = dataclasses.replace(own.integrator, summary=tape[1], is_thread=is_thread)
        outputs, _ = own.adjoint.execute(integrator)
        return jax.tree.leaves(floating(outputs))

    def checked(self, derivatives: Leaves, slots: list[Leaves], tape: Any) -> Leaves:
        return unless_lost(derivatives, slots, tape[0]) if self.throws else derivatives


def run(arguments: SolveArguments, adjoint: AbstractAdjoint, choice: RouteChoice) -> Solution:
    with full_precision():
        if choice.ban is None:
            results, route = _routed(arguments, adjoint, choice)
        else:
            results = _Prepared.of(arguments, adjoint).for_xla().solved()
            route = choice.route_for(Unsupported(choice.ban))
    outputs: Outputs = eqx.combine(results.floats, results.others)
    structure = jax.tree.structure(arguments.subs, is_leaf=is_sub)
    event_ts, event_ys, event_masks = outputs.events or (None, None, None)
    results.fields["stats"]["max_steps"] = arguments.max_steps
    return Solution(
        t0=arguments.t0.value,
        t1=arguments.t1.value,
        ts=jax.tree.unflatten(structure, [ts for ts, _ in outputs.saved]),
        ys=jax.tree.unflatten(structure, [ys for _, ys in outputs.saved]),
        interpolation=outputs.interpolation,
        solver_state=outputs.solver_state,
        event_ts=event_ts,
        event_ys=event_ys,
        event_masks=event_masks,
        attempts=outputs.attempts,
        **results.fields,
        _route=route,
    )


def _routed(
    arguments: SolveArguments, adjoint: AbstractAdjoint, choice: RouteChoice
) -> tuple[_Results, Route]:
    """All of it is one program, so that on the compiled route XLA has nothing left to compile."""
    setup, x, rebuild = closure_of(
        lambda: _Prepared.of(dataclasses.replace(arguments, may_be_compiled=True), adjoint),
        split=functools.partial(distinct_leaves, is_taken=is_tracer),
    )
    solve, found = _Solve(setup, rebuild, arguments.options.throw), {}

    def whole(*x: Any) -> _Results:
        prepared = solve.prepared(list(x))
        integrator, lockstep = prepared.integrator, arguments.lockstep
        found["against_batches"] = choice.against_batches(integrator, lockstep)
        found["compiles_derivatives"] = choice.compiles_derivatives(integrator, adjoint, lockstep)
        try:
            choice.require_worthwhile(integrator)
            return _by_route(_Prepared.solved, prepared)
        except Unsupported as obstacle:
            found["obstacle"] = obstacle.with_traceback(None)
        return prepared.for_xla().solved()

    program, closed, rebuild = closure_of(whole, *x)
    if obstacle := found.get("obstacle") or program.side_effect():
        route = choice.route_for(obstacle)
        return rebuild(program(*closed, *x)), route
    call = program, x, choice, found["against_batches"]
    if found["compiles_derivatives"]:
        count = len(jax.tree.leaves(rebuild(program.result_types).floats))
        results, number = routed_with_derivatives(*call, solve, count)
    else:
        results, number = routed(*call)
    return rebuild(results), Route(number)


def _fields(integrator: Integrator, end: LoopState, args: Any) -> dict[str, Any]:
    """Those of the `Solution` that have no derivative."""
    problem = integrator.problem
    if problem.delays is not None:
        problem = delayed.seeing(problem, delayed.view_from(problem, end))
    diagnosis = diagnose(problem, end, integrator.y0, args, integrator.fault)
    ending = integrator.problem.events.finalise(integrator.problem, end)
    result = RESULTS.where(ending.is_event, RESULTS.event_occurred, diagnosis.result)
    handed = {
        "controller_state": ControllerState(end.h_abs, end.controller_state),
        "made_jump": ending.made_jump,
    }
    return dict(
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
        **{
            name: x if name in integrator.options.hands_over else None for name, x in handed.items()
        },
        event_mask=ending.event_mask,
        _diagnosis=dataclasses.replace(diagnosis, result=result),
    )
