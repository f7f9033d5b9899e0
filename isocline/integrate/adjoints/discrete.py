"""The default adjoint: exact derivatives of the accepted steps, with their sizes held fixed."""

from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import integer_field, vary_like
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ...errors.raising import guard
from ...system.system import ByEntry
from ..loop.loop import until_done
from ..loop.state import Position, Progress
from ..output.buffers import write
from ..output.recorders import Recording, StepRecorder
from ..setup.integrator import Origin, Outputs, Plan
from .base import AbstractSweepingAdjoint, PlanOf, floating
from .checkpoints import Checkpoint, Tape, share_out
from .replay import advance_by, script_of
from .reverse_sweep import Cotangents, Route, reverse

Tree = TypeVar("Tree")

_UNSOLVED = (
    "The solve succeeded, but its derivative is NaN. With GMRES, that may not have converged for "
    "it: give it a `preconditioner`, raise its `restart`, or shorten the steps with `dtmax`. With "
    "`jac_sparsity`, the pattern may lack an entry. Or the field's own derivative is not finite."
)


class _Record(NamedTuple):
    tape: Tape
    lengths: Array | None
    recordings: list[Recording]


class DiscreteAdjoint(AbstractSweepingAdjoint):
    @property
    def _budget(self) -> int | None:
        return None

    def record(self, plan: Plan) -> tuple[Outputs, Progress, _Record]:
        return self._record(plan, None)

    def record_again(self, plan: Plan, tape: _Record) -> tuple[Progress, _Record]:
        return self._record(plan, script_of(plan.problem, tape.recordings))[1:]

    def _record(self, plan: Plan, script: Recording | None) -> tuple[Outputs, Progress, _Record]:
        problem, origin = plan.problem, plan.origin()
        progress, recordings = plan.begin(origin)
        first = Checkpoint.of(progress, progress.length)
        tape = Tape(first.slots(share_out(self._budget, first, problem.max_steps)[0]), jnp.int32(1))
        # What is saved step by step ties a replay to the very same steps.
        is_tied = any(isinstance(recorder, StepRecorder) for recorder in problem.recorders)
        lengths = jnp.zeros(problem.max_steps + 1, first.length.dtype) if is_tied else None

        def turn(before: Progress, record: _Record) -> tuple[Progress, _Record]:
            tape, lengths, recordings = record
            after, recordings, length = advance_by(script, problem, before, recordings)
            accepted = after.accepted > before.accepted
            tape = tape.offer(Checkpoint.of(before, length), accepted)
            if lengths is not None:
                lengths = write(lengths, before.accepted, length, accepted)
            return after, _Record(tape, lengths, recordings)

        blank = _Record(tape, lengths, recordings)
        end, record = until_done(problem, turn, progress, blank, plan.meter)
        return plan.finish(origin, end.position, end.accepted, record.recordings), end, record

    def push(
        self, plan_of: PlanOf, parameters: Leaves, end: Progress, tape: _Record, tangents: Leaves
    ) -> Outputs:
        # Forward mode keeps no checkpoints. A rejected step is dropped by selection.
        script = script_of(plan_of(parameters).problem, tape.recordings)

        def outputs(parameters: Leaves) -> tuple[Outputs, Array]:
            plan = plan_of(parameters)
            origin, problem = plan.origin(), plan.problem
            last, recordings = until_done(
                problem,
                lambda *both: advance_by(script, problem, *both)[:2],
                *plan.begin(origin),
                None,
            )
            saved = plan.finish(origin, last.position, last.accepted, recordings)
            return floating(saved), last.accepted

        _, changes, accepted = jax.jvp(outputs, (parameters,), (tangents,), has_aux=True)
        if script is not None:  # as with a replay that was lost
            is_same = accepted == end.accepted
            changes = jax.tree.map(lambda d: jnp.where(is_same, d, jnp.nan), changes)
        return _unless_unsolved(changes, tangents, plan_of(parameters), end)

    def pull(
        self,
        plan_of: PlanOf,
        parameters: Leaves,
        end: Progress,
        tape: _Record,
        cotangents: Outputs,
        needed: Array,
    ) -> Leaves:
        def beginning(parameters: Leaves) -> tuple[Origin, Origin]:
            origin = vary_like(plan_of(parameters).origin(), end)
            return floating(origin), origin

        def ending(parameters: Leaves, origin: Origin, last: Position, recordings: list) -> Outputs:
            return floating(plan_of(parameters).finish(origin, last, end.accepted, recordings))

        _, through_beginning, origin = jax.vjp(beginning, parameters, has_aux=True)
        _, through_ending = eqx.filter_vjp(
            ending, parameters, origin, end.position, tape.recordings
        )
        direct, origin_bar, position_bar, recordings_bar = through_ending(cotangents)

        example = Checkpoint.of(end, end.length)
        _, replay_slots = share_out(self._budget, example, plan_of(parameters).problem.max_steps)
        route = Route(
            problem_of=lambda parameters: plan_of(parameters).problem,
            parameters=parameters,
            tape=tape.tape,
            lengths=tape.lengths,
            replay_slots=replay_slots,
            entry_cotangents=[recording.entries for recording in recordings_bar],
        )
        counts = [recording.filled for recording in tape.recordings]
        first = reverse(route, end, counts, Cotangents(direct, position_bar), needed)
        position_bar = jax.tree.map(jnp.add, origin_bar.position, first.position)
        (at_start,) = through_beginning(origin_bar._replace(position=position_bar))
        results = list(map(jnp.add, first.parameters, at_start))
        return _unless_unsolved(results, cotangents, plan_of(parameters), end)


def _unless_unsolved(derivatives: Tree, given: Any, plan: Plan, end: Progress) -> Tree:
    """A large system's derivative takes linear solves of its own, and is NaN if they fail."""
    if not plan.throw or isinstance(plan.setting.system.implicit.algebra, ByEntry | None):
        return derivatives

    def has_nan(tree: Any) -> Array:
        return jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(tree)], bool))

    has_failed = (end.status == causes.NONE) & has_nan(derivatives) & ~has_nan(given)
    return guard(derivatives, has_failed.astype(jnp.int32), ["", _UNSOLVED])


class RecursiveCheckpointAdjoint(DiscreteAdjoint):
    """The exact derivative of the steps that the solve took, in any mode and to any order.

    Reverse mode keeps a fixed number of checkpoints and replays the steps between them, so its time
    follows the steps taken and its memory does not depend on `max_steps`.

    Args:
        checkpoints: How many to keep. By default it is between 8 and 1024, chosen from the size of
            the state so that they take at most 128 MB.
    """

    checkpoints: int | None = integer_field("checkpoints", None)

    @property
    def _budget(self) -> int | None:
        return self.checkpoints


class ForwardMode(DiscreteAdjoint):
    """Accepted for Diffrax programs. It is the default adjoint, which has a forward mode."""


class DirectAdjoint(DiscreteAdjoint):
    """Accepted for Diffrax programs. It is the default adjoint, which has both modes."""
