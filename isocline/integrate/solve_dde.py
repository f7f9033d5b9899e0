"""A delay equation in one call."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._plumbing import (
    as_any_array,
    as_integer,
    as_time_array,
    require_arguments,
    require_real,
    standard_promotion,
)
from ..solvers.auto import Auto
from ..solvers.base import AbstractSolver
from ..system.dtypes import as_state
from ..terms.base import ODETerm
from ..terms.delay import DelayedField
from .solution import Solution
from .solve import solve_with

_OUTSIDE_SHARE = 1e-5  # of a path's span, by which rounding may put a time outside it
_REFUSED = {
    "mass_matrix": "Algebraic equations can make a delay equation neutral, which is out of scope.",
    "jac": "The Jacobian is found by differentiation, with the delayed values in it.",
    "solver_state": "To go on from a solve, pass its dense `Solution` as `history`.",
    "t0": "The solve starts at `ts[0]`.",
    "t1": "The solve ends at `ts[-1]`.",
}


def solve_dde(
    f: Callable[[Any, Any, Any, Any], PyTree],
    history: Any,
    ts: Any,
    args: Any = None,
    *,
    delays: Any,
    y0: PyTree = None,
    rtol: PyTree = None,
    atol: PyTree = None,
    solver: AbstractSolver = Auto(),
    history_steps: int | None = None,
    **options: Any,
) -> Solution:
    """Solves `y' = f(t, y, past, args)` from `ts[0]`, and saves the state at each of `ts`.

    Args:
        f: The vector field. `past[i]` is the state at the time `t - delays[i]`. If the state is one
            array, so is `past`; otherwise it is a tuple. Neutral equations, which read an earlier
            slope, are out of scope.
        history: The state before `ts[0]`: a pytree of arrays, a function of `(t, args)`, or a path
            such as an interpolation or a dense `Solution`.
        ts: The times, increasing.
        args: Passed on to `f`, and to any functions in `history` and `delays`.
        delays: A list of numbers and of functions of `(t, y, args)`, or an array of numbers. None
            may be negative.
        y0: The state at `ts[0]`, if that differs from the history's.
        rtol: As in `solve`.
        atol: Likewise.
        solver: Likewise.
        history_steps: How many of the latest steps are kept. They must span the longest delay. By
            default 4,096, or fewer if they would take over 128 MB.
        **options: As in `solve`, but for `mass_matrix`, `jac` and `solver_state`. A `saveat`
            takes the place of saving at `ts`, as for steps or dense output. `jump_ts` may
            hold times at which the history jumps, which the constant delays then pass on.
    """
    require_arguments(f, "f", "t", "y", "past", "args")
    if refused := sorted(options.keys() & _REFUSED.keys()):
        raise TypeError(f"`solve_dde` takes no `{refused[0]}`. {_REFUSED[refused[0]]}")
    ts, history = as_time_array(ts, "ts"), _as_history(history)
    if history_steps is not None:
        history_steps = as_integer(history_steps, "history_steps")
    field = DelayedField(f, history, _as_delays(delays), y0 is not None, history_steps)
    if y0 is None and len(ts):
        y0 = as_state(history(ts[0] + 0.0, args), [ts], "history")
    if len(ts) and "stepsize_controller" not in options:
        jumps = _with_jumps_passed_on(options.get("jump_ts"), history, field.delays, ts[0])
        options |= {} if jumps is None else {"jump_ts": jumps}
    term = ODETerm(field, jac_sparsity=options.pop("jac_sparsity", None))
    return solve_with(term, y0, ts, args, rtol, atol, solver, options)


class _Constant(eqx.Module):
    state: PyTree

    def __call__(self, t: Any, args: Any) -> PyTree:
        return self.state


class _Path(eqx.Module):
    path: Any

    def __call__(self, t: Any, args: Any) -> PyTree:
        # An interpolation would extrapolate in silence.
        first, last = (
            jnp.asarray(x, jnp.result_type(t, 0.0)) for x in (self.path.t0, self.path.t1)
        )
        slack = _OUTSIDE_SHARE * (last - first)
        is_inside = (t >= first - slack) & (t <= last + slack)
        return jax.tree.map(lambda x: jnp.where(is_inside, x, jnp.nan), self.path.evaluate(t))


def _with_jumps_passed_on(given: Any, history: Any, delays: list, t0: Any) -> Any:
    """`jump_ts`, and the times at which a constant delay reads a jump in the history."""
    own = [] if given is None else [as_time_array(given, "jump_ts")]
    of_events = jax.tree.leaves(getattr(getattr(history, "path", None), "event_ts", None))
    constants = [lag for lag in delays if not callable(lag)]
    if not (own + of_events and constants):
        return given
    on_device = any(isinstance(x, jax.Array) for x in (*own, *of_events, *constants, t0))
    xp = jnp if on_device else np  # times on the host keep their digits
    with standard_promotion():
        jumps = xp.concatenate([*own, *of_events])[:, None]
        later = xp.where(jumps < t0, jumps + xp.concatenate(constants)[None], np.inf)
        return xp.concatenate([*own, later.ravel()])


def _as_history(history: Any) -> Callable[[Any, Any], PyTree]:
    if hasattr(history, "evaluate"):
        return _Path(history)
    if callable(history):
        require_arguments(history, "history", "t", "args")
        return history
    if not jax.tree.leaves(history):
        raise TypeError(f"`history` must be a state or a function of `(t, args)`, not {history!r}.")
    return _Constant(history)


def _as_delays(delays: Any) -> list:
    """Numbers become arrays, so that new values do not compile again."""
    given = list(delays) if isinstance(delays, list | tuple) else [delays]
    parts = given if any(map(callable, given)) else [delays]

    def checked(own: Any) -> Any:
        if callable(own):
            require_arguments(own, "delays", "t", "y", "args")
            return own
        array = as_any_array(own, "delays")
        require_real(array, "delays")
        if array.ndim > (len(parts) == 1) or not np.size(array):
            raise ValueError(
                f"`delays` must list at least one number or function, but has shape {array.shape}."
            )
        return array.reshape(-1)

    return list(map(checked, parts))
