"""The stepping loop: attempt, accept or reject, save."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import any_member, select, this_member, vary_like, when
from ..errors import causes
from ..solvers.base import AbstractSolver, Attempt, Interior, Work
from ..solvers.interpolant import Interpolant
from ..solvers.system import System
from .controllers.base import Control, Trial, Verdict
from .recorders import Piece, Recorder, Step
from .time import Interval, Time

RUNNING = -1  # a status; any other is a cause

# A step has vanished when it is this many roundings of the time. Compensation gives even a
# float32 time about the resolution of a float64.
_VANISHING_ROUNDINGS = 16
_DOUBLE_EPS = 2.0**-52
# A step is stretched to a stop that it misses by rounding alone, and never by more than this share.
_STRETCH_ULPS = 4
_MOST_STRETCH = 1 / 16


class Problem(eqx.Module):
    """All that stays fixed during a solve."""

    system: System
    solver: AbstractSolver
    control: Control
    interval: Interval
    recorders: PyTree
    max_steps: int = eqx.field(static=True)


class Position(NamedTuple):
    """Where the solve stands after its last accepted step."""

    t: Time
    y: Array
    dropped: Array  # what rounding has so far kept out of `y`
    stepper: Any


class Progress(NamedTuple):
    position: Position
    length: Array  # proposed for the next attempt
    controller: Any
    status: Array
    attempts: Array
    accepted: Array
    work: Work


def integrate(problem: Problem, progress: Progress, buffers: PyTree) -> tuple[Progress, PyTree]:
    """Steps until the solve ends or fails; under `vmap`, until every member has."""
    return lax.while_loop(
        lambda carry: any_member(carry[0].status == RUNNING),
        lambda carry: _advance(problem, *carry),
        vary_like((progress, buffers), progress.position.y),
    )


def _advance(problem: Problem, progress: Progress, buffers: PyTree) -> tuple[Progress, PyTree]:
    running = this_member(progress.status == RUNNING)
    here = progress.position

    h, end, is_last = plan_step(problem, progress, running)
    attempt = problem.solver.attempt(problem.system, here.t.value, h, here.y, here.stepper)
    there = _move(here, attempt, end)
    interior = _interior(problem, buffers, here, h, end, attempt, running)

    trial = _trial(problem, here, there, h, attempt, interior)
    verdict = problem.control.judge(trial, progress.controller)
    accept = running & verdict.accept

    piece = Piece(here.t, h, Interpolant(here.y, there.y, attempt.increment, interior.bends))
    step = Step(piece, end, accept, progress.accepted)
    buffers = map_recorders(lambda recorder, own: recorder.record(own, step), problem, buffers)

    work = attempt.work._replace(evaluations=attempt.work.evaluations + interior.evaluations)
    advanced = Progress(
        position=select(accept, there, here._replace(stepper=attempt.state_if_rejected)),
        length=lax.stop_gradient(verdict.length),
        controller=verdict.state,
        status=_status(problem, progress, attempt, trial, verdict, is_last),
        attempts=progress.attempts + 1,
        accepted=progress.accepted + accept.astype(jnp.int32),
        work=jax.tree.map(jnp.add, progress.work, work),
    )
    return select(running, advanced, progress), buffers


def map_recorders(function: Any, problem: Problem, *buffers: PyTree) -> PyTree:
    return jax.tree.map(
        function, problem.recorders, *buffers, is_leaf=lambda node: isinstance(node, Recorder)
    )


def plan_step(problem: Problem, progress: Progress, running: Array) -> tuple[Array, Time, Array]:
    """The signed step to attempt, the time at which it ends, and whether it is the last."""
    interval, t, length = problem.interval, progress.position.t, progress.length
    stop, is_end = problem.control.next_stop(progress.controller, interval.end)
    largest_time = jnp.maximum(jnp.abs(interval.start.value), jnp.abs(stop.value))
    remaining = interval.distance(t, stop)
    rounding = _STRETCH_ULPS * interval.eps * largest_time
    lands = (length >= remaining - rounding) & (length >= remaining * (1 - _MOST_STRETCH))
    h = jnp.where(lands, stop.since(t), interval.direction * length)
    h = jnp.where(running, h, 0)
    return h, select(lands, stop, t.plus(h)), lands & is_end


def _move(here: Position, attempt: Attempt, end: Time) -> Position:
    """Adds the increment with compensation, so that those below the spacing of `y` add up."""
    addend = attempt.increment + here.dropped
    y = here.y + addend
    return Position(end, y, lax.stop_gradient(addend - (y - here.y)), attempt.state_if_accepted)


def _interior(
    problem: Problem,
    buffers: PyTree,
    here: Position,
    h: Array,
    end: Time,
    attempt: Attempt,
    running: Array,
) -> Interior:
    """The inside of the step if a recorder would look there, and zeros if not."""
    unseen = Interior(straight(problem.solver, here.y), jnp.int32(0))
    wishes = jax.tree.leaves(map_recorders(lambda r, b: r.interpolates(b, end), problem, buffers))
    if not wishes:
        return unseen

    def compute() -> Interior:
        return problem.solver.interior(problem.system, here.t.value, h, here.y, attempt)

    return when(running & jnp.any(jnp.array(wishes)), compute, unseen, here.y)


def straight(solver: AbstractSolver, y: Array) -> Array:
    """The bends of a straight line."""
    return jnp.zeros((solver.interpolant_degree - 1, y.size), y.dtype)


def _trial(
    problem: Problem, here: Position, there: Position, h: Array, attempt: Attempt, inside: Interior
) -> Trial:
    # One sum is non-finite if any of these is. Every stage enters the first bend.
    parts = [*inside.bends[:1], attempt.error if problem.control.adaptive else None]
    finite = jnp.isfinite(sum((part for part in parts if part is not None), there.y))
    usable = jnp.all(finite) & (attempt.trouble == causes.NONE)
    return lax.stop_gradient(Trial(jnp.abs(h), here.y, there.y, attempt.error, usable))


def _status(
    problem: Problem,
    progress: Progress,
    attempt: Attempt,
    trial: Trial,
    verdict: Verdict,
    is_last: Array,
) -> Array:
    """Whether the solve goes on after this attempt, and if not, why."""
    if problem.control.adaptive:
        shortest = _shortest_step(problem, progress.position)
        has_vanished = (verdict.length < shortest) & (verdict.length < trial.length)
        cause = jnp.where(has_vanished, causes.STEP_VANISHED, verdict.cause)
    else:
        cause = jnp.where(trial.usable, verdict.cause, causes.NONFINITE_STEP)
    # If no shorter step can be tried, what spoilt the last attempt is the cause.
    trouble = jnp.where(attempt.trouble == causes.NONE, causes.NONFINITE_STEP, attempt.trouble)
    cause = jnp.where((cause != causes.NONE) & ~trial.usable, trouble, cause)

    status = jnp.where(progress.attempts + 1 >= problem.max_steps, causes.STEP_LIMIT, RUNNING)
    status = jnp.where(cause != causes.NONE, cause, status)
    return jnp.where(verdict.accept & is_last, causes.NONE, status)


def _shortest_step(problem: Problem, position: Position) -> Array:
    time = jnp.abs(position.t.value)
    elapsed = problem.interval.distance(problem.interval.start, position.t)
    resolution = jnp.maximum(
        float(jnp.finfo(time.dtype).eps) ** 2 * time, _DOUBLE_EPS * jnp.minimum(time, elapsed)
    )
    # Below this a step times a coefficient may be flushed to zero.
    limits = jnp.finfo(position.y.dtype)
    return jnp.maximum(_VANISHING_ROUNDINGS * resolution, float(limits.tiny / limits.eps))
