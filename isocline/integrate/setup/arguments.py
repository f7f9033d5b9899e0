"""The arguments of `diffeqsolve`, checked and put into one form before anything is traced."""

import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..._plumbing import require_instance, require_real
from ...linalg.sparse.structure import Constant
from ...solvers.base import AbstractSolver
from ...solvers.stepper import Stepper
from ...solvers.warm_start import SolverState, require_resumable
from ...system.dtypes import as_state, chosen_dtypes, time_dtype
from ...system.nonnegative import as_mask
from ...system.sparse_mass import known_pattern
from ...system.system import BlockTriangularForm
from ..common.time import Time
from ..common.tstops import GivenTStops
from ..controllers import AbstractStepSizeController
from ..controllers.base import ControllerState
from ..controllers.clip import split_times, unclipped
from ..events.event import EventSpec
from ..output.progress import AbstractProgressMeter, NoProgressMeter
from ..output.saveat import SaveAt, SubSaveAt, is_sub
from .lockstep import as_lockstep

NO_STEP_LIMIT = 2**31 - 1  # what the counters can hold


class WarmStart(NamedTuple):
    """What an earlier solve handed over."""

    solver_state: SolverState | None = None
    controller_state: ControllerState | None = None
    made_jump: Any = False

    @classmethod
    def of(cls, solver_state: Any, controller_state: Any, made_jump: Any) -> "WarmStart":
        require_resumable(solver_state, made_jump)
        if controller_state is not None and not isinstance(controller_state, ControllerState):
            raise TypeError(
                f"`controller_state` is a `{type(controller_state).__name__}`. Pass "
                "`sol.controller_state` from a solve with `SaveAt(controller_state=True)`."
            )
        return cls(solver_state, controller_state, False if made_jump is None else made_jump)


class Options(eqx.Module):
    """The arguments that an `Integrator` keeps as they are."""

    controller: AbstractStepSizeController
    given_tstops: GivenTStops
    warm_start: WarmStart = WarmStart()
    meter: AbstractProgressMeter | None = None
    dense: bool = eqx.field(default=False, static=True)
    throw: bool = eqx.field(default=False, static=True)
    hands_over: tuple[str, ...] = eqx.field(default=(), static=True)  # fields of `WarmStart`


class SolveArguments(eqx.Module):
    """A solve that is well formed, though its values may still be bad.

    Times, tolerances and the state are arrays here, so that changing them does not recompile.
    Save times are of type `Time`.
    """

    term: Any
    solver: Stepper
    t0: Time
    t1: Time
    dt0: Any
    y0: PyTree
    args: Any
    subs: PyTree
    options: Options
    max_steps: int | None = eqx.field(static=True)
    time_eps: float = eqx.field(static=True)
    nonnegative: PyTree | None = None
    # If it is the solve for a derivative of a large system.
    block_form: BlockTriangularForm | None = None
    event_spec: EventSpec | None = None
    lockstep: int | str = eqx.field(default="all", static=True)
    may_be_compiled: bool = eqx.field(default=False, static=True)
    mass_pattern: Constant | None = eqx.field(default=None, static=True)  # if it is not traced


def check_arguments(
    term: Any,
    solver: Any,
    t0: Any,
    t1: Any,
    dt0: Any,
    y0: PyTree,
    args: Any,
    *,
    saveat: Any,
    controller: Any,
    max_steps: Any,
    throw: bool,
    nonnegative: Any,
    event: Any,
    meter: Any,
    warm_start: WarmStart,
    lockstep: Any,
) -> SolveArguments:
    require_instance(solver, "solver", AbstractSolver, "Tsit5()")
    solver.splitting.checked(term)
    require_instance(saveat, "saveat", SaveAt, "SaveAt(ts=...)")
    example = "PIDController(rtol=..., atol=...)"
    require_instance(controller, "stepsize_controller", AbstractStepSizeController, example)
    if meter is not None:
        require_instance(meter, "progress_meter", AbstractProgressMeter, "TextProgressMeter()")
    controller, step_ts, jump_ts = unclipped(controller)
    event_spec = None if event is None else EventSpec.of(event, saveat)
    if max_steps is None and event_spec is not None and not event_spec.is_limited:
        raise ValueError("With `max_events=None`, give a `max_steps`: events could go on for ever.")
    subs = jax.tree.leaves(saveat.subs, is_leaf=is_sub)
    max_steps = step_limit(max_steps, saveat.dense or any(sub.steps for sub in subs))

    times = {"t0": t0, "t1": t1} | ({} if dt0 is None else {"dt0": dt0})
    for name, time in times.items():
        require_scalar_time(time, name)
    given = [*times.values(), *(sub.ts for sub in subs), *controller.given_times()]
    y0 = as_state(y0, given)
    dtype = time_dtype(given, y0)
    given += [*step_ts, *jump_ts, *(event_spec.known_times() if event_spec else [])]

    def split_save_times(sub: SubSaveAt) -> SubSaveAt:
        return sub if sub.ts is None else eqx.tree_at(lambda s: s.ts, sub, Time.of(sub.ts, dtype))

    options = Options(
        controller=controller.as_arrays(dtype),
        given_tstops=split_times(step_ts, jump_ts, dtype),
        warm_start=warm_start,
        meter=None if isinstance(meter, NoProgressMeter) else meter,
        dense=saveat.dense,
        throw=throw,
        hands_over=tuple(name for name in WarmStart._fields if getattr(saveat, name)),
    )
    return SolveArguments(
        term=term,
        solver=solver,
        t0=Time.of(t0, dtype),
        t1=Time.of(t1, dtype),
        dt0=None if dt0 is None else Time.of(dt0, dtype).value,
        y0=y0,
        args=args,
        subs=jax.tree.map(split_save_times, saveat.subs, is_leaf=is_sub),
        options=options,
        nonnegative=as_mask(nonnegative),
        max_steps=max_steps,
        time_eps=max(float(jnp.finfo(kind).eps) for kind in [dtype, *chosen_dtypes(given)]),
        event_spec=event_spec and event_spec.as_arrays(dtype),
        lockstep=as_lockstep(lockstep),
        mass_pattern=known_pattern(getattr(term, "mass_matrix", None)),
    )


def step_limit(max_steps: Any, saves_each_step: bool) -> int | None:
    if max_steps is None:
        if saves_each_step:
            raise ValueError(
                "`max_steps=None` cannot be combined with saving `steps` or `dense` output, whose "
                "buffers it sizes. Give a limit, or save at `ts`."
            )
        return None
    try:
        limit = operator.index(max_steps)
    except TypeError:
        raise TypeError(
            f"`max_steps` must be a Python integer or None, not {max_steps!r}. Under `jit`, make "
            "it a static argument."
        ) from None
    if not 0 <= limit <= NO_STEP_LIMIT:
        raise ValueError(f"`max_steps` is {limit}. Give 0 to 2**31 - 1, or None for no limit.")
    return limit


def require_scalar_time(time: Any, name: str) -> None:
    if not eqx.is_array_like(time):
        raise TypeError(f"`{name}` must be a real number, not {time!r}.")
    if type(time) not in (int, float):
        require_real(time if eqx.is_array(time) else np.asarray(time), name)
    if np.ndim(time) != 0:
        raise ValueError(
            f"`{name}` must be a scalar, but has shape {np.shape(time)}. For a batch of solves, "
            "use `jax.vmap`."
        )
