"""One solve of a model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import Named, as_time_array, is_tracer, standard_promotion
from ..errors import SolverError
from ..integrate.controllers import ClipStepSizeController
from ..integrate.output.saveat import SaveAt
from ..integrate.solution import Solution
from ..integrate.solve import solve_with
from ..integrate.solve_dde import solve_dde
from ..solvers.auto import Auto
from . import by_id
from .dynamics import Dynamics
from .outputs import Outputs
from .state import by_name

# The loop ends without the rounds of events at its last time. So it goes on by this share of that,
# and a solve that ends at 0 for this moment.
_OVERRUN, _MOMENT = {"float32": 5e-7, "float64": 5e-13}, 1e-30
# The switches on a wave have no known times, and a step could pass over a whole crest of it.
_FEWEST_STEPS = 128
_REFUSED = ("t0", "t1", "y0", "args", "saveat", "mass_matrix", "jac", "jac_sparsity")


def simulate(
    dynamics: Dynamics,
    outputs: Outputs,
    names: Sequence[str],
    start: tuple[Named, Named, Array],
    ts: Any,
    options: dict[str, Any],
) -> Solution:
    if refused := sorted(options.keys() & _REFUSED):
        raise TypeError(
            f"`model.solve` takes no `{refused[0]}`. It starts at 0, saves the `outputs` at `ts`, "
            "and takes initial values in `parameters`."
        )
    ts = as_time_array(ts, "ts")
    if not len(ts):
        raise ValueError("`ts` is empty. Give the times to save at. The solve starts at 0.")
    if not is_tracer(ts) and not np.all(np.diff(np.asarray(ts), prepend=0) >= 0):
        raise ValueError("`ts` must be sorted, and hold no NaN or negative time. Use `np.sort`.")
    (y0, args, jumps), has_own_events = start, options.get("event") is not None
    options = _translated(dynamics, options, jumps)

    def solve(times: Any) -> Solution:
        return _solve(dynamics, y0, args, times, dict(options))

    def reported(solution: Solution, times: Any = None, order: Any = None) -> Solution:
        saved, states, earlier = solution.ts, solution.ys.values, None
        if order is not None:
            shape = len(ts), 1 + times.shape[1]
            saved, states = (x[order].reshape(shape + x.shape[1:]) for x in (saved, states))
            saved, states, earlier = saved[:, 0], states[:, 0], (times, states[:, 1:])
        ys = by_name(names, outputs.values(saved, states, args.values, earlier))
        log = _log(dynamics, solution, has_own_events)
        return dataclasses.replace(solution, ts=saved, ys=ys, **log)

    rest = ()
    try:
        if not outputs.lags:
            return reported(solve(ts))
        # The outputs read earlier states, so those are saved too.
        now = jnp.asarray(ts, args.values.dtype)
        states = solve(now).ys.values if outputs.lags_read_the_state else None
        times = outputs.earlier_times(now, states, args.values)
        every = jnp.column_stack([now, jnp.where(times >= 0, times, 0)]).ravel()
        order = jnp.argsort(every)
        rest = times, jnp.argsort(order)
        return reported(solve(every[order]), *rest)
    except SolverError as error:
        error.solution = None if outputs.lags and not rest else reported(error.solution, *rest)
        raise


def _translated(dynamics: Dynamics, options: dict[str, Any], jumps: Array) -> dict[str, Any]:
    options = options | {x: by_id.tolerance(dynamics, options.get(x), x) for x in ("rtol", "atol")}
    options["nonnegative"] = by_id.nonnegative(dynamics, options.get("nonnegative", False))
    # An effect of the user's comes first, so that the round which follows sees it.
    options["event"] = by_id.events(dynamics, options.get("event")), dynamics.events
    if (given := options.get("jump_ts")) is not None:
        with standard_promotion():
            options["jump_ts"] = jnp.append(as_time_array(given, "jump_ts"), jumps)
    elif len(jumps) or dynamics.rounds:  # even none, to say that no switch in time is overlooked
        controller = options.get("stepsize_controller")
        clipped = controller and ClipStepSizeController(controller, jump_ts=jumps)
        options |= {"stepsize_controller": clipped} if clipped else {"jump_ts": jumps}
    return options | ({} if dynamics.mass is None else {"mass_matrix": dynamics.mass})


def _solve(
    dynamics: Dynamics, y0: Named, args: Named, ts: Any, options: dict[str, Any]
) -> Solution:
    xp = jnp if isinstance(ts, jax.Array) else np  # times on the host keep their digits
    with standard_promotion():
        overrun = _OVERRUN[args.values.dtype.name] if dynamics.rounds else 0
        ends = xp.stack([xp.zeros_like(ts[-1]), xp.maximum(ts[-1] * (1 + overrun), _MOMENT)])
    if dynamics.switches.has_waves and "stepsize_controller" not in options:
        options.setdefault("dtmax", lax.stop_gradient(ends[1]) / _FEWEST_STEPS)
    options["saveat"] = SaveAt(ts=ts)
    if dynamics.lags:
        own = {"delays": dynamics.delays, "y0": y0 if dynamics.rounds else None}
        return solve_dde(dynamics.delayed_field, dynamics.history, ends, args, **own, **options)
    tolerances = options.pop("rtol"), options.pop("atol")
    solver = options.pop("solver", Auto())
    return solve_with(dynamics.field, y0, ends, args, *tolerances, solver, options)


def _log(dynamics: Dynamics, solution: Solution, has_own_events: bool) -> Mapping[str, Any]:
    """Of the user's events. The rounds of the model's own would fill it."""
    log: dict[str, Any] = dict.fromkeys(("event_ts", "event_ys", "event_masks", "event_mask"))
    if has_own_events:
        log["event_mask"] = solution.event_mask[0]
    if has_own_events and not dynamics.events:
        log["event_ys"] = by_id.state_by_id(dynamics, solution.event_ys.values)
        log |= {"event_ts": solution.event_ts, "event_masks": solution.event_masks[0]}
    return log
