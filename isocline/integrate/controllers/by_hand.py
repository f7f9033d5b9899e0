"""A controller's decisions one at a time, for a loop of the user's own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..._plumbing import all_finite, call_compiled, full_precision, require_arguments
from ...errors import RESULTS, causes
from ...errors.diagnosis import result_of
from ...nonlinear.newton import Roundoff
from ...solvers.stepper import Traits
from ...system.dtypes import as_state, time_dtype, time_rounding
from ...system.flatten import flatten_system
from ...system.system import System
from ...terms.base import ODETerm
from ..common.input_checks import fault_where, faults_of_dt0, first_fault
from ..common.time import Interval, Time
from .base import (
    AbstractAdaptiveStepSizeController,
    AbstractStepSizeController,
    BoundController,
    ErrorEstimate,
)


class StateByHand(NamedTuple):
    t0: Array
    t1: Array
    dt0: Array | None
    h_abs: Array  # that was proposed, before any stop shortened it
    history: Any
    steps: Array  # accepted


class UsableByHand(AbstractStepSizeController):
    """Diffrax's two methods, on top of the `BoundController` that a solve uses."""

    def init(
        self,
        terms: Any,
        t0: ArrayLike,
        t1: ArrayLike,
        y0: PyTree,
        dt0: ArrayLike | None,
        args: Any,
        func: Callable,
        error_order: ArrayLike | None,
    ) -> tuple[Array, StateByHand]:
        """The end of the first step from `t0` towards `t1`, and the first `controller_state`.

        `func` is `solver.func`, and `error_order` is `solver.error_order(terms)`.
        """
        require_arguments(func, "func", "terms", "t", "y", "args")
        y0 = as_state(y0, [t0, t1])
        dtype = time_dtype([t0, t1], y0)
        times = (None if t is None else jnp.asarray(t, dtype) for t in (t0, t1, dt0))
        return call_compiled(_init, self, terms, *times, y0, args, func, error_order)

    def adapt_step_size(
        self,
        t0: ArrayLike,
        t1: ArrayLike,
        y0: PyTree,
        y1_candidate: PyTree,
        args: Any,
        y_error: PyTree | None,
        error_order: ArrayLike | None,
        controller_state: StateByHand,
    ) -> tuple[Array, Array, Array, Array, StateByHand, RESULTS]:
        """Judges the step that was tried from `t0` to `t1`.

        Returns:
            Whether to keep it; the start and the end of the next step; whether the field jumps at
            that start; the next `controller_state`; and a member of `RESULTS`.
        """
        if not isinstance(controller_state, StateByHand):
            raise TypeError(
                f"`controller_state` is a `{type(controller_state).__name__}`. Pass the one that "
                "`init` or the last `adapt_step_size` returned."
            )
        y0, y1 = as_state(y0, [t0, t1]), as_state(y1_candidate, [t0, t1], "y1_candidate")
        error = None if y_error is None else as_state(y_error, [t0, t1], "y_error")
        times = (jnp.asarray(t, controller_state.t0.dtype) for t in (t0, t1))
        return call_compiled(_adapt, self, *times, y0, y1, error, error_order, controller_state)


class _Method(NamedTuple):
    """All that a controller asks of a solver."""

    order: Any
    has_error_estimate: bool = True
    traits: Traits = Traits(finest_tolerance=0)

    def error_order(self, terms: Any) -> Any:
        if self.order is None:
            raise ValueError("`error_order` is None. Pass `solver.error_order(terms)`.")
        return self.order


def _init(
    controller: UsableByHand,
    terms: Any,
    t0: Array,
    t1: Array,
    dt0: Array | None,
    y0: PyTree,
    args: Any,
    func: Callable,
    order: Any,
) -> tuple[Array, StateByHand]:
    with full_precision():
        system, y = flatten_system(ODETerm(functools.partial(func, terms)), t0, y0, args)
        interval = _interval(t0, t1)
        order = 1 if order is None and dt0 is not None else order  # it is not read then
        bound = _bound(controller, system, interval, y, dt0, order)
        h_abs, history, _ = bound.start(system, interval, y, system.field(t0, y))
    h_abs, history = lax.stop_gradient((h_abs, history))
    state = StateByHand(t0, t1, dt0, h_abs, history, jnp.int32(0))
    return _next_step(controller, state, t0)[1], state


def _adapt(
    controller: UsableByHand,
    t0: Array,
    t1: Array,
    y0: PyTree,
    y1: PyTree,
    error: PyTree | None,
    order: Any,
    state: StateByHand,
) -> tuple[Array, Array, Array, Array, StateByHand, RESULTS]:
    at_rest = ODETerm(lambda t, y, args: jax.tree.map(jnp.zeros_like, y))
    system, y = flatten_system(at_rest, t0, jax.tree.map(_as_wide_as, y0, y1), None)
    interval, flatten = _interval(state.t0, state.t1), system.layout.flatten
    bound = _bound(controller, system, interval, y, state.dt0, order)
    if error is None and bound.is_adaptive:
        raise ValueError(
            "`y_error` is None, but a `PIDController` needs an estimate. Use a solver such as "
            "`Tsit5()`, or wrap yours in `HalfSolver`."
        )
    error = flatten(error) if bound.is_adaptive else None
    is_usable = all_finite(flatten(y1) if error is None else flatten(y1) + error)
    # Rounding must not lift a step of `dtmin` above that.
    tried = jnp.abs(t1 - t0)
    tried = jnp.where(jnp.abs(tried - state.h_abs) <= time_rounding(t1), state.h_abs, tried)
    estimate = ErrorEstimate(tried, y, flatten(y1), error, is_usable, None, Roundoff())
    keep, h_abs, history, cause, _ = lax.stop_gradient(
        bound.adapt_step_size(lax.stop_gradient(estimate), state.history)
    )
    state = state._replace(h_abs=h_abs, history=history, steps=state.steps + keep.astype(jnp.int32))
    start, end, made_jump = _next_step(controller, state, jnp.where(keep, t1, t0))

    is_spoilt = ~is_usable & ((end == start) | (not bound.is_adaptive))
    faults = [
        *bound.faults(interval),
        *faults_of_dt0(interval, state.dt0),
        fault_where(causes.NONFINITE_STEP, is_spoilt, t0),
        fault_where(cause, jnp.not_equal(cause, causes.NONE), t0),
        fault_where(causes.STEP_VANISHED, (end == start) & bound.is_adaptive, t0),
    ]
    return keep, start, end, made_jump, state, result_of(first_fault(faults, t0.dtype).cause)


def _as_wide_as(x: Array, other: Array) -> Array:
    """A real state becomes complex in its first step, if the field is."""
    return x.astype(other.dtype)


def _interval(t0: Array, t1: Array) -> Interval:
    start, end = (Time.of(t, t0.dtype) for t in (t0, t1))
    return Interval.between(start, end, float(jnp.finfo(t0.dtype).eps))


def _layers(controller: Any) -> list:
    """It, and each controller inside it. The last sizes the steps."""
    inner = getattr(controller, "controller", None)
    return [controller, *([] if inner is None else _layers(inner))]


def _bound(
    controller: Any, system: System, interval: Interval, y: Array, dt0: Array | None, order: Any
) -> BoundController:
    sizing = _layers(controller)[-1].as_arrays(interval.direction.dtype)
    return sizing.bind(system, _Method(order), interval, y, dt0)


def _next_step(controller: Any, state: StateByHand, t: Array) -> tuple[Array, Array, Array]:
    """Its start and end once the solve has reached `t`, and whether it begins at a jump.

    A solver evaluates the field at both ends of a step, so those keep just clear of a jump.
    """
    layers, direction = _layers(controller), _interval(state.t0, state.t1).direction

    def along(*arrays: Any) -> Array:
        given = [direction * jnp.asarray(ts, t.dtype) for ts in arrays if ts is not None]
        return jnp.concatenate([jnp.zeros(0, t.dtype), *given])

    def clearance(times: Array) -> Array:
        blur = jnp.where(jnp.isfinite(times), time_rounding(lax.stop_gradient(times)), 0)
        return jnp.maximum(blur, float(jnp.finfo(jnp.float32).tiny))

    start, jumps = direction * t, along(*(getattr(own, "jump_ts", None) for own in layers))
    before, after = jumps - clearance(jumps), jumps + clearance(jumps)
    is_here = (before <= start) & (start < after)
    start = jnp.max(jnp.where(is_here, after, start), initial=-jnp.inf) if jumps.size else start
    steps = along(*(getattr(own, "step_ts", None) for own in layers), *layers[-1].given_times())
    stops = jnp.concatenate([steps, before])
    stop = jnp.min(jnp.where(stops > start, stops, jnp.inf), initial=jnp.inf)
    end = start + state.h_abs
    if not isinstance(layers[-1], AbstractAdaptiveStepSizeController):
        # Fixed steps end at `t1`, with no sliver left by the rounding of their sum.
        stop = jnp.minimum(stop, direction * state.t1)
        largest = jnp.maximum(jnp.abs(state.t0), jnp.abs(start))
        drift = (1 + state.steps).astype(t.dtype) * time_rounding(largest)
        end = jnp.where(stop - end <= jnp.minimum(drift, state.h_abs / 16), stop, end)
    return direction * start, direction * jnp.minimum(end, stop), jnp.any(is_here)
