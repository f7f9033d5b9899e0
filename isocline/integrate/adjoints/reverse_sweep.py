"""The reverse sweep: from the last step to the first, replaying those that have no checkpoint.

A replay is compiled apart from the solve and may round differently, so it may not repeat the same
steps. It is therefore aimed at a time rather than a count, under the solve's own error control.
The event that ended a step is not searched for again: the position after it says which it was.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import any_member, row, select, this_member, vary_like
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ..common.time import Time
from ..controllers.base import Trial, Verdict, WrappedControl
from ..events.state import Hit
from ..loop.discontinuities import reach_of, repeat_break
from ..loop.loop import advance
from ..loop.state import RUNNING, Position, Problem, Progress
from ..loop.step import take_stride
from ..output.buffers import read, write
from ..output.recorders import Recorder, Step
from ..setup.arguments import NO_STEP_LIMIT
from .base import floating
from .checkpoints import Checkpoint, Tape, steps_to_next_checkpoint

# The step that should be a replay's last may fall this much short of its aim, and be stretched.
_MOST_DRIFT = 0.05
_ROUNDING_ULPS = 8


class Route(NamedTuple):
    """All that stays fixed during the sweep."""

    problem_of: Callable[[Leaves], Problem]
    parameters: Leaves
    tape: Tape
    lengths: Array | None  # of every accepted step, if a replay must repeat them exactly
    replay_slots: int
    entry_cotangents: list[PyTree]  # for each recorder


class Cotangents(NamedTuple):
    parameters: Leaves
    position: Position


class _Arrival(NamedTuple):
    """What a step must lead to, beside a time."""

    grid: Any  # the past times that the next step built on
    stop: Array | None
    hit: Hit | None
    earlier_events: Array | None  # how many came before that hit

    @classmethod
    def at(cls, problem: Problem, position: Position) -> "_Arrival":
        grid, watch = problem.solver.grid(position.stepper), position.watch
        if watch is None:
            return cls(grid, position.stop, None, None)
        earlier = watch.events - watch.hit.fired.any().astype(jnp.int32)
        return cls(grid, position.stop, watch.hit, earlier)


class _Cursor(NamedTuple):
    """How far back the sweep has come, and the checkpoints that are still before it."""

    t: Time
    number: Array  # of the step that starts at `t`
    arrival: _Arrival
    on_tape: Array  # the step of the latest checkpoint left on the tape; negative at the end
    stack: Checkpoint  # later ones, from replays
    depth: Array
    lost: Array  # whether a replay failed


def reverse(
    route: Route, end: Progress, counts: list[Array], cotangents: Cotangents, needed: Array
) -> Cotangents:
    """Carries `cotangents` from the last position to the first. `counts` are the slots filled."""
    problem = route.problem_of(route.parameters)
    cursor = _Cursor(
        t=end.position.t,
        number=end.accepted,
        arrival=_Arrival.at(problem, end.position),
        on_tape=jnp.where(needed, route.tape.before(end.accepted), -1),
        stack=Checkpoint.of(end, end.length).slots(route.replay_slots),
        depth=jnp.int32(0),
        lost=jnp.array(False),
    )

    def can_step_back(cursor: _Cursor) -> Array:
        return (cursor.on_tape >= 0) & _leads_to(problem, _latest(route, cursor), cursor)

    def step_back(carry: tuple) -> tuple:
        cursor, counts, cotangents = carry
        active = this_member(can_step_back(cursor))
        checkpoint = _latest(route, cursor)
        gap = lax.stop_gradient(problem.interval.distance(checkpoint.position.t, cursor.t))
        counts, earlier = _through_step(
            route, checkpoint, gap, cursor.arrival, counts, cotangents, active
        )
        return (
            _popped(route, problem, cursor, checkpoint, active),
            counts,
            select(active, earlier, cotangents),
        )

    def steps_back(carry: tuple) -> tuple:
        return lax.while_loop(lambda carry: any_member(can_step_back(carry[0])), step_back, carry)

    # The members of a batch replay together and step back together, so none waits long.
    def one_round(carry: tuple) -> tuple:
        cursor, *rest = carry
        stuck = (cursor.on_tape >= 0) & ~can_step_back(cursor)
        return steps_back((_replay(route, problem, cursor, stuck), *rest))

    carry = vary_like((cursor, counts, cotangents), end.position.y)
    if route.replay_slots:
        carry = lax.while_loop(lambda carry: any_member(carry[0].on_tape >= 0), one_round, carry)
    else:
        carry = steps_back(carry)
    cursor, _, cotangents = carry
    is_whole = ~cursor.lost & (cursor.on_tape < 0)
    return jax.tree.map(lambda leaf: jnp.where(is_whole, leaf, jnp.nan), cotangents)


def _latest(route: Route, cursor: _Cursor) -> Checkpoint:
    on_tape = route.tape.at(cursor.on_tape)
    if not route.replay_slots:
        return on_tape
    return select(cursor.depth > 0, read(cursor.stack, jnp.maximum(cursor.depth - 1, 0)), on_tape)


def _leads_to(problem: Problem, checkpoint: Checkpoint, cursor: _Cursor) -> Array:
    """Whether the step from `checkpoint` is the one that ends at the cursor."""
    gap = problem.interval.distance(checkpoint.position.t, cursor.t)
    eps = jnp.finfo(gap.dtype).eps
    rounding = _ROUNDING_ULPS * eps * (checkpoint.length + eps * jnp.abs(cursor.t.value))
    is_next = checkpoint.number >= cursor.number - 1
    drift = jnp.where(is_next, _MOST_DRIFT * checkpoint.length + rounding, 0)
    return (gap <= checkpoint.length + drift) & _follows_same_breaks(checkpoint, cursor, gap)


def _follows_same_breaks(checkpoint: Checkpoint, cursor: _Cursor, gap: Array) -> Array | bool:
    """Whether no event lies between the two, but for the one at the cursor."""
    position, (_, stop, hit, earlier_events) = checkpoint.position, cursor.arrival
    if position.watch is None or hit is None:
        return True
    is_same = (position.watch.events == earlier_events) & (gap >= 0)
    return is_same if stop is None else is_same & (~hit.is_cut | (position.stop == stop))


def _popped(
    route: Route, problem: Problem, cursor: _Cursor, checkpoint: Checkpoint, active: Array
) -> _Cursor:
    from_stack = cursor.depth > 0
    return cursor._replace(
        t=select(active, checkpoint.position.t, cursor.t),
        number=jnp.where(active, checkpoint.number, cursor.number),
        arrival=select(active, _Arrival.at(problem, checkpoint.position), cursor.arrival),
        on_tape=jnp.where(active & ~from_stack, route.tape.before(cursor.on_tape), cursor.on_tape),
        depth=cursor.depth - (active & from_stack).astype(jnp.int32),
    )


def _through_step(
    route: Route,
    checkpoint: Checkpoint,
    gap: Array,
    arrival: _Arrival,
    counts: list[Array],
    later: Cotangents,
    active: Array,
) -> tuple[list[Array], Cotangents]:
    """The cotangents before one step, from those after it and those of what it saved."""
    fixed, hit, theta, length = route.problem_of(route.parameters), arrival.hit, None, gap
    if hit is not None:
        length = jnp.where(hit.is_cut, checkpoint.length, gap)
        theta = gap / length
    checkpoint, recorders = checkpoint._replace(length=length), fixed.recorders
    reach = reach_of(fixed, checkpoint.position, checkpoint.number, jnp.array(False))
    # Saves at the very start belong to the first step.
    never = Time(-fixed.interval.direction * jnp.inf, jnp.zeros_like(gap))
    reach = reach._replace(t=select(checkpoint.number > 0, reach.t, never))

    def is_from_this_step(recorder: Recorder, count: Array) -> Array:
        """Whether the last of `count` slots was filled in this step."""
        return active & (count > 0) & ~recorder.reaches(jnp.maximum(count - 1, 0), reach)

    def stride(parameters: Leaves, position: Position) -> tuple[tuple[Position, Step], Step]:
        wishes = [is_from_this_step(r, n) for r, n in zip(recorders, counts) if r.interpolates]
        progress = checkpoint._replace(position=position).resumed()
        problem = route.problem_of(parameters)
        taken = take_stride(problem, progress, active, lambda _: wishes)
        if problem.has_breaks:
            taken = repeat_break(problem, position, taken, hit, theta)
        stepper = problem.solver.regridded(taken.there.stepper, arrival.grid)
        there, step = vary_like((taken.there._replace(stepper=stepper), taken.step), position)
        return floating((there, step)), step

    _, through_stride, step = eqx.filter_vjp(
        stride, route.parameters, checkpoint.position, has_aux=True
    )
    sums = (later.parameters, vary_like(jax.tree.map(jnp.zeros_like, floating(step)), checkpoint))
    remaining = []
    for which, (recorder, count) in enumerate(zip(recorders, counts)):

        def is_due(count: Array, recorder: Recorder = recorder) -> Array:
            return is_from_this_step(recorder, count)

        if recorder.has_derivatives:
            count, sums = _through_entries(route, which, step, is_due, count, sums)
        remaining.append(count)
    parameters, position = through_stride((later.position, sums[1]))
    return remaining, Cotangents(list(map(jnp.add, sums[0], parameters)), position)


def _through_entries(
    route: Route, which: int, step: Step, is_due: Callable, count: Array, sums: tuple[Leaves, Step]
) -> tuple[Array, tuple[Leaves, Step]]:
    """Adds to `sums` the cotangents that come from the slots which one step filled."""

    def through_one(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        count, sums = carry
        due, slot = this_member(is_due(count)), jnp.maximum(count - 1, 0)

        def entry(parameters: Leaves, step: Step) -> PyTree:
            recorder = route.problem_of(parameters).recorders[which]
            return vary_like(floating(recorder.entry(slot, step)), step)

        _, through_entry = eqx.filter_vjp(entry, route.parameters, step)
        added = jax.tree.map(
            jnp.add, sums, through_entry(read(route.entry_cotangents[which], slot))
        )
        return count - due.astype(count.dtype), select(due, added, sums)

    return lax.while_loop(lambda carry: any_member(is_due(carry[0])), through_one, (count, sums))


def _replay(route: Route, problem: Problem, cursor: _Cursor, stuck: Array) -> _Cursor:
    """Steps from the latest checkpoint to the cursor, stacking checkpoints on the way."""
    # Stops and events tie the steps to the solve's own end. One that passes the cursor serves too.
    end = problem.interval.end if problem.has_breaks else cursor.t
    problem = dataclasses.replace(
        problem,
        control=problem.control if route.lengths is None else _Accepting(problem.control),
        interval=dataclasses.replace(problem.interval, end=end),
        recorders=[],
        max_steps=min(2 * problem.max_steps, NO_STEP_LIMIT),
    )
    planned_slots = route.replay_slots - 1  # one is kept for the step that ends at the cursor

    def next_to_keep(index: Array, depth: Array) -> Array:
        free = jnp.maximum(planned_slots - depth, 0)
        return index + steps_to_next_checkpoint(cursor.number - 1 - index, free, planned_slots)

    def turn(carry: tuple[Progress, Array, _Cursor]) -> tuple[Progress, Array, _Cursor]:
        before, keep_at, cursor = carry
        if route.lengths is not None:
            before = before._replace(length=row(route.lengths, before.accepted))
        after, _, length = advance(problem, before, [])
        checkpoint = Checkpoint.of(before, length)
        accepted = after.accepted > before.accepted
        watch, earlier_events = after.position.watch, cursor.arrival.earlier_events
        if watch is not None and earlier_events is not None:
            # One event more must be the cursor's, found a little early.
            gap = lax.stop_gradient(problem.interval.distance(before.position.t, cursor.t))
            is_beyond = watch.events > earlier_events
            checkpoint = checkpoint._replace(
                length=jnp.where(is_beyond, jnp.maximum(length, gap), length)
            )
        arrived = accepted & _leads_to(problem, checkpoint, cursor)
        keep = arrived | (
            accepted & (checkpoint.number >= keep_at) & (cursor.depth < planned_slots)
        )
        lost = (before.status == RUNNING) & (after.status != RUNNING) & ~arrived
        cursor = cursor._replace(
            stack=write(cursor.stack, cursor.depth, checkpoint, keep),
            depth=cursor.depth + keep.astype(jnp.int32),
            on_tape=jnp.where(lost, -1, cursor.on_tape),
            lost=cursor.lost | lost,
        )
        keep_at = jnp.where(keep, next_to_keep(checkpoint.number, cursor.depth), keep_at)
        return after._replace(status=jnp.where(arrived, causes.NONE, after.status)), keep_at, cursor

    latest = _latest(route, cursor)
    progress = latest.resumed()._replace(status=jnp.where(stuck, RUNNING, causes.NONE))
    start = vary_like((progress, next_to_keep(latest.number, cursor.depth), cursor), cursor)
    return lax.while_loop(lambda carry: any_member(carry[0].status == RUNNING), turn, start)[2]


class _Accepting(WrappedControl):
    """A control for steps that are known to have passed."""

    def judge(self, trial: Trial, state: Any) -> Verdict:
        return self.control.judge(trial, state)._replace(accept=trial.usable, cause=causes.NONE)
