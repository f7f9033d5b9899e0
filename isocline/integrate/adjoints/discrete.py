"""The default adjoint: derivatives of steps with their sizes kept fixed."""

import functools
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import as_flag, integer_field, vary_like
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ...errors.raising import guard
from ...system.system import EntryForm
from ..loop.loop import until_done
from ..loop.state import InitialState, LoopState, StepState
from ..output.recorders import Recording
from ..output.step_log import AttemptLog
from ..setup.integrator import Integrator, Outputs
from .base import AbstractSweepingAdjoint, Primal, floating
from .checkpoints import Checkpoint, Tape, share_out
from .error_control import Surveyed, can_control, step_limit
from .replay import advance_by, step_log_of
from .reverse_sweep import Cotangents, ReverseSweep, reverse
from .survey import Survey, Surveyor

Tree = TypeVar("Tree")

_UNSOLVED = (
    "The solve succeeded, but its derivative is NaN. With GMRES, that may not have converged for "
    "it: give it a `preconditioner`, raise its `restart`, or shorten the steps with `dtmax`. With "
    "`jac_sparsity`, the pattern may lack an entry. Or the field's own derivative is not finite."
)


class _Record(NamedTuple):
    tape: Tape | Survey  # under error control, the sweeps choose steps of their own
    recordings: list[Recording]


class DiscreteAdjoint(AbstractSweepingAdjoint):
    @property
    def _budget(self) -> int | None:
        return None

    @property
    def _wants_control(self) -> bool:
        return True

    def _controls(self, integrator: Integrator) -> bool:
        is_logged = any(isinstance(own, AttemptLog) for own in integrator.problem.recorders)
        return self._wants_control and not is_logged and can_control(integrator)

    def record(self, integrator: Integrator) -> tuple[Outputs, LoopState, _Record]:
        return self._record(integrator, None)

    def record_again(self, integrator: Integrator, tape: _Record) -> tuple[LoopState, _Record]:
        return self._record(integrator, step_log_of(integrator.problem, tape.recordings))[1:]

    def _record(
        self, integrator: Integrator, step_log: Recording | None
    ) -> tuple[Outputs, LoopState, _Record]:
        problem, initial = integrator.problem, integrator.initial_state()
        if self._controls(integrator):
            surveying = integrator.with_problem(recorders=[*problem.recorders, Surveyor("survey")])
            end, (*recordings, survey) = surveying.run(initial)
            outputs = integrator.finish(initial, end.step_state, end.accepted, recordings)
            return outputs, end, _Record(survey.entries, recordings)
        loop_state, recordings = integrator.begin(initial)
        is_logged = step_log_of(problem, recordings) is not None
        first = Checkpoint.of(loop_state, loop_state.h_abs, is_logged)
        tape = Tape(first.slots(share_out(self._budget, first, problem.max_steps)[0]), jnp.int32(1))

        def turn(before: LoopState, record: _Record, running: Array) -> tuple[LoopState, _Record]:
            tape, recordings = record
            after, recordings, h_abs = advance_by(step_log, problem, before, recordings, running)
            checkpoint = Checkpoint.of(before, h_abs, is_logged)
            return after, _Record(
                tape.offer(checkpoint, after.accepted > before.accepted), recordings
            )

        blank = _Record(tape, recordings)
        end, record = until_done(problem, turn, loop_state, blank, integrator.options.meter)
        return (
            integrator.finish(initial, end.step_state, end.accepted, record.recordings),
            end,
            record,
        )

    def jvp(self, primal: Primal, tangents: Leaves) -> Outputs:
        integrator_of, parameters, end, tape = primal
        if isinstance(tape.tape, Survey):
            return _unless_unsolved(_controlled_jvp(primal, tangents), tangents, primal)
        # Forward mode keeps no checkpoints. A rejected step is dropped by selection.
        step_log = step_log_of(primal.integrator.problem, tape.recordings)

        def outputs(parameters: Leaves) -> tuple[Outputs, Array]:
            integrator = integrator_of(parameters)
            initial, problem = integrator.initial_state(), integrator.problem
            turn = functools.partial(advance_by, step_log, problem)
            last, recordings = until_done(problem, turn, *integrator.begin(initial), None)
            saved = integrator.finish(initial, last.step_state, last.accepted, recordings)
            return floating(saved), last.accepted

        _, changes, accepted = jax.jvp(outputs, (parameters,), (tangents,), has_aux=True)
        if step_log is not None:  # as with a replay that was lost
            is_same = accepted == end.accepted
            changes = jax.tree.map(lambda d: jnp.where(is_same, d, jnp.nan), changes)
        return _unless_unsolved(changes, tangents, primal)

    def vjp(self, primal: Primal, cotangents: Outputs, needed: Array) -> Leaves:
        integrator_of, parameters, end, tape = primal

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
            ending, parameters, initial, end.step_state, tape.recordings
        )
        direct, initial_bar, state_bar, recordings_bar = through_ending(cotangents)

        problem = primal.integrator.problem
        if isinstance(tape.tape, Survey):
            start = vary_like(primal.integrator.begin(initial)[0], end)
            probe, start = Surveyed(integrator_of, parameters, end, tape.tape).probe(start)
            first = Checkpoint.of(start, start.h_abs, False)
            slots, replay_slots = share_out(self._budget, first, step_limit(problem))
            checkpoints = Tape(first.slots(slots), jnp.int32(1)).offer(first, jnp.array(True))
        else:
            probe, checkpoints = None, tape.tape
            _, replay_slots = share_out(self._budget, checkpoints.at(jnp.int32(0)), problem.max_steps)
        sweep = ReverseSweep(
            problem_of=lambda parameters: integrator_of(parameters).problem,
            parameters=parameters,
            tape=checkpoints,
            probe=probe,
            step_log=step_log_of(problem, tape.recordings),
            replay_slots=replay_slots,
            entry_cotangents=[recording.entries for recording in recordings_bar],
        )
        counts = [recording.filled for recording in tape.recordings]
        first = reverse(sweep, end, counts, Cotangents(direct, state_bar), needed)
        state_bar = jax.tree.map(jnp.add, initial_bar.step_state, first.step_state)
        (at_start,) = through_beginning(initial_bar._replace(step_state=state_bar))
        results = list(map(jnp.add, first.parameters, at_start))
        return _unless_unsolved(results, cotangents, primal)


def _controlled_jvp(primal: Primal, tangents: Leaves) -> Outputs:
    integrator_of, parameters, end, (survey, recorded) = primal
    first_step = primal.integrator.begin(primal.integrator.initial_state())[0].h_abs
    control = Surveyed(integrator_of, parameters, end, survey).control_along(tangents, first_step)

    def outputs(parameters: Leaves) -> tuple[Outputs, Array]:
        integrator = integrator_of(parameters)
        initial, problem = integrator.initial_state(), integrator.problem

        def turn(before: LoopState, recordings: list[Recording], running: Array) -> tuple:
            after, recordings, _ = control.advance(problem, before, recordings, running)
            return control.stopping_with_failure(after), recordings

        last, recordings = until_done(problem, turn, *integrator.begin(initial), None)
        saved = integrator.finish(initial, last.step_state, last.accepted, recordings)
        agree = [own.filled == theirs.filled for own, theirs in zip(recordings, recorded)]
        return floating(saved), jnp.all(jnp.stack([last.status == causes.NONE, *agree]))

    _, changes, is_whole = jax.jvp(outputs, (parameters,), (tangents,), has_aux=True)
    is_whole |= end.status != causes.NONE
    return jax.tree.map(lambda d: jnp.where(is_whole, d, jnp.nan), changes)


def _unless_unsolved(derivatives: Tree, given: Any, primal: Primal) -> Tree:
    """A large system's derivative takes linear solves of its own, and is NaN if they fail."""
    integrator = primal.integrator
    form = integrator.system.implicit.jacobian_form
    if not integrator.options.throw or isinstance(form, EntryForm | None):
        return derivatives

    def has_nan(tree: Any) -> Array:
        return jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(tree)], bool))

    has_failed = (primal.end.status == causes.NONE) & has_nan(derivatives) & ~has_nan(given)
    return guard(derivatives, has_failed.astype(jnp.int32), ["", _UNSOLVED])


class RecursiveCheckpointAdjoint(DiscreteAdjoint):
    """The derivative of the solve's steps, with their sizes kept fixed, in any mode and order.

    Where adaptive steps are taken again, rounding may move them, within the tolerances. With
    `steps` or `dense` output they are repeated exactly.

    Reverse mode keeps a fixed number of checkpoints and replays the steps between them, so its time
    follows the steps taken and its memory does not depend on `max_steps`.

    Args:
        checkpoints: How many to keep. By default up to 1024, or as many as fit in 128 MB, but at
            least 8.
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
