"""The default adjoint: derivatives of steps with their sizes kept fixed."""

import functools
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import as_flag, integer_field, straight_through, vary_like
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ...system.system import EntryForm
from ..loop.loop import until_done
from ..loop.state import InitialState, LoopState, StepState
from ..output.recorders import Recording
from ..output.step_log import attempts_of
from ..setup.integrator import Integrator, Outputs
from .base import AbstractSweepingAdjoint, Primal, floating
from .checkpoints import Checkpoint, Room, Tape
from .error_control import can_control, step_limit
from .failures import has_nan, unless_lost, unless_unsolved
from .refinement import (
    RefinedSteps,
    Solved,
    Summary,
    forward_sweep,
    probed_run,
    refined_if_possible,
)
from .replay import StepLog, advance_by
from .reverse_sweep import Cotangents, ReverseSweep, reverse

Tree = TypeVar("Tree")


class _Run(NamedTuple):
    """One whose own steps are differentiated."""

    last: LoopState
    tape: Tape
    step_log: StepLog | None


class _Record(NamedTuple):
    """Without error control there is only a `run`. With it, one only for dense output or delays."""

    recordings: list[Recording]
    run: _Run | None = None
    solved: Solved | None = None
    refined: RefinedSteps | None = None
    is_differentiated: bool | None = None  # for a higher derivative; None is no leaf

    def following(self, integrator: Integrator) -> Integrator:
        """The integrator of its `run`."""
        if self.solved is None or self.refined is None:
            return integrator
        return self.solved.landmarks.followed_by(integrator, self.refined.is_refined)


class DiscreteAdjoint(AbstractSweepingAdjoint):
    @property
    def _budget(self) -> int | None:
        return None

    @property
    def _wants_control(self) -> bool:
        return True

    def _controls(self, integrator: Integrator) -> bool:
        return self._wants_control and can_control(integrator)

    def summarise(self, integrator: Integrator) -> tuple[Outputs, LoopState, Summary | None]:
        """Solves. A summary spares `record` solving again, on whichever route that runs."""
        if not self._controls(integrator):
            return *integrator.execute(), None
        initial = integrator.initial_state()
        summary = end, recordings, _ = Summary.of(integrator, initial)
        outputs = integrator.finish(initial, end.step_state, end.accepted, recordings)
        return outputs, end, summary.for_either_route()

    def record(self, integrator: Integrator) -> tuple[Outputs, LoopState, _Record]:
        initial = integrator.initial_state()
        if not self._controls(integrator):
            run, recordings = self._run(integrator, initial, None, integrator.is_compiled)
            end = run.last
            outputs = integrator.finish(initial, end.step_state, end.accepted, recordings)
            return outputs, end, _Record(recordings, run)
        end, recordings, solved = Summary.of(integrator, initial)
        record = _Record(recordings, solved=solved)
        if not integrator.options.dense and integrator.problem.delays is None:
            return integrator.finish(initial, end.step_state, end.accepted, recordings), end, record

        refined = RefinedSteps.of(integrator, end, solved)
        record = record._replace(refined=refined)
        following = record.following(integrator.without_meter())
        run, saved = self._run(following, initial, refined.log, integrator.is_compiled)
        if not integrator.options.dense:
            outputs = integrator.finish(initial, end.step_state, end.accepted, recordings)
            return outputs, end, record._replace(recordings=saved, run=run)
        outputs = integrator.finish(initial, run.last.step_state, end.accepted, saved)
        attempts = attempts_of(integrator.problem.by_name(recordings)["attempts"])
        return (
            outputs._replace(attempts=vary_like(attempts, outputs)),
            end._replace(status=jnp.where(end.status == causes.NONE, run.last.status, end.status)),
            record._replace(recordings=saved, run=run),
        )

    def record_again(
        self, integrator: Integrator, end: LoopState, tape: _Record
    ) -> tuple[LoopState, _Record]:
        tape = tape._replace(is_differentiated=True)
        if tape.run is not None:
            following = tape.following(integrator)
            run, recordings = self._run(following, integrator.initial_state(), tape.run.step_log)
            return end, tape._replace(recordings=recordings, run=run)
        # The sweep replays every step itself. Only `fn` at `t1` is not linear in what it is given.
        if all(saving.saves_y or not saving.t1 for saving in integrator.savings):
            return end, tape
        assert tape.solved is not None
        last = probed_run(integrator, end, tape.solved, end.status == causes.NONE)[0].step_state
        t, y = jax.tree.map(straight_through, (last.t, last.y), end.step_state[:2])
        return end._replace(step_state=end.step_state._replace(t=t, y=y)), tape

    def _run(
        self,
        integrator: Integrator,
        initial: InitialState,
        step_log: StepLog | None,
        is_unwritten: bool = False,
    ) -> tuple[_Run, list[Recording]]:
        problem, (loop_state, recordings) = integrator.problem, integrator.begin(initial)
        is_logged = StepLog.among(problem, recordings) is not None
        first = Checkpoint.of(loop_state, loop_state, loop_state.h_abs, is_logged)
        room = Room.of(self._budget, first, problem.max_steps, is_unwritten, integrator.is_thread)
        tape = room.tape(first)

        def turn(before: LoopState, kept: tuple, running: Array) -> tuple[LoopState, tuple]:
            tape, recordings = kept
            after, recordings, h_abs = advance_by(step_log, problem, before, recordings, running)
            checkpoint = Checkpoint.of(before, after, h_abs, is_logged)
            return after, (tape.offer(checkpoint, after.accepted > before.accepted), recordings)

        meter = integrator.options.meter
        last, (tape, recordings) = until_done(problem, turn, loop_state, (tape, recordings), meter)
        return _Run(last, tape, step_log or StepLog.among(problem, recordings)), recordings

    def jvp(self, primal: Primal, tangents: Leaves) -> Outputs:
        integrator_of, parameters, end, record = primal
        if record.run is None:
            assert record.solved is not None
            given = integrator_of, parameters, tangents, end, record.recordings, record.solved
            return _checked(forward_sweep(*given), tangents, primal)
        # Forward mode keeps no checkpoints. A rejected step is dropped by selection.
        step_log = record.run.step_log

        def outputs(parameters: Leaves) -> tuple[Outputs, Array]:
            integrator = record.following(integrator_of(parameters))
            initial, problem = integrator.initial_state(), integrator.problem
            turn = functools.partial(advance_by, step_log, problem)
            first, recordings = integrator.begin(initial)
            last, recordings = until_done(problem, turn, first, recordings, None)
            saved = integrator.finish(initial, last.step_state, end.accepted, recordings)
            return floating(saved), last.accepted

        _, changes, accepted = jax.jvp(outputs, (parameters,), (tangents,), has_aux=True)
        if step_log is not None:  # as with a replay that was lost
            is_same = accepted == record.run.last.accepted
            changes = jax.tree.map(lambda d: jnp.where(is_same, d, jnp.nan), changes)
        return _checked(changes, tangents, primal)

    def vjp(self, primal: Primal, cotangents: Outputs, needed: Array) -> Leaves:
        integrator_of, parameters, end, record = primal
        last = end if record.run is None else record.run.last

        def beginning(parameters: Leaves) -> tuple[InitialState, InitialState]:
            initial = vary_like(integrator_of(parameters).initial_state(), end)
            return floating(initial), initial

        def ending(
            parameters: Leaves, initial: InitialState, last: StepState, recordings: list
        ) -> Outputs:
            return floating(
                integrator_of(parameters).finish(initial, last, end.accepted, recordings)
            )

        _, through_beginning, initial = jax.vjp(beginning, parameters, has_aux=True)
        _, through_ending = eqx.filter_vjp(
            ending, parameters, initial, last.step_state, record.recordings
        )
        direct, initial_bar, state_bar, recordings_bar = through_ending(cotangents)
        entries_bar = [recording.entries for recording in recordings_bar]
        counts = [recording.filled for recording in record.recordings]
        at_end = Cotangents(direct, state_bar)

        def run(is_refined: Array) -> tuple[Cotangents, Array]:
            sweep = self._reverse_sweep(primal, entries_bar, is_refined)
            first = reverse(sweep, last, counts, at_end, needed)
            # Shorter steps may also land on an infinite slope that the solve's own cleared.
            return first, has_nan(first)

        if record.run is None:
            first = refined_if_possible(run, at_end, end)
        else:
            first = run(jnp.array(False))[0]
        state_bar = jax.tree.map(jnp.add, initial_bar.step_state, first.step_state)
        (at_start,) = through_beginning(initial_bar._replace(step_state=state_bar))
        return _checked(list(map(jnp.add, first.parameters, at_start)), cotangents, primal)

    def _reverse_sweep(self, primal: Primal, entries_bar: list, is_refined: Array) -> ReverseSweep:
        integrator_of, parameters, end, record = primal
        problem = primal.integrator.problem
        # JAX would fill the tangents of unwritten slots.
        is_unwritten = primal.integrator.is_compiled and not record.is_differentiated
        storage = is_unwritten, primal.integrator.is_thread
        if record.run is not None:
            _, tape, step_log = record.run
            return ReverseSweep(
                problem_of=lambda own: record.following(integrator_of(own)).problem,
                parameters=parameters,
                tape=tape,
                probe=None,
                step_log=step_log,
                room=Room.of(self._budget, tape.at(jnp.int32(0)), problem.max_steps, *storage),
                entry_cotangents=entries_bar,
            )
        assert record.solved is not None
        surveyed = record.solved.surveyed(integrator_of, parameters, end, is_refined)
        probe, start = surveyed.probe()
        first = Checkpoint.of(start, start, start.h_abs, False)
        room = Room.of(self._budget, first, step_limit(problem), *storage)
        return ReverseSweep(
            problem_of=lambda own: surveyed.integrator_of(own).problem,
            parameters=parameters,
            tape=room.tape(first).offer(first, jnp.array(True)),
            probe=probe,
            step_log=None,
            room=room,
            entry_cotangents=entries_bar,
        )


def _checked(derivatives: Tree, given: Any, primal: Primal) -> Tree:
    integrator = primal.integrator
    # A compiled sweep cannot call the host, and is checked from outside.
    if not integrator.options.throw or integrator.is_compiled:
        return derivatives
    is_direct = isinstance(integrator.system.implicit.jacobian_form, EntryForm | None)
    return (unless_lost if is_direct else unless_unsolved)(derivatives, given, primal.end.status)


class RecursiveCheckpointAdjoint(DiscreteAdjoint):
    """Differentiates the numerical method step by step, in any mode and order.

    Reverse mode keeps a fixed number of checkpoints and replays the steps between them, so its time
    follows the steps taken and its memory does not depend on `max_steps`.

    Args:
        checkpoints: How many to keep. By default up to 16,384 on a CPU's compiled route and
            1,024 elsewhere. They take at most 128 MB, unless 8 already take more.
        error_control: Whether adaptive steps are shortened where the derivative needs it. If not,
            the steps that the state alone asks for are differentiated. That is cheaper, and can be
            far off where the state hardly moves or the field has a kink.
    """

    checkpoints: int | None = integer_field("checkpoints", None)
    error_control: bool = eqx.field(
        default=True, static=True, kw_only=True, converter=lambda x: as_flag(x, "error_control")
    )

    @property
    def _budget(self) -> int | None:
        return self.checkpoints

    @property
    def _wants_control(self) -> bool:
        return self.error_control


class ForwardMode(DiscreteAdjoint):
    """Accepted for Diffrax programs. It is the default adjoint, which has a forward mode."""


class DirectAdjoint(DiscreteAdjoint):
    """Accepted for Diffrax programs. It is the default adjoint, which has both modes."""
