"""After a failure: which component is to blame, and whether the problem looks stiff.

None of this runs when the solve succeeds, so the loop itself need not keep track.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import all_finite, cond_any, epsilon, pseudo_random_like, repeat, select
from ..errors import causes
from ..errors.diagnosis import Diagnosis, labels_of, result_of
from ..linalg.core.matrices import entry
from ..linalg.sparse.iterations import power_iteration
from ..linalg.sparse.matrix import Sparse
from ..solvers.stepper import within
from ..system.consistent_init import ConsistencyEquations
from ..system.field_jumps import find_jump
from ..system.jacobian import linearise
from ..system.mass import Mass
from ..system.sparsity_check import missed_row
from ..system.system import SparseForm
from .common.input_checks import Fault, fault_where, first_fault
from .common.tstops import limits_before
from .loop.problem import Problem
from .loop.state import LoopState
from .loop.step import next_step, one_sided_time

# Where along the failed step, as multiples of it, to look for a non-finite field.
_PROBES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 5, 10)
_PROBE_ULPS = 4
_NO_SHORTER_STEP = causes.STEP_VANISHED, causes.DT_MIN, causes.NEWTON_FAILED, causes.SINGULAR
_POWER_ITERATIONS = 8  # to settle, and then again to measure
# Stiff: steps near the stability limit, each of which hardly changes the solution.
_NEAR_STABILITY_LIMIT = 0.4
_SMALL_CHANGE = 0.05
# Collapsing: the last step is this much shorter than the mean.
_COLLAPSE = 1e-3
# A jump is looked for this many steps away if they have collapsed, and if not; and this many ulps.
_STEPS_TO_JUMP, _ULPS_TO_JUMP = (256, 16), 2**12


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

    if (is_algebraic := problem.system.mass.is_algebraic) is not None:
        is_guess = ~all_finite(slope) & (end.accepted == 0) & jnp.any(is_algebraic)
        culprit = culprit._replace(cause=jnp.where(is_guess, causes.NONFINITE_GUESS, culprit.cause))
    found = select((end.status == causes.NONFINITE_STEP) & (culprit.cause != 0), culprit, found)

    if (controls := problem.system.controls) is not None:
        value = controls.product(t, y, 1 + controls.at_rest(y))
        spoilt = fault_where(causes.NONFINITE_DIFFUSION, ~jnp.isfinite(value), value)
        is_to_blame = (end.status == causes.NONFINITE_STEP) & (spoilt.cause != causes.NONE)
        found = select(is_to_blame & all_finite(slope), spoilt, found)
        is_plain = (found.cause == causes.NONFINITE_STEP) & controls.is_stochastic
        found = found._replace(cause=jnp.where(is_plain, causes.NONFINITE_NOISY_STEP, found.cause))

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

    if controls is not None:  # what follows reads the steps as those of a smooth solution
        return found

    h_abs = jnp.abs(h)
    elapsed = problem.interval.distance(problem.interval.start, end.step_state.t)
    collapsing = h_abs * end.accepted.astype(h_abs.dtype) < _COLLAPSE * elapsed
    found = found._replace(
        cause=jnp.where(at_limit & collapsing, causes.STEP_LIMIT_COLLAPSING, found.cause)
    )

    is_stuck = (at_limit & collapsing) | _is_any(end.status, *_NO_SHORTER_STEP)
    line = y, slope
    if problem.system.has_mass:
        singular, line = _singular_constraint(problem, end, y0, slope, size + floor)
        is_spoilt = (end.status == causes.NONFINITE_STEP) & (end.accepted > 0)
        is_singular = (singular.cause != causes.NONE) & (is_stuck | is_spoilt)
        found, is_stuck = select(is_singular, singular, found), is_stuck | is_singular

    is_at_jump = jnp.array(False)
    if problem.system.field.has_branches:
        reach = h * jnp.where(is_stuck, *_STEPS_TO_JUMP).astype(h.dtype)
        jump = _jump_near(problem, end, reach, *line)
        is_at_jump = (jump.cause != causes.NONE) & is_stuck
        found = select((jump.cause != causes.NONE) & (is_stuck | at_limit), jump, found)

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
    stiffness = Fault(jnp.asarray(causes.STEP_LIMIT_STIFF), component, rate)
    return select(at_limit & stiff & ~is_at_jump, stiffness, found)


def _is_any(status: Array, *others: Any) -> Array:
    return jnp.any(status == np.array(others))


def _singular_constraint(
    problem: Problem, end: LoopState, y0: Array, slope: Array, sizes: Array
) -> tuple[Fault, tuple[Array, Array]]:
    """Whether a DAE broke down; and a sound state and slope, to look for a jump that did it."""
    system, t, y = problem.system, one_sided_time(problem, end.step_state), end.step_state.y
    assert isinstance(system.mass, Mass)
    equations = ConsistencyEquations(system, t, problem.interval.probe, system.mass.matvec(y))
    weakness, distance = equations.breakdown(y, sizes)
    signs, is_lost = jnp.maximum(weakness, distance), jnp.max(distance) > 1
    component = jnp.argmax(signs).astype(jnp.int32)
    cause = jnp.where(jnp.max(signs) > 1, causes.SINGULAR_CONSTRAINT, causes.NONE)
    state = jnp.where(is_lost & system.mass.is_algebraic_variable, y0, y)
    slope = jnp.where(is_lost, 0, system.mass.differential_rows(slope))
    return Fault(cause, component, entry(y, component)), (state, slope)


def _jump_near(problem: Problem, end: LoopState, reach: Array, y: Array, slope: Array) -> Fault:
    """One that is not in `jump_ts`, on the tangent within a time `reach` of the end."""
    system, t = problem.system, end.step_state.t.value
    limits = limits_before(problem.tstops, end.step_state.tstop)
    dt, dy = _at_least(reach, t, _ULPS_TO_JUMP), reach.astype(y.dtype) * slope
    dy = _at_least(dy, y, _ULPS_TO_JUMP)

    def values(share: Array) -> Array:
        time = within(limits, _inside(problem, t + share.astype(t.dtype) * dt))
        return (system.given_field or system.field)(time, y + share * dy)

    is_found, component, size = find_jump(values, y)
    return Fault(jnp.where(is_found, causes.FIELD_JUMPS, causes.NONE), component, size)


def _at_least(change: Array, x: Array, ulps: int) -> Array:
    """A vanished step is below the spacing of floats, and would not move `x` at all."""
    least = ulps * epsilon(x) * jnp.abs(x)
    return jnp.where(jnp.abs(change) > 0, change + jnp.sign(change) * least, 0)


def _inside(problem: Problem, t: Array) -> Array:
    ends = problem.interval.start.value, problem.interval.end.value
    return jnp.clip(t, jnp.minimum(*ends), jnp.maximum(*ends))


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
    system, probes = problem.system, jnp.asarray(np.array(_PROBES), t.dtype)

    def probe(i: Array, carry: tuple[Array, Fault]) -> tuple[Array, Fault]:
        (slope, found), step = carry, probes[i] * h
        time = _inside(problem, t + _at_least(step, t, _PROBE_ULPS))
        state = y + _at_least(step.astype(y.dtype) * slope, y, _PROBE_ULPS)
        value = system.field(time, state)
        # The row operations of a mass matrix spread NaN too.
        own = value if system.given_field is None else system.given_field(time, state)
        fault = fault_where(causes.NONFINITE_FIELD, ~jnp.isfinite(own), own)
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
    nudge = epsilon(y, 0.5) * scale

    def along(mode: Array) -> Array:
        return (problem.system.field(t, y + nudge * mode) - slope) / nudge

    def iterate(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        return power_iteration(along, lambda x, _: jnp.max(jnp.abs(x)), last[0], _POWER_ITERATIONS)

    mode, rate = repeat(0, 2, iterate, (pseudo_random_like(y), jnp.zeros((), y.dtype)), y)
    return rate, jnp.argmax(jnp.abs(mode)).astype(jnp.int32)
