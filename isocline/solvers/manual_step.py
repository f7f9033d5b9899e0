"""Single steps, for a loop of the user's own."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import all_finite, call_compiled, full_precision, require_real
from ..errors import causes
from ..errors.diagnosis import result_of
from ..system.consistent_init import consistent, slope_at
from ..system.dtypes import as_state, exact_parts, time_dtype
from ..system.layout import Layout
from ..system.system import System
from ..terms.drivers import driven_terms
from ..terms.multi import summed
from .interpolant import Interpolant
from .setup import assemble, prepared_term, with_newton
from .stepper import Stepper, StepSpan
from .warm_start import SolverState, require_resumable, resumed


class _Call(NamedTuple):
    """The arguments, with numbers as arrays so that new values do not recompile."""

    solver: Stepper
    term: Any
    span: StepSpan
    y0: PyTree
    args: Any

    @classmethod
    def of(cls, solver: Stepper, terms: Any, t0: Any, t1: Any, y0: PyTree, args: Any) -> "_Call":
        for name, time in ("t0", t0), ("t1", t1):
            if eqx.is_array(time):
                require_real(time, name)
        y0 = as_state(y0, [t0, t1])
        dtype = time_dtype([t0, t1], y0)
        first, last = exact_parts(t0), exact_parts(t1)
        t0, t1 = (jnp.asarray(t, dtype) if eqx.is_array(t) else t for t in (t0, t1))
        h = (last[0] - first[0]) + (last[1] - first[1]) if first and last else t1 - t0
        start, offset, h, end = (jnp.asarray(x, dtype) for x in (t0, 0, h, t1))
        if h.ndim:
            raise ValueError(f"`t0` and `t1` must be scalars, but have shape {h.shape}.")
        span = StepSpan(start, offset, h, end, jnp.array(True))
        solver.splitting.checked(terms)
        return cls(solver, terms, span, y0, args)


class _Start(NamedTuple):
    system: System
    solver: Stepper
    given: Array  # the flat state
    y: Array  # the same, on the constraints
    state: Any
    cause: Array

    @classmethod
    def of(cls, call: _Call) -> "_Start":
        t, h = call.span.start, lax.stop_gradient(call.span.h)
        system, solver, given = _assembled(call)
        system = with_newton(system, solver, None, given)
        y, cause = consistent(system, t, h, given)
        state = solver.start(system, t, y, slope_at(system, t, h, y))
        return cls(system, solver, given, y, state, cause)


def _assembled(call: _Call) -> tuple[System, Stepper, Array]:
    t = call.span.start
    term, _ = prepared_term(call.term, call.solver, t, is_adaptive=False)
    return assemble(term, call.solver, t, call.y0, call.args, False)


def _traced(call: _Call, *_: Any) -> System:
    return _assembled(call)[0]


def init(solver: Stepper, *arguments: Any) -> SolverState:
    return call_compiled(_init, _Call.of(solver, *arguments), trace=_traced)


def _init(call: _Call) -> SolverState:
    with full_precision():
        start, span = _Start.of(call), call.span
    return SolverState.of(
        start.solver.history, start.state, span.start, start.y, jnp.zeros_like(span.h)
    )


def step(solver: Stepper, *arguments: Any) -> tuple:
    *arguments, solver_state, made_jump = arguments  # pyright: ignore[reportAssignmentType]
    require_resumable(solver_state, made_jump)
    made_jump = jnp.asarray(False if made_jump is None else made_jump)
    call = _Call.of(solver, *arguments)
    return call_compiled(_step, call, solver_state, made_jump, trace=_traced)


def _step(call: _Call, earlier: SolverState | None, made_jump: Array) -> tuple:
    span, heading = call.span, jnp.sign(call.span.h)
    with full_precision():
        system, solver, given, y, state, cause = _Start.of(call)
        if earlier is not None:
            state = resumed(solver.history, state, earlier, span.start, given, heading, made_jump)
        outside = causes.NONE
        if (controls := system.controls) is not None:
            inner = [span.at(i / solver.traits.pieces) for i in range(1, solver.traits.pieces)]
            moments, outside = controls.moments_between([span.start, *inner, span.end], y.dtype)
            span = span._replace(moments=moments)
        result = solver.attempt(system, span, y, state)
        cause = jnp.where(cause == causes.NONE, outside, cause)
        dense_coeffs, _ = solver.dense_output(system, span, y, result)

    # A stepper does not promise an outcome for a step of size zero.
    increment, dense_coeffs, error, failure = jax.tree.map(
        lambda x: jnp.where(span.h == 0, jnp.zeros_like(x), x),
        (result.increment, dense_coeffs, result.error, jnp.asarray(result.failure, np.int32)),
    )
    y1, unflatten = y + increment, system.layout.unflatten
    failure = jnp.where(all_finite(y1) | (failure != causes.NONE), failure, causes.NONFINITE_STEP)
    return (
        unflatten(y1),
        None if error is None else unflatten(error),
        {
            "y0": unflatten(y),
            "y1": unflatten(y1),
            "curve": Interpolant(y, y1, increment, dense_coeffs),
        },
        SolverState.of(solver.history, result.state_if_accepted, span.end, y1, heading),
        result_of(jnp.where(cause == causes.NONE, failure, cause)),
    )


def func(solver: Stepper, terms: Any, t: Any, y: PyTree, args: Any) -> PyTree:
    entries = Layout.of(jax.tree.map(jnp.asarray, y)).entries
    term = solver.splitting.checked(terms)
    return (term if driven_terms(term) else summed(term, entries)).vf(t, y, args)
