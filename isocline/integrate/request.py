"""The arguments of `diffeqsolve`, checked and put into one form before anything is traced."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._plumbing import require_arguments
from ..solvers.base import AbstractSolver
from ..solvers.multi_term import MultiTerm
from ..solvers.system import Cascade
from ..solvers.terms import ODETerm
from .controllers import AbstractStepSizeController
from .nonnegative import as_mask
from .saveat import SaveAt, SubSaveAt, is_sub
from .time import Time, require_real

NO_STEP_LIMIT = 2**31 - 1  # what the counters can hold


class Request(eqx.Module):
    """A solve that is well formed, though its values may still be bad.

    Times, tolerances and the state are arrays here, so that changing them does not recompile.
    Save times are of type `Time`.
    """

    term: ODETerm | MultiTerm
    solver: AbstractSolver
    t0: Time
    t1: Time
    dt0: Any
    y0: PyTree
    args: Any
    subs: PyTree
    controller: AbstractStepSizeController
    nonnegative: PyTree | None
    dense: bool = eqx.field(static=True)
    max_steps: int | None = eqx.field(static=True)
    time_eps: float = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    cascade: Cascade | None = None  # if it is the solve for a derivative of a large system


def make_request(
    term: Any,
    solver: Any,
    t0: Any,
    t1: Any,
    dt0: Any,
    y0: PyTree,
    args: Any,
    saveat: Any,
    controller: Any,
    max_steps: Any,
    throw: bool,
    nonnegative: Any,
) -> Request:
    require_terms(term)
    require_instance(solver, "solver", AbstractSolver, "Tsit5()")
    require_instance(saveat, "saveat", SaveAt, "SaveAt(ts=...)")
    example = "PIDController(rtol=..., atol=...)"
    require_instance(controller, "stepsize_controller", AbstractStepSizeController, example)
    subs = jax.tree.leaves(saveat.subs, is_leaf=is_sub)
    max_steps = step_limit(max_steps, saveat.dense or any(sub.steps for sub in subs))

    times = {"t0": t0, "t1": t1} | ({} if dt0 is None else {"dt0": dt0})
    for name, time in times.items():
        _require_scalar_time(time, name)
    given = [*times.values(), *(sub.ts for sub in subs), *controller.given_times()]
    chosen = _chosen_dtypes(given)
    y0 = as_state(y0, given)
    dtype = _precision([_precision(chosen), *(leaf.dtype for leaf in jax.tree.leaves(y0))])

    def split_save_times(sub: SubSaveAt) -> SubSaveAt:
        return sub if sub.ts is None else eqx.tree_at(lambda s: s.ts, sub, Time.of(sub.ts, dtype))

    return Request(
        term=term,
        solver=solver,
        t0=Time.of(t0, dtype),
        t1=Time.of(t1, dtype),
        dt0=None if dt0 is None else Time.of(dt0, dtype).value,
        y0=y0,
        args=args,
        subs=jax.tree.map(split_save_times, saveat.subs, is_leaf=is_sub),
        controller=controller.lifted(dtype),
        nonnegative=as_mask(nonnegative),
        dense=saveat.dense,
        max_steps=max_steps,
        throw=throw,
        time_eps=max(float(jnp.finfo(kind).eps) for kind in [dtype, *chosen]),
    )


def require_instance(value: Any, name: str, kind: type, example: str) -> None:
    if isinstance(value, kind):
        return
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(
            f"`{name}` is the class `{value.__name__}`, not an instance of it. Call it: "
            f"`{value.__name__}({'' if example.endswith('()') else '...'})`."
        )
    package = type(value).__module__.partition(".")[0]
    origin = " from Diffrax" if package == "diffrax" else ""
    raise TypeError(
        f"`{name}` is a `{type(value).__name__}`{origin}. Pass an Isocline object such as "
        f"`isocline.{example}`."
    )


def require_terms(term: Any) -> None:
    if isinstance(term, MultiTerm):
        for part in term.terms:
            require_terms(part)
    else:
        require_instance(term, "terms", ODETerm, "ODETerm(f)")
        require_arguments(term.vector_field, "vector_field", "t", "y", "args")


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


def _require_scalar_time(time: Any, name: str) -> None:
    if not eqx.is_array_like(time):
        raise TypeError(f"`{name}` must be a real number, not {time!r}.")
    if type(time) not in (int, float):
        require_real(time if eqx.is_array(time) else np.asarray(time), name)
    if np.ndim(time) != 0:
        raise ValueError(
            f"`{name}` must be a scalar, but has shape {np.shape(time)}. For a batch of solves, "
            "use `jax.vmap`."
        )


def _chosen_dtype(value: Any) -> np.dtype | None:
    """The floating type that the user chose. Python numbers and integers express no choice."""
    if not eqx.is_inexact_array(value) or getattr(value, "weak_type", False):
        return None
    return value.dtype


def _chosen_dtypes(values: list) -> list[np.dtype]:
    return [dtype for dtype in map(_chosen_dtype, values) if dtype is not None]


def _precision(dtypes: list[np.dtype]) -> np.dtype:
    """The real type that holds all of `dtypes`: at least float32, and JAX's default for none."""
    is_double = not dtypes or any(jnp.finfo(dtype).bits == 64 for dtype in dtypes)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_double else np.float32)


def as_state(y0: PyTree, times: list) -> PyTree:
    """Each leaf keeps its floating type. The others follow those leaves, or else the times."""
    default = _precision(_chosen_dtypes(jax.tree.leaves(y0)) or _chosen_dtypes(times))

    def as_leaf(path: tuple, leaf: Any) -> Any:
        if not eqx.is_array_like(leaf) or jnp.issubdtype(
            jnp.result_type(leaf), jax.dtypes.extended
        ):
            raise TypeError(
                f"`y0{jax.tree_util.keystr(path)}` is {leaf!r}, but the state must hold only "
                "numbers and arrays. Pass anything else in `args`."
            )
        dtype = _chosen_dtype(leaf)
        if dtype is None:
            dtype = np.promote_types(default, np.complex64) if np.iscomplexobj(leaf) else default
        return leaf.astype(dtype) if isinstance(leaf, jax.Array) else np.asarray(leaf, dtype)

    return jax.tree.map_with_path(as_leaf, y0)
