"""The public call."""

from typing import Any, Literal

from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import call_compiled, require_instance
from ..errors.diagnosis import thrown
from ..errors.raising import throws
from ..solvers.base import AbstractSolver
from ..terms.base import AbstractTerm
from .adjoints import AbstractAdjoint, RecursiveCheckpointAdjoint
from .controllers import AbstractStepSizeController, ConstantStepSize
from .events import Event
from .output.progress import AbstractProgressMeter, NoProgressMeter
from .output.saveat import SaveAt
from .route import RouteChoice
from .run import run
from .setup.arguments import SolveArguments, WarmStart, check_arguments
from .setup.build import build_integrator
from .setup.integrator import Integrator
from .solution import Solution


def diffeqsolve(
    terms: AbstractTerm | tuple[AbstractTerm, AbstractTerm],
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
    event: Event | PyTree = None,
    max_steps: int | None = 4096,
    throw: bool = True,
    nonnegative: PyTree = False,
    lockstep: int | Literal["auto", "all"] = "auto",
    native: bool | Literal["auto"] = "auto",
    progress_meter: AbstractProgressMeter = NoProgressMeter(),
    solver_state: Any = None,
    controller_state: Any = None,
    made_jump: ArrayLike | None = None,
) -> Solution:
    """Solves an ordinary, stochastic or controlled differential equation from `t0` to `t1`.

    Args:
        terms: The equation, as an `ODETerm`, a `ControlTerm` or a `MultiTerm`.
        solver: The method: `Tsit5()` for most problems, `Rodas5P()` for stiff ones, `Auto()` if
            unsure. With noise it decides between the senses of Itô and Stratonovich.
        t0: The start.
        t1: The end, which may lie before the start.
        dt0: The first step, negative if time runs backwards. With a `PIDController`, None has it
            estimated from the problem.
        y0: The state at `t0`: any pytree of real or complex arrays. Each leaf keeps its dtype.
        args: Passed on to the vector field. New arrays and floats in it do not compile again.
        saveat: What to save. The default is the final state.
        stepsize_controller: How steps are chosen. The default takes steps of `dt0` and does not
            control the error; a `PIDController` does.
        adjoint: How derivatives are computed. The default serves every mode and order.
        event: An `Event` that ends the solve or changes its state, or a list or pytree of them.
        max_steps: The most steps to attempt, rejected ones included, or None for no limit.
        throw: Whether a failure raises. If False it is reported in `sol.result` alone, and the
            program holds no host callback. A TPU cannot raise from inside a transformation, so
            there a failed solve's values are NaN.
        nonnegative: True, or a mask shaped like `y0`, for components that cannot be negative. The
            field never sees them so, and they rest at zero while it points below.
        lockstep: Under `vmap`, how many members step together; the others wait their turn. "auto"
            takes all on an accelerator, and on a CPU as few as is fastest.
        native: Whether to run as machine code of Isocline's own, on a CPU. "auto" does where that
            is faster than XLA, and False never. True raises if it cannot. First derivatives by
            the default adjoint are compiled too, unless under "auto" the field is short. Other
            derivatives run on XLA. `explain()` says which route ran.
        progress_meter: `TextProgressMeter()` or `TqdmProgressMeter()`, which call the host.
        solver_state: That of an earlier solve, which this one goes on from. See `SaveAt`.
        controller_state: Likewise. With `dt0=None` it gives the first step.
        made_jump: Whether the field jumps at `t0`, so that the earlier solve's past is of no use.

    Raises:
        SolverError: If the solve fails and `throw` is true. Inside a transformation the error is
            the one that `equinox.error_if` raises.
    """
    require_instance(adjoint, "adjoint", AbstractAdjoint, "RecursiveCheckpointAdjoint()")
    throw = throws(throw)
    arguments = check_arguments(
        terms,
        solver,
        t0,
        t1,
        dt0,
        y0,
        args,
        saveat=saveat,
        controller=stepsize_controller,
        max_steps=max_steps,
        throw=throw,
        nonnegative=nonnegative,
        event=event,
        lockstep=lockstep,
        meter=progress_meter,
        warm_start=WarmStart.of(solver_state, controller_state, made_jump),
    )
    trace = _traced if arguments.options.meter is None else None  # it calls the host
    solution = call_compiled(run, arguments, adjoint, RouteChoice(native), trace=trace)
    return thrown(solution, solution._diagnosis, _outputs) if throw else solution


def _traced(arguments: SolveArguments, *_: Any) -> Integrator:
    return build_integrator(arguments)


def _outputs(solution: Solution) -> tuple:
    saved = solution.ts, solution.ys, solution.interpolation
    return *saved, solution.event_ts, solution.event_ys, solution.stats, solution.result
