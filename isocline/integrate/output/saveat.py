"""What the user asks to have saved."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..._plumbing import as_flag, as_time_array, require_arguments


def save_y(t: Any, y: PyTree, args: Any) -> PyTree:
    return y


class SubSaveAt(eqx.Module):
    """One set of times, and what to save at them. See `SaveAt` for the arguments."""

    t0: bool = eqx.field(static=True)
    t1: bool = eqx.field(static=True)
    ts: Any
    steps: int = eqx.field(static=True)
    fn: Callable[[Any, PyTree, Any], PyTree]

    def __init__(
        self,
        *,
        t0: bool = False,
        t1: bool = False,
        ts: Any = None,
        steps: bool | int = 0,
        fn: Callable[[Any, PyTree, Any], PyTree] = save_y,
    ):
        self.t0, self.t1 = _flag(t0, "t0"), _flag(t1, "t1")
        ts = None if ts is None else as_time_array(ts, "ts")
        self.ts = None if ts is None or len(ts) == 0 else ts
        try:
            self.steps = int(operator.index(steps))
        except TypeError:
            raise TypeError(f"`steps` must be a bool or an integer, not {steps!r}.") from None
        self.fn = fn
        if self.steps < 0:
            raise ValueError(f"`steps` is {steps}. Pass n > 0 to save every n-th step.")
        require_arguments(fn, "fn", "t", "y", "args")
        if not (self.t0 or self.t1 or self.steps or self.ts is not None):
            raise ValueError("Nothing would be saved. Set one of `t0`, `t1`, `ts` or `steps`.")


class SaveAt(eqx.Module):
    """What a solve saves.

    `sol.ts` and `sol.ys` hold the saves in order of time. Slots that stay unused hold `inf`.

    Args:
        t0: Whether to save the initial state.
        t1: Whether to save the last state reached.
        ts: Times to save at, sorted from `t0` to `t1`. They may repeat.
        steps: True to save after each accepted step, or `n` for every n-th.
        fn: `fn(t, y, args)` is saved in place of `y`.
        subs: A pytree of `SubSaveAt`, in place of the arguments above. `sol.ts` and `sol.ys` take
            its structure.
        dense: Whether to keep every step's interpolant, for `sol.evaluate` and `sol.derivative`.
        solver_state: Whether to keep `sol.solver_state`, for another solve to go on from.
        controller_state: Likewise.
        made_jump: Likewise.
    """

    subs: PyTree
    dense: bool = eqx.field(static=True)
    solver_state: bool = eqx.field(static=True)
    controller_state: bool = eqx.field(static=True)
    made_jump: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        t0: bool = False,
        t1: bool = False,
        ts: Any = None,
        steps: bool | int = False,
        fn: Callable[[Any, PyTree, Any], PyTree] = save_y,
        subs: PyTree = None,
        dense: bool = False,
        solver_state: bool = False,
        controller_state: bool = False,
        made_jump: bool = False,
    ):
        self.solver_state = _flag(solver_state, "solver_state")
        self.controller_state = _flag(controller_state, "controller_state")
        self.made_jump = _flag(made_jump, "made_jump")
        has_times = ts is not None and len(as_time_array(ts, "ts")) > 0
        if _flag(t0, "t0") or _flag(t1, "t1") or has_times or steps:
            if subs is not None:
                raise ValueError(
                    "`subs` cannot be combined with `t0`, `t1`, `ts` or `steps`. Move those into "
                    "a `SubSaveAt` of their own."
                )
            subs = SubSaveAt(t0=t0, t1=t1, ts=ts, steps=steps, fn=fn)
        self.subs = subs
        self.dense = _flag(dense, "dense")
        leaves = jax.tree.leaves(subs, is_leaf=is_sub)
        if not all(map(is_sub, leaves)):
            raise TypeError("`subs` must be a `SubSaveAt`, or a pytree of them.")
        if not (leaves or self.dense or solver_state or controller_state or made_jump):
            raise ValueError(
                "Nothing would be saved. Set one of `t0`, `t1`, `ts`, `steps`, `subs` or `dense`."
            )


def is_sub(node: Any) -> bool:
    return isinstance(node, SubSaveAt)


def _flag(value: Any, name: str) -> bool:
    return as_flag(value, name, "Times to save at go in `ts`.")
