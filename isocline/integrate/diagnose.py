"""After a failure: which component is to blame, and whether the problem looks stiff.

None of this runs when the solve succeeds, so the loop itself need not keep track.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import all_finite, cond_any, pseudo_random_like, repeat, select
from ..errors import causes
from ..errors.diagnosis import Diagnosis, labels_of, result_of
from ..linalg.core.matrices import entry
from ..linalg.sparse.iterations import power_iteration
from ..linalg.sparse.matrix import Sparse
from ..system.jacobian import linearise
from ..system.sparsity_check import missed_row
from ..system.system import SparseForm
from .common.input_checks import Fault, fault_where, first_fault
from .loop.problem import Problem
from .loop.state import LoopState
from .loop.step import next_step

# Where along the failed step, as multiples of it, to look for a non-finite field.
_PROBES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 5, 10)
_PROBE_ULPS = 4
_POWER_ITERATIONS = 8  # to settle, and then again to measure
# Stiff: steps near the stability limit, each of which hardly changes the solution.
_NEAR_STABILITY_LIMIT = 0.4
_SMALL_CHANGE = 0.05
# Collapsing: the last step is this much shorter than the mean.
_COLLAPSE = 1e-3


def diagnose(problem: Problem, end: LoopState, y0: Array, args: Any, fault: Fault) -> Diagnosis:
    """The cause of the outcome, given any `fault` that was found in the input."""
    parameters = parameters_in(args)
    problem, end, y0, parameters, fault = lax.stop_gradient((problem, end, y0, parameters, fault))
    layout = problem.system.layout
    dtype = end.step_state.t.value.dtype

    # The step that would come next. If the field failed at the start, there is no sound one.
    h = jnp.where(end.attempts > 0, next_step(problem, end, jnp.array(True))[0], 0)

    def blame_args() -> Fault:
        return first_fault([*_args_faults(parameters, layout.entries), fault], dtype)

    def investigate() -> Fault:
        found = _investigate(problem, end, h, y0)
        return Fault(found.cause, layout.entry(found.entry), found.value.astype(dtype))

    never_began = (end.status == causes.NONFINITE_STEP) & (end.attempts == 0)
    fault = cond_any(never_began, blame_args, fault, (y0, parameters))
    is_explained = fault.cause != causes.NONE
    found = cond_any(
        (end.status != causes.NONE) & ~is_explained, investigate, fault, (y0, parameters)
    )
    return Diagnosis(
        # Investigating narrows the cause but not the code, so a program that asks for the code
        # alone does not even compile the investigation.
        result=result_of(jnp.where(is_explained, fault.cause, end.status)),
        cause=found.cause,
        time=end.step_state.t.value,
        step=jnp.abs(h),
        index=found.entry,
        value=found.value,
        labels=labels_of(layout.unflatten(y0)) + labels_of(parameters),
    )


def parameters_in(args: Any) -> Any:
    """The leaves that a failure can be blamed on."""
    return eqx.filter(args, lambda leaf: eqx.is_inexact_array(leaf) or type(leaf) is float)


def _args_faults(parameters: Any, first_index: int) -> list[Fault]:
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(parameters)]
    if not sum(leaf.size for leaf in leaves):
        return []
    # Keep only what is non-finite, so that leaves of any type can be joined.
    flags = [jnp.where(jnp.isfinite(x), 0, x.real + x.imag).astype(jnp.float32) for x in leaves]
    values = jnp.concatenate(flags)
    # An infinite parameter may be meant, as a threshold that is never reached; NaN never is.
    index = jnp.argmax(jnp.abs(values)).astype(jnp.int32)  # of the first NaN, if there is one
    cause = jnp.where(all_finite(values), causes.NONE, causes.NONFINITE_ARGS)
    return [Fault(cause, first_index + index, entry(values, index))]


def _investigate(problem: Problem, end: LoopState, h: Array, y0: Array) -> Fault:
    t, y = end.step_state.t.value, end.step_state.y
    slope, culprit = _probe_field(problem, t, h, y)
    size = jnp.maximum(jnp.abs(y), jnp.abs(y0))
    floor = 1e-6 * jnp.where(jnp.any(size > 0), jnp.max(size), 1)
    fastest = jnp.argmax(jnp.abs(slope) / (jnp.abs(y0) + floor)).astype(jnp.int32)
    found = Fault(end.status, fastest, entry(y, fastest))

    found = select((end.status == causes.NONFINITE_STEP) & (culprit.cause != 0), culprit, found)

    if isinstance(problem.system.implicit.jacobian_form, SparseForm):
        found = select(end.status == causes.WRONG_PATTERN, _misfit(problem, end, h, slope), found)

    if problem.events.has_effects:
        spoilt = fault_where(causes.NONFINITE_EFFECT, ~jnp.isfinite(y), y)
        found = select(end.status == causes.NONFINITE_EFFECT, spoilt, found)

    at_limit = end.status == causes.STEP_LIMIT
    if not problem.controller.is_adaptive:
        return found._replace(cause=jnp.where(at_limit, causes.STEP_LIMIT_FIXED, found.cause))

    tightest = jnp.argmax(problem.controller.too_tight(y)).astype(jnp.int32)
    found = select(
        end.status == causes.TOO_TIGHT, Fault(end.status, tightest, entry(y, tightest)), found
    )

    h_abs = jnp.abs(h)
    elapsed = problem.interval.distance(problem.interval.start, end.step_state.t)
    collapsing = h_abs * end.accepted.astype(h_abs.dtype) < _COLLAPSE * elapsed
    found = found._replace(
        cause=jnp.where(at_limit & collapsing, causes.STEP_LIMIT_COLLAPSING, found.cause)
    )

    own = problem.solver.cause_at_step_limit(end.step_state.solver_state)
    found = found._replace(cause=jnp.where(at_limit & (own != causes.STEP_LIMIT), own, found.cause))

    limit = problem.solver.stability_limit
    if limit is None:
        return found
    rate, component = _fastest_mode(problem, t, y, slope, jnp.abs(y) + floor)
    h_abs = h_abs.astype(y.dtype)
    stiff = (h_abs * rate > _NEAR_STABILITY_LIMIT * limit) & (
        h_abs * jnp.max(jnp.abs(slope)) < _SMALL_CHANGE * jnp.max(size)
    )
    return select(
        at_limit & stiff, Fault(jnp.asarray(causes.STEP_LIMIT_STIFF), component, rate), found
    )


def _misfit(problem: Problem, end: LoopState, h: Array, slope: Array) -> Fault:
    """A row that contradicts the pattern, at either end of the step's tangent."""
    system, t, y = problem.system.implicit, end.step_state.t.value, end.step_state.y
    whole = jnp.where(jnp.isfinite(problem.interval.length), problem.interval.length, 1)

    def missed(share: Array) -> Array:
        time, state = t + share * h, y + (share * h).astype(y.dtype) * slope
        # The step may have shrunk since, so take one over which any entry would matter.
        point = system, time, whole, state, jnp.zeros_like(y)
        jacobian = linearise(*point).jacobian
        assert isinstance(jacobian, Sparse)
        return missed_row(*point, jacobian)

    at_start, at_end = lax.map(missed, jnp.arange(2, dtype=t.dtype))
    row = jnp.where(at_start >= 0, at_start, at_end)
    return Fault(jnp.where(row >= 0, causes.WRONG_ROW, end.status), row, entry(y, row))


def _probe_field(problem: Problem, t: Array, h: Array, y: Array) -> tuple[Array, Fault]:
    """The slope, and the first component in which it turns non-finite along the failed step.

    Within the step itself NaN spreads from stage to stage, and ends up in innocent components. The
    first probe gives the slope, so that the program holds one copy of the field.
    """
    probes = jnp.asarray(np.array(_PROBES), t.dtype)
    ends = problem.interval.start.value, problem.interval.end.value
    limits = jnp.minimum(*ends), jnp.maximum(*ends)

    def moved(x: Array, change: Array) -> Array:
        # A vanished step is below the spacing of floats, and would not move at all.
        least = _PROBE_ULPS * jnp.finfo(x.dtype).eps * jnp.abs(x)
        return x + jnp.where(jnp.abs(change) > 0, change + jnp.sign(change) * least, 0)

    def probe(i: Array, carry: tuple[Array, Fault]) -> tuple[Array, Fault]:
        (slope, found), step = carry, probes[i] * h
        time = jnp.clip(moved(t, step), *limits)
        value = problem.system.field(time, moved(y, step.astype(y.dtype) * slope))
        fault = fault_where(causes.NONFINITE_FIELD, ~jnp.isfinite(value), value)
        return select(i == 0, value, slope), select(found.cause == causes.NONE, fault, found)

    nothing = Fault(jnp.asarray(causes.NONE), jnp.int32(0), jnp.zeros((), y.dtype))
    return repeat(0, len(_PROBES), probe, (jnp.zeros_like(y), nothing), y)


def _fastest_mode(
    problem: Problem, t: Array, y: Array, slope: Array, scale: Array
) -> tuple[Array, Array]:
    """The Jacobian's spectral radius and where its mode is largest, by power iteration.

    Products with the Jacobian are difference quotients, as in Sommeijer, Shampine & Verwer (1998),
    RKC, J. Comput. Appl. Math. 88, 315-326, so the field needs no derivative rule.
    """
    nudge = float(jnp.finfo(y.dtype).eps) ** 0.5 * scale

    def along(mode: Array) -> Array:
        return (problem.system.field(t, y + nudge * mode) - slope) / nudge

    def iterate(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        return power_iteration(along, lambda x, _: jnp.max(jnp.abs(x)), last[0], _POWER_ITERATIONS)

    mode, rate = repeat(0, 2, iterate, (pseudo_random_like(y), jnp.zeros((), y.dtype)), y)
    return rate, jnp.argmax(jnp.abs(mode)).astype(jnp.int32)
