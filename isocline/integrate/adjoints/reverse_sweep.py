"""The reverse sweep: from the last step to the first, replaying those that have no checkpoint.

A replay is compiled apart from the solve and may round differently, so it may not repeat the same
steps. It is therefore aimed at a time rather than a count, under the solve's own error control.
The event that ended a step is not searched for again: the state after it says which it was.

Under error control the solve leaves no checkpoints. The first replay, which has a `Probe` as all
the others then do, goes the whole way and fills the tape.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import masked_loop, select, vary_like, while_loop
from ..._plumbing.accumulation import accumulated
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ...system.dtypes import time_rounding
from ..common.time import Time
from ..delays.past import Past, Rows
from ..loop import delayed
from ..loop.increments import walk_from
from ..loop.problem import Landing, Problem
from ..loop.state import RUNNING, LoopState, StepState, is_running
from ..loop.step import try_step
from ..output.buffers import read, write
from ..output.recorders import Recorder, Step
from ..setup.arguments import NO_STEP_LIMIT
from .base import floating
from .checkpoints import Checkpoint, Room, Tape, steps_to_next_checkpoint
from .error_control import Probe
from .replay import StepLog, advance_by

# The step that should be a replay's last may fall this much short of its aim, and be stretched.
_MOST_DRIFT = 0.05


class ReverseSweep(NamedTuple):
    """All that stays fixed during the sweep."""

    problem_of: Callable[[Leaves], Problem]
    parameters: Leaves
    tape: Tape  # with a probe, it holds the first state alone
    probe: Probe | None
    step_log: StepLog | None  # if a replay must repeat the attempts exactly
    room: Room
    entry_cotangents: list[PyTree]  # for each recorder


class Cotangents(NamedTuple):
    parameters: Leaves
    step_state: StepState
    past: Leaves = []  # of the ring that any delays read


class _Arrival(NamedTuple):
    """What a step must lead to, beside a time."""

    grid: Any  # the past times that the next step built on
    landing: Landing

    @classmethod
    def at(cls, problem: Problem, state: StepState) -> "_Arrival":
        return cls(problem.solver.history.grid(state.solver_state), problem.events.landing(state))


class _Cursor(NamedTuple):
    """How far back the sweep has come, and the checkpoints that are still before it."""

    t: Time
    number: Array  # of the step that starts at `t`
    arrival: _Arrival
    on_tape: Array  # the step of the latest checkpoint left on the tape; negative at the end
    stack: Checkpoint  # later ones, from replays
    depth: Array
    lost: Array  # whether a replay failed
    tape: Tape | None  # if the first replay fills it
    is_first: Array | None  # whether that is still to come
    past: Past | None  # as it was at `t`


def reverse(
    sweep: ReverseSweep, end: LoopState, counts: list[Array], cotangents: Cotangents, needed: Array
) -> Cotangents:
    """Carries `cotangents` from the last state to the first. `counts` are the slots filled.

    If a replay does not arrive they are NaN.
    """
    problem = sweep.problem_of(sweep.parameters)
    is_probed, last = sweep.probe is not None, sweep.tape.before(end.accepted)
    cursor = _Cursor(
        t=end.step_state.t,
        number=end.accepted,
        arrival=_Arrival.at(problem, end.step_state),
        on_tape=jnp.where(needed, jnp.minimum(last, 0) if is_probed else last, -1),
        stack=sweep.room.stack(sweep.tape.at(jnp.int32(0))),
        depth=jnp.int32(0),
        lost=jnp.array(False),
        tape=sweep.tape if is_probed else None,
        is_first=jnp.array(True) if is_probed else None,
        past=end.past,
    )
    cotangents = cotangents._replace(past=list(map(jnp.zeros_like, _floats(end.past))))

    def can_step_back(carry: tuple) -> Array:
        cursor = carry[0]
        is_ready = (cursor.on_tape >= 0) & _leads_to(problem, _latest(sweep, cursor), cursor)
        return is_ready if cursor.is_first is None else is_ready & ~cursor.is_first

    def step_back(carry: tuple, active: Array) -> tuple:
        cursor, counts, cotangents = carry
        checkpoint = _latest(sweep, cursor)
        gap = lax.stop_gradient(problem.interval.distance(checkpoint.step_state.t, cursor.t))
        if cursor.past is not None and checkpoint.evicted is not None:
            cursor = cursor._replace(
                past=cursor.past.with_row(checkpoint.number, checkpoint.evicted, active)
            )
        counts, earlier = _through_step(sweep, checkpoint, gap, cursor, counts, cotangents, active)
        return (
            _popped(sweep, problem, cursor, checkpoint, active),
            counts,
            select(active, earlier, cotangents),
        )

    def steps_back(carry: tuple) -> tuple:
        return masked_loop(can_step_back, step_back, carry, end)

    # The members of a batch replay together and step back together, so none waits long.
    def one_round(carry: tuple, _: Array) -> tuple:
        cursor, *rest = carry
        stuck = (cursor.on_tape >= 0) & ~can_step_back(carry)
        return steps_back((_replay(sweep, problem, cursor, stuck), *rest))

    carry = cursor, counts, cotangents
    if sweep.room.for_replay:
        carry = masked_loop(lambda carry: carry[0].on_tape >= 0, one_round, carry, end)
    else:
        carry = steps_back(carry)
    cursor, _, cotangents = carry
    is_whole = ~cursor.lost & (cursor.on_tape < 0)
    return jax.tree.map(lambda x: jnp.where(is_whole, x, jnp.nan), cotangents._replace(past=[]))


def _floats(past: Past | None) -> Leaves:
    return [] if past is None else list(past.ring[:2])


def _latest(sweep: ReverseSweep, cursor: _Cursor) -> Checkpoint:
    on_tape = (cursor.tape or sweep.tape).at(cursor.on_tape)
    if not sweep.room.for_replay:
        return on_tape
    return select(cursor.depth > 0, read(cursor.stack, jnp.maximum(cursor.depth - 1, 0)), on_tape)


def _leads_to(problem: Problem, checkpoint: Checkpoint, cursor: _Cursor) -> Array:
    """Whether the step from `checkpoint` is the one that ends at the cursor."""
    gap = problem.interval.distance(checkpoint.step_state.t, cursor.t)
    # That of four compensated sums, whose own size counts only in second order.
    rounding = 4 * time_rounding(checkpoint.h_abs + time_rounding(cursor.t.value) / 2)
    is_next = checkpoint.number >= cursor.number - 1
    drift = jnp.where(is_next, _MOST_DRIFT * checkpoint.h_abs + rounding, 0)
    return (gap <= checkpoint.h_abs + drift) & cursor.arrival.landing.is_next_after(
        checkpoint.step_state, gap
    )


def _popped(
    sweep: ReverseSweep, problem: Problem, cursor: _Cursor, checkpoint: Checkpoint, active: Array
) -> _Cursor:
    from_stack, earlier = cursor.depth > 0, (cursor.tape or sweep.tape).before(cursor.on_tape)
    return cursor._replace(
        t=select(active, checkpoint.step_state.t, cursor.t),
        number=jnp.where(active, checkpoint.number, cursor.number),
        arrival=select(active, _Arrival.at(problem, checkpoint.step_state), cursor.arrival),
        on_tape=jnp.where(active & ~from_stack, earlier, cursor.on_tape),
        depth=cursor.depth - (active & from_stack).astype(jnp.int32),
    )


def _through_step(
    sweep: ReverseSweep,
    checkpoint: Checkpoint,
    gap: Array,
    cursor: _Cursor,
    counts: list[Array],
    later: Cotangents,
    active: Array,
) -> tuple[list[Array], Cotangents]:
    """The cotangents before one step, from those after it and those of what it saved."""
    fixed, arrival, past = sweep.problem_of(sweep.parameters), cursor.arrival, cursor.past
    count_of_parameters = len(sweep.parameters)
    h_abs = jnp.where(arrival.landing.is_truncated, checkpoint.h_abs, gap)
    checkpoint, recorders = checkpoint._replace(h_abs=h_abs), fixed.recorders
    horizon = fixed.events.save_horizon(
        fixed, checkpoint.step_state, checkpoint.number, jnp.array(False)
    )
    # Saves at the very start belong to the first step.
    never = Time(-fixed.interval.direction * jnp.inf, jnp.zeros_like(gap))
    horizon = horizon._replace(t=select(checkpoint.number > 0, horizon.t, never))

    def is_from_this_step(recorder: Recorder, count: Array) -> Array:
        """Whether the last of `count` slots was filled in this step."""
        return active & (count > 0) & ~recorder.reaches(jnp.maximum(count - 1, 0), horizon)

    def trial(arrays: Leaves, step_state: StepState) -> tuple[tuple, Step]:
        needs = [is_from_this_step(r, n) for r, n in zip(recorders, counts) if r.interpolates]
        loop_state = checkpoint._replace(step_state=step_state).resumed()
        if past is not None:
            ring = Rows(arrays[-2], arrays[-1], past.ring.levels)
            loop_state = loop_state._replace(past=past._replace(ring=ring))
        problem = sweep.problem_of(arrays[:count_of_parameters])
        taken = try_step(problem, loop_state, active, lambda _: needs)
        newest = [] if past is None else list(delayed.newest_row(taken)[:2])
        seen = delayed.as_in(problem, taken)
        taken = problem.events.replay(seen, step_state, taken, arrival.landing, gap / h_abs)
        solver_state = problem.solver.history.reinterpolated(
            taken.candidate.solver_state, arrival.grid
        )
        candidate, step = vary_like(
            (taken.candidate._replace(solver_state=solver_state), taken.step), step_state
        )
        return (*floating((candidate, step)), newest), step

    _, through_trial, step = eqx.filter_vjp(
        trial, [*sweep.parameters, *_floats(past)], checkpoint.step_state, has_aux=True
    )
    sums = (later.parameters, vary_like(jax.tree.map(jnp.zeros_like, floating(step)), checkpoint))
    remaining = []
    for which, (recorder, count) in enumerate(zip(recorders, counts)):

        def is_due(count: Array, recorder: Recorder = recorder) -> Array:
            return is_from_this_step(recorder, count)

        if recorder.has_derivatives:
            count, sums = _through_entries(sweep, which, step, is_due, count, sums)
        remaining.append(count)
    # All the steps that read this one's row have been through. Before it, the slot held another.
    slot = jnp.int32(0) if past is None else past.slot(checkpoint.number)
    newest = read(later.past, slot)
    totals = [*sums[0], *write(later.past, slot, jax.tree.map(jnp.zeros_like, newest), active)]
    totals, state = accumulated(totals, lambda: through_trial((later.step_state, sums[1], newest)))
    return remaining, Cotangents(totals[:count_of_parameters], state, totals[count_of_parameters:])


def _through_entries(
    sweep: ReverseSweep,
    which: int,
    step: Step,
    is_due: Callable,
    count: Array,
    sums: tuple[Leaves, Step],
) -> tuple[Array, tuple[Leaves, Step]]:
    """Adds to `sums` the cotangents that come from the slots which one step filled."""

    def through_one(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        count, sums = carry
        slot = jnp.maximum(count - 1, 0)

        def entry(parameters: Leaves, step: Step) -> PyTree:
            recorder = sweep.problem_of(parameters).recorders[which]
            return vary_like(floating(recorder.entry(slot, step)), step)

        _, through_entry = eqx.filter_vjp(entry, sweep.parameters, step)
        cotangent = read(sweep.entry_cotangents[which], slot)
        parameters, own = accumulated(sums[0], lambda: through_entry(cotangent))
        return count - 1, (parameters, jax.tree.map(jnp.add, sums[1], own))

    return while_loop(lambda carry: is_due(carry[0]), through_one, (count, sums), step)


def _taped(cursor: _Cursor, checkpoint: Checkpoint, due: Array, arrived: Array) -> _Cursor:
    """After a step of the first replay. Only at its end is the number of steps known."""
    assert cursor.tape is not None and cursor.is_first is not None
    tape, is_last, count = cursor.tape.offer(checkpoint, due), due & arrived, checkpoint.number + 1
    return cursor._replace(
        tape=tape,
        is_first=cursor.is_first & ~is_last,
        number=jnp.where(is_last, count, cursor.number),
        on_tape=jnp.where(is_last, tape.before(count), cursor.on_tape),
    )


def _at_own_end(
    problem: Problem, cursor: _Cursor, last: LoopState, accepted: Array, end: LoopState
) -> _Cursor:
    """If the first replay has just met the solve's last event, the sweep starts from there.

    Going on to the solve's own time for it could leave the field's domain.
    """
    assert cursor.is_first is not None
    own, interval = last.step_state, problem.interval
    is_near = interval.distance(own.t, cursor.t) <= _MOST_DRIFT * interval.distance(
        interval.start, cursor.t
    )
    is_same = own.event_state.events == end.step_state.event_state.events
    has_ended = accepted & (last.status == causes.NONE) & is_same & is_near & cursor.is_first
    moved = lax.stop_gradient(own.t), cursor.arrival._replace(landing=problem.events.landing(own))
    t, arrival = select(has_ended, moved, (cursor.t, cursor.arrival))
    return cursor._replace(t=t, arrival=arrival)


def _replay(sweep: ReverseSweep, problem: Problem, cursor: _Cursor, stuck: Array) -> _Cursor:
    """Steps from the latest checkpoint to the cursor, stacking checkpoints on the way."""
    # Tstops and events tie the steps to the solve's own end. One that passes the cursor serves too.
    end = cursor.t if problem.events.is_empty else problem.interval.end

    def aimed(problem: Problem) -> Problem:
        return dataclasses.replace(
            problem,
            interval=dataclasses.replace(problem.interval, end=end),
            recorders=[],
            max_steps=min(2 * problem.max_steps, NO_STEP_LIMIT),
        )

    problem = aimed(problem)
    planned_slots = sweep.room.for_replay - 1  # one is kept for the step that ends at the cursor

    def next_to_keep(index: Array, depth: Array) -> Array:
        free = jnp.maximum(planned_slots - depth, 0)
        return index + steps_to_next_checkpoint(cursor.number - 1 - index, free, planned_slots)

    def turn(carry: tuple, running: Array) -> tuple[LoopState, Array, _Cursor]:
        before, keep_at, cursor = carry
        if sweep.probe is None:
            after, _, h_abs = advance_by(sweep.step_log, problem, before, [], running)
        else:
            after, h_abs = sweep.probe.advance(aimed, before, running)
        accepted = after.accepted > before.accepted
        if sweep.probe is not None and problem.events.locates_roots:
            cursor = _at_own_end(problem, cursor, after, accepted, sweep.probe.control.end)
        # One event more must be the cursor's, found a little early.
        gap = lax.stop_gradient(problem.interval.distance(before.step_state.t, cursor.t))
        is_early = cursor.arrival.landing.is_passed_by(after.step_state)
        if sweep.probe is not None and cursor.is_first is not None:
            # Refined steps may meet one that the solve did not.
            is_early &= ~(sweep.probe.control.gauge.is_on & cursor.is_first) | (gap <= 2 * h_abs)
        h_abs = jnp.where(is_early, jnp.maximum(h_abs, gap), h_abs)
        checkpoint = Checkpoint.of(before, after, h_abs, sweep.step_log is not None)
        arrived = accepted & _leads_to(problem, checkpoint, cursor)
        keep = arrived | (
            accepted & (checkpoint.number >= keep_at) & (cursor.depth < planned_slots)
        )
        if cursor.tape is not None and cursor.is_first is not None:
            keep &= ~cursor.is_first
            cursor = _taped(cursor, checkpoint, accepted & cursor.is_first, arrived)
        lost = (before.status == RUNNING) & (after.status != RUNNING) & ~arrived
        cursor = cursor._replace(
            stack=write(cursor.stack, cursor.depth, checkpoint, keep),
            depth=cursor.depth + keep.astype(jnp.int32),
            on_tape=jnp.where(lost, -1, cursor.on_tape),
            lost=cursor.lost | lost,
        )
        keep_at = jnp.where(keep, next_to_keep(checkpoint.number, cursor.depth), keep_at)
        return after._replace(status=jnp.where(arrived, causes.NONE, after.status)), keep_at, cursor

    latest = _latest(sweep, cursor)
    status, walk = jnp.where(stuck, RUNNING, causes.NONE), walk_from(problem, latest.step_state)
    loop_state = latest.resumed()._replace(status=status, walk=walk)
    start = loop_state, next_to_keep(latest.number, cursor.depth), cursor
    return masked_loop(lambda carry: is_running(carry[0]), turn, start, cursor)[2]
