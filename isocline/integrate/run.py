"""One solve from start to finish, as a traced program that never raises."""

import equinox as eqx
import jax

from .._plumbing import full_precision
from .adjoints import AbstractAdjoint
from .plan import make_plan
from .postmortem import diagnose
from .request import Request
from .saveat import is_sub
from .solution import Solution


@eqx.filter_jit
def run(request: Request, adjoint: AbstractAdjoint) -> Solution:
    with full_precision():
        plan = make_plan(request)
        (saved, interpolation), end = adjoint.execute(plan)
        diagnosis = diagnose(plan.problem, end, plan.setting.y0, request.args, plan.fault)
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
        },
        result=diagnosis.result,
        solver_state=None,
        controller_state=None,
        made_jump=None,
        event_mask=None,
        _diagnosis=diagnosis,
    )
