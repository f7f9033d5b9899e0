"""Runs of fixed steps in which nothing is saved and nothing ends.

A step of a low order on a cheap field costs less than what `advance` does around it. A state that
has become non-finite stays so, and one test after a run serves for all its steps. If that fails,
the run is dropped, and `advance` takes those steps again to find the failure.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import all_finite, batch_min, cond_any, fence, repeat, select
from ...solvers.stepper import Stats, StepSpan
from ..output.recorders import AtTimes, Recording
from .loop import advance, until_done
from .problem import Problem
from .state import LoopState, StepState
from .step import move

_LONGEST_RUN = 256  # steps, which a failure wastes
# Beyond these the gain is small, and would not repay the further copies of the step in the program.
_HIGHEST_ORDER, _MOST_OPERATIONS = 2, 64


def can_coast(problem: Problem) -> bool:
    system, solver, field = problem.system, problem.solver, problem.system.field
    is_plain = not (problem.controller.is_adaptive or solver.traits.uses_jacobian)
    return (
        is_plain
        and solver.order(None) <= _HIGHEST_ORDER
        and system.controls is None
        and problem.delays is None
        and problem.events.is_empty
        and not system.domain.is_bounded
        and all(type(recorder) is AtTimes for recorder in problem.recorders)
        and field.operations <= _MOST_OPERATIONS
        and field.takes_any_state()
    )


def coast_until_done(
    problem: Problem, loop_state: LoopState, recordings: list[Recording], is_compiled: bool
) -> tuple[LoopState, list[Recording]]:
    """As `until_done` with `advance`, which takes only the steps between the runs."""
    # In a pair of steps the state goes to a second buffer and back, and needs no copy.
    together = 2 if is_compiled else 1

    def turn(before: LoopState, carry: tuple, running: Array) -> tuple[LoopState, tuple]:
        recordings, has_failed = carry
        free = jnp.where(has_failed, 0, _free_steps(problem, before, recordings))
        # The members of a batch coast together, so that none waits for another's longer runs.
        turns = batch_min(jnp.where(running, free, _LONGEST_RUN)) // together
        run = functools.partial(_coast, problem, before, turns, together, running)
        before, has_failed = cond_any(running & (turns > 0), run, (before, has_failed), before)
        after, recordings, _ = advance(problem, before, recordings, running)
        return after, (recordings, has_failed)

    end, carry = until_done(problem, turn, loop_state, (recordings, jnp.array(False)), None)
    return end, carry[0]


def _free_steps(problem: Problem, loop_state: LoopState, recordings: list[Recording]) -> Array:
    """How many stay half a step clear of the next save and of the end, and leave one to take."""
    interval, t = problem.interval, loop_state.step_state.t
    room = interval.distance(t, interval.end)
    for recorder, (filled, _) in zip(problem.recorders, recordings):
        assert isinstance(recorder, AtTimes)
        to_save = interval.distance(t, recorder.times.at(filled))
        room = jnp.where((filled < recorder.slots) & (to_save < room), to_save, room)
    steps = jnp.clip(lax.stop_gradient(room) / loop_state.h_abs - 0.5, 0, _LONGEST_RUN)
    return jnp.minimum(steps.astype(jnp.int32), problem.max_steps - 1 - loop_state.attempts)


def _coast(
    problem: Problem, before: LoopState, turns: Array, together: int, running: Array
) -> tuple[LoopState, Array]:
    """The state after `turns` of so many steps `together`, or the same one and that they failed."""
    h = jnp.where(running, problem.interval.direction * before.h_abs, 0)

    def turn(_: Array, last: tuple[StepState, Stats]) -> tuple[StepState, Stats]:
        state, stats = last
        for _step in range(together):
            end = state.t.plus(h)
            span = StepSpan(*state.t, h, end.value, is_last=jnp.array(False), is_read=False)
            result = problem.solver.attempt(problem.system, span, state.y, state.solver_state)
            state, stats = move(problem, state, result, end), stats.plus(result.stats)
            if together > 1:  # or the second step would add up the first again
                state = state._replace(y=fence(state.y))
        return state, stats

    state, stats = repeat(jnp.int32(0), turns, turn, (before.step_state, before.stats), before)
    attempts, accepted = (x + together * turns for x in (before.attempts, before.accepted))
    after = before._replace(step_state=state, attempts=attempts, accepted=accepted, stats=stats)
    is_sound = all_finite(state.y)
    return select(is_sound, after, before), ~is_sound
