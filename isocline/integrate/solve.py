"""A solve in one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._plumbing import as_time_array
from ..solvers.auto import Auto
from ..solvers.base import AbstractSolver
from ..system.dtypes import as_state
from ..terms.base import AbstractTerm, ODETerm
from ..terms.drivers import is_stochastic
from ..terms.multi import term_from
from .controllers import AbstractStepSizeController, ClipStepSizeController, ConstantStepSize
from .controllers.pid import PIDController, ScaledPIDController
from .diffeqsolve import diffeqsolve
from .output.saveat import SaveAt
from .solution import Solution

_DOUBLE_RTOL, _SINGLE_RTOL = 1e-6, 1e-4
# A trace species can steer a whole reaction. But a far smaller share would stall on a jump from
# rest, or on a component that is zero but for rounding.
_ATOL_SHARE = 1e-4
_OF_TERM = ("mass_matrix", "jac", "jac_sparsity")
_OF_CONTROLLER = ("dtmax", "step_ts", "jump_ts")
_OF_SCIPY = {"method": "solver", "t_eval": "ts", "first_step": "dt0", "max_step": "dtmax"}
_MAX_STEPS = 100_000


def solve(
    f: Callable[[Any, Any, Any], PyTree] | AbstractTerm,
    y0: PyTree,
    ts: Any,
    args: Any = None,
    *,
    rtol: PyTree = None,
    atol: PyTree = None,
    solver: AbstractSolver = Auto(),
    **options: Any,
) -> Solution:
    """Solves `y' = f(t, y, args)` from `y0` at `ts[0]`, and saves the state at each of `ts`.

    A stochastic equation needs a `solver`, and either `dt0` for fixed steps or both tolerances.

    Args:
        f: The vector field, or a term such as `ODETerm(f, mass_matrix=...)`.
        y0: Any pytree of real or complex arrays.
        ts: The times, increasing or decreasing.
        args: Passed on to the vector field.
        rtol: The relative tolerance: by default 1e-6 in float64 and 1e-4 in float32.
        atol: The absolute tolerance: by default 1e-4 of `rtol`, times the size of the state if
            that is below 1.
        solver: The default switches between an explicit and a stiff method as needed.
        **options: `mass_matrix`, `jac` and `jac_sparsity` go to `ODETerm`, and the others to
            `diffeqsolve`: `event`, `dt0`, `adjoint`, `nonnegative`, `throw`, `max_steps` (here
            100,000 by default), or a `stepsize_controller` in place of the tolerances. `dtmax`,
            `step_ts` and `jump_ts` go to the `PIDController`.
    """
    if taken := sorted(options.keys() & {"t0", "t1", "saveat"}):
        raise TypeError(f"`solve` takes its times from `ts`. For `{taken[0]}`, use `diffeqsolve`.")
    return solve_with(f, y0, ts, args, rtol, atol, solver, options)


def solve_with(
    f: Any, y0: PyTree, ts: Any, args: Any, rtol: PyTree, atol: PyTree, solver: Any, options: dict
) -> Solution:
    """As `solve`, but the `options` may hold a `saveat`."""
    ts = as_time_array(ts, "ts")
    if not len(ts):
        raise ValueError("`ts` is empty. Give the starting time, and then the times to save at.")
    if theirs := sorted(options.keys() & _OF_SCIPY.keys()):
        raise TypeError(f"`solve` has no `{theirs[0]}`. Use `{_OF_SCIPY[theirs[0]]}`.")

    of_term = {name: options.pop(name) for name in _OF_TERM if name in options}
    if isinstance(f, AbstractTerm) and of_term:
        raise TypeError(f"`f` is a term already, so give `{next(iter(of_term))}` to that.")
    term = term_from(f, "f", may_be_driven=True)
    term = term if isinstance(f, AbstractTerm) else ODETerm(f, **of_term)

    of_controller = {name: options.pop(name) for name in _OF_CONTROLLER if name in options}
    has_tolerances = rtol is not None or atol is not None or "stepsize_controller" in options
    if is_stochastic(term) and not has_tolerances and options.get("dt0") is not None:
        options["stepsize_controller"] = _fixed_steps(**of_controller)
    elif (
        is_stochastic(term)
        and "stepsize_controller" not in options
        and (rtol is None or atol is None)
    ):
        raise TypeError(
            "With noise, `solve` has no default tolerances. Give a `solver`, and either `dt0` for "
            "fixed steps or both `rtol` and `atol`."
        )
    elif "stepsize_controller" not in options:
        is_double = all(jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(as_state(y0, [ts])))
        rtol = (_DOUBLE_RTOL if is_double else _SINGLE_RTOL) if rtol is None else rtol
        controller = ScaledPIDController if atol is None else PIDController
        atol = jax.tree.map(lambda x: _ATOL_SHARE * x, rtol) if atol is None else atol
        options["stepsize_controller"] = controller(rtol, atol, **of_controller)
    elif rtol is not None or atol is not None or of_controller:
        given = f"`{next(iter(of_controller))}`" if of_controller else "`rtol` and `atol`"
        raise TypeError(f"Give either {given}, or a `stepsize_controller` that has them.")
    dt0 = options.pop("dt0", None)
    options = {"max_steps": _MAX_STEPS, "saveat": SaveAt(ts=ts), **options}
    return diffeqsolve(term, solver, ts[0], ts[-1], dt0, y0, args, **options)


def _fixed_steps(dtmax: Any = None, **times: Any) -> AbstractStepSizeController:
    if dtmax is not None:
        raise TypeError("`dtmax` is for adaptive steps. Leave it out, or give `rtol` and `atol`.")
    return ClipStepSizeController(ConstantStepSize(), **times) if times else ConstantStepSize()
