"""The stepping loop: attempt, accept or reject, save."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import any_member, select, this_member, vary_like, when
from ..errors import causes
from ..solvers.base import AbstractSolver, Attempt, Interior, Span, Work
from ..solvers.interpolant import Interpolant
from ..solvers.mass import Noise
from ..solvers.system import System
from .controllers.base import Control, Trial, Verdict
from .nonnegative import at_least_zero, lifted
from .recorders import Piece, Recorder, Recording, Step
from .time import Interval, Time

RUNNING = -1  # a status; any other is a cause

# A step has vanished when it is this many roundings of the compensated time, or this share of it.
# To cross a jump in the field under a small `atol`, it may have to be below the spacing of floats.
_VANISHING_ROUNDINGS = 16
_VANISHING_SHARE = 2.0**-56
# The field sees the time blurred by this many roundings, and by enough to span a step.
_BLUR_ULPS, _LEAST_BLUR = 2, 2.0**-42
# A step is stretched to a stop that it misses by rounding alone, and never by more than this share.
_STRETCH_ULPS = 4
_MOST_STRETCH = 1 / 16


class Problem(eqx.Module):
    """All that stays fixed during a solve."""

    system: System
    solver: AbstractSolver
    control: Control
    interval: Interval
    recorders: list[Recorder]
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


class Stride(NamedTuple):
    """All that an attempt gives, whether or not it is then accepted."""

    step: Step
    there: Position
    attempt: Attempt
    work: Work
    is_last: Array


def is_running(progress: Progress) -> Array:
    return progress.status == RUNNING


def integrate(
    problem: Problem, progress: Progress, recordings: list[Recording]
) -> tuple[Progress, list[Recording]]:
    """Steps until the solve ends or fails; under `vmap`, until every member has."""
    return lax.while_loop(
        lambda carry: any_member(is_running(carry[0])),
        lambda carry: advance(problem, *carry)[:2],
        vary_like((progress, recordings), progress.position.y),
    )


def advance(
    problem: Problem, progress: Progress, recordings: list[Recording]
) -> tuple[Progress, list[Recording], Array]:
    """One turn of the loop, and the length of the step that it attempted."""
    running = this_member(is_running(progress))
    here, index = progress.position, progress.accepted
    recorders = list(zip(problem.recorders, recordings))

    def is_looked_into(end: Time) -> list[Array]:
        return [r.is_due(own.filled, end, index) for r, own in recorders if r.interpolates]

    stride = take_stride(problem, progress, running, is_looked_into)
    trial = _trial(problem, stride, progress.length)
    verdict = problem.control.judge(trial, progress.controller)
    if problem.control.adaptive:
        length = problem.solver.next_length(
            stride.attempt, verdict.accept, trial.length, verdict.length
        )
        verdict = verdict._replace(length=length)
    accept = running & verdict.accept
    recordings = [r.record(own, stride.step, index, accept) for r, own in recorders]

    stay = here._replace(stepper=stride.attempt.state_if_rejected)
    advanced = Progress(
        position=select(accept, stride.there, stay),
        length=lax.stop_gradient(verdict.length),
        controller=lax.stop_gradient(verdict.state),
        status=_status(problem, progress, stride, trial, verdict),
        attempts=progress.attempts + 1,
        accepted=index + accept.astype(jnp.int32),
        work=jax.tree.map(jnp.add, progress.work, stride.work),
    )
    return (
        select(running, advanced, progress),
        recordings,
        lax.stop_gradient(jnp.abs(stride.step.piece.h)),
    )


def take_stride(
    problem: Problem,
    progress: Progress,
    running: Array,
    is_looked_into: Callable[[Time], list[Array]],
) -> Stride:
    """Attempts the next step. Its interior is worked out only if a recorder would look there."""
    system, solver, here = problem.system, problem.solver, progress.position
    h, end, is_last = plan_step(problem, progress, running)
    span = Span(*here.t, h, end.value, is_last)
    attempt = solver.attempt(system, span, here.y, here.stepper)
    there = _move(here, attempt, end)
    if system.nonnegative is not None:
        attempt, there = _cut_off(problem, here, attempt, there)

    inside = Interior(straight(solver, here.y), jnp.int32(0))
    if wishes := is_looked_into(end):
        compute = functools.partial(solver.interior, system, span, here.y, attempt)
        inside = when(running & functools.reduce(jnp.logical_or, wishes), compute, inside, here.y)

    curve = Interpolant(here.y, there.y, attempt.increment, inside.bends)
    work = attempt.work._replace(evaluations=attempt.work.evaluations + inside.evaluations)
    return Stride(Step(Piece(here.t, h, curve), end), there, attempt, work, is_last)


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


def _cut_off(
    problem: Problem, here: Position, attempt: Attempt, there: Position
) -> tuple[Attempt, Position]:
    """Lifts the components that must not be negative, and counts that as an error."""
    system = problem.system
    shift = lax.stop_gradient(at_least_zero(there.y, system.nonnegative) - there.y)
    if attempt.error is not None:
        attempt = attempt._replace(error=jnp.maximum(jnp.abs(attempt.error), shift))
    if system.mass is not None:  # lifting would break the other equations
        return attempt, there
    y, is_cut = lifted(system, there.t.value, here.y, there.y), jnp.any(shift > 0)
    shifted = functools.partial(problem.solver.shifted, system, there.t.value, y, shift)
    stepper = when(is_cut, lambda: shifted(there.stepper), there.stepper, y)
    attempt = attempt._replace(
        increment=attempt.increment + (y - there.y),
        work=attempt.work._replace(evaluations=attempt.work.evaluations + is_cut.astype(jnp.int32)),
    )
    return attempt, Position(there.t, y, jnp.where(shift > 0, 0, there.dropped), stepper)


def straight(solver: AbstractSolver, y: Array) -> Array:
    """The bends of a straight line."""
    return jnp.zeros((solver.interpolant_degree - 1, y.size), y.dtype)


def _trial(problem: Problem, stride: Stride, proposed: Array) -> Trial:
    (_, h, curve), attempt = stride.step.piece, stride.attempt
    # One sum is non-finite if any of these is. Every stage enters the first bend.
    parts = [*curve.bends[:1], attempt.error if problem.control.adaptive else None]
    finite = jnp.isfinite(sum((part for part in parts if part is not None), curve.y1))
    usable = jnp.all(finite) & (attempt.trouble == causes.NONE)
    # Without its stretch, or a rejected step could be stretched back to the same length for ever.
    length = jnp.where(jnp.abs(h) < proposed, jnp.abs(h), proposed)
    noise = _noise(problem, stride)
    return lax.stop_gradient(
        Trial(length, curve.y0, curve.y1, attempt.error, usable, attempt.forecast, noise)
    )


def _noise(problem: Problem, stride: Stride) -> Noise | None:
    """Algebraic variables follow the time at once, so they take on its rounding too.

    That also lets a step as short as that rounding carry them over a jump.
    """
    mass, attempt, (start, h, _) = problem.system.mass, stride.attempt, stride.step.piece
    if mass is None or attempt.noise is None or attempt.error is None:
        return None
    blur = max(_BLUR_ULPS * float(jnp.finfo(h.dtype).eps), _LEAST_BLUR) * jnp.abs(start.value / h)
    moved = jnp.maximum(jnp.abs(attempt.increment), jnp.abs(attempt.error))
    return attempt.noise._replace(
        of_time=jnp.where(mass.is_slaved, blur.astype(moved.dtype) * moved, 0)
    )


def _status(
    problem: Problem, progress: Progress, stride: Stride, trial: Trial, verdict: Verdict
) -> Array:
    """Whether the solve goes on after this attempt, and if not, why."""
    attempt = stride.attempt
    if problem.control.adaptive:
        shortest = _shortest_step(problem, progress.position)
        has_vanished = (verdict.length < shortest) & (verdict.length < trial.length)
        cause = jnp.where(has_vanished, causes.STEP_VANISHED, verdict.cause)
    else:
        cause = jnp.where(trial.usable, verdict.cause, causes.NONFINITE_STEP)
    # If no shorter step can be tried, what spoilt the last attempt is the cause.
    trouble = jnp.where(attempt.trouble == causes.NONE, causes.NONFINITE_STEP, attempt.trouble)
    is_spoilt = (cause != causes.NONE) & (cause != causes.TOO_TIGHT) & ~trial.usable
    cause = jnp.where(is_spoilt | (trouble == causes.WRONG_PATTERN), trouble, cause)

    status = jnp.where(progress.attempts + 1 >= problem.max_steps, causes.STEP_LIMIT, RUNNING)
    status = jnp.where(cause != causes.NONE, cause, status)
    return jnp.where(verdict.accept & stride.is_last, causes.NONE, status)


def _shortest_step(problem: Problem, position: Position) -> Array:
    time = jnp.abs(position.t.value)
    elapsed = problem.interval.distance(problem.interval.start, position.t)
    resolution = jnp.maximum(
        _VANISHING_ROUNDINGS * float(jnp.finfo(time.dtype).eps) ** 2 * time,
        _VANISHING_SHARE * jnp.minimum(time, elapsed),
    )
    # Below this a step times a coefficient may be flushed to zero.
    limits = jnp.finfo(position.y.dtype)
    return jnp.maximum(resolution, float(limits.tiny / limits.eps))
