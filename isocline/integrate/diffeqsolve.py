"""The public call."""

from typing import Any

import equinox as eqx
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..errors.causes import CAUSES, NONE
from ..errors.raising import checks_are_on, guard, raises_on_host
from ..solvers.base import AbstractSolver
from ..solvers.terms import AbstractTerm
from .adjoints import AbstractAdjoint, RecursiveCheckpointAdjoint
from .controllers import AbstractStepSizeController, ConstantStepSize
from .request import make_request, require_instance
from .run import run
from .saveat import SaveAt
from .solution import Solution


def diffeqsolve(
    terms: AbstractTerm,
    solver: AbstractSolver,
    t0: ArrayLike,
    t1: ArrayLike,
    dt0: ArrayLike | None,
    y0: PyTree,
    args: Any = None,
    *,
    saveat: SaveAt = SaveAt(t1=True),
    stepsize_controller: AbstractStepSizeController = ConstantStepSize(),
    adjoint: AbstractAdjoint = RecursiveCheckpointAdjoint(),
    event: None = None,
    max_steps: int | None = 4096,
    throw: bool = True,
    nonnegative: PyTree = False,
    progress_meter: None = None,
    solver_state: None = None,
    controller_state: None = None,
    made_jump: None = None,
) -> Solution:
    """Solves an ordinary differential equation from `t0` to `t1`.

    Args:
        terms: The equation, as an `ODETerm` or a `MultiTerm`.
        solver: The method: `Tsit5()` for most problems, `Rodas5P()` for stiff ones, `Auto()` if
            unsure.
        t0: The start.
        t1: The end, which may lie before the start.
        dt0: The first step, negative if time runs backwards. With a `PIDController`, None has it
            estimated from the problem.
        y0: The state at `t0`: any pytree of real or complex arrays. Each leaf keeps its dtype.
        args: Passed on to the vector field.
        saveat: What to save. The default is the final state.
        stepsize_controller: How steps are chosen. The default takes steps of `dt0` and does not
            control the error; a `PIDController` does.
        adjoint: How derivatives are computed. The default serves every mode and order.
        max_steps: The most steps to attempt, rejected ones included, or None for no limit.
        throw: Whether a failure raises. If False it is reported in `sol.result` alone, and the
            program holds no host callback. A TPU cannot raise from inside a transformation, so
            there a failed solve's values are NaN.
        nonnegative: True, or a mask shaped like `y0`, for components that cannot be negative. The
            field never sees them so, and they rest at zero while it points below.

    `event`, `progress_meter`, `solver_state`, `controller_state` and `made_jump` are Diffrax's
    arguments, and must be None.

    Raises:
        SolverError: If the solve fails and `throw` is true. Inside a transformation the error is
            the one that `equinox.error_if` raises.
    """
    unsupported = {
        "event": event,
        "progress_meter": progress_meter,
        "solver_state": solver_state,
        "controller_state": controller_state,
        "made_jump": made_jump,
    }
    for name, value in unsupported.items():
        if value is not None:
            raise NotImplementedError(f"Isocline does not support `{name}`. Leave it out.")
    if not isinstance(throw, bool):
        raise TypeError(f"`throw` must be True or False, not {throw!r}.")

    require_instance(adjoint, "adjoint", AbstractAdjoint, "RecursiveCheckpointAdjoint()")
    throw = throw and checks_are_on()
    request = make_request(
        terms,
        solver,
        t0,
        t1,
        dt0,
        y0,
        args,
        saveat,
        stepsize_controller,
        max_steps,
        throw,
        nonnegative,
    )
    solution = run(request, adjoint)
    return _thrown(solution) if throw else solution


def _thrown(solution: Solution) -> Solution:
    cause = solution._diagnosis.cause
    if raises_on_host(cause):
        return solution if int(cause) == NONE else solution.check()

    def outputs(solution: Solution) -> tuple:
        return solution.ts, solution.ys, solution.interpolation, solution.stats, solution.result

    guarded = guard(outputs(solution), cause, [known.advice for known in CAUSES])
    return eqx.tree_at(outputs, solution, guarded, is_leaf=lambda node: node is None)
