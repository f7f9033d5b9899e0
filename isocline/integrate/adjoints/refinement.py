"""Running a surveyed solve again, in steps that are refined for its derivative."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import vary_like, while_loop
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ..loop.loop import until_done
from ..loop.state import InitialState, LoopState, is_running
from ..output.recorders import AtTimes, Recording
from ..setup.integrator import Integrator, Outputs
from .base import floating
from .error_control import Surveyed, with_matrices, without_matrices
from .following import Landmarks
from .replay import StepLog
from .survey import Survey, Surveyor

Tree = TypeVar("Tree")
IntegratorOf = Callable[[Leaves], Integrator]


class Solved(NamedTuple):
    """What a solve in its own steps leaves for the runs that refine them."""

    survey: Survey
    landmarks: Landmarks

    def surveyed(
        self, integrator_of: IntegratorOf, parameters: Leaves, end: LoopState, is_refined: Array
    ) -> Surveyed:
        def following(parameters: Leaves) -> Integrator:
            return self.landmarks.followed_by(integrator_of(parameters), is_refined)

        return Surveyed(following, parameters, end, self.survey, is_refined)


class Summary(NamedTuple):
    """A solve in its own steps."""

    end: LoopState
    recordings: list[Recording]
    solved: Solved

    @classmethod
    def of(cls, integrator: Integrator, initial: InitialState) -> "Summary":
        if (given := integrator.summary) is not None:
            state = with_matrices(given.end.step_state, initial.step_state)
            return given._replace(end=vary_like(given.end._replace(step_state=state), given))
        own = integrator.problem.recorders
        recorders = [*own, *Landmarks.recorders(integrator.problem), Surveyor("survey")]
        surveying = integrator.with_problem(recorders=recorders)
        end, recordings = surveying.run(initial)
        landmarks = Landmarks.among(surveying.problem, recordings)
        return cls(end, recordings[: len(own)], Solved(recordings[-1].entries, landmarks))

    def for_either_route(self) -> "Summary":
        end = self.end._replace(step_state=without_matrices(self.end.step_state), past=None)
        return self._replace(end=end)


def refined_if_possible(
    run: Callable[[Array], tuple[Tree, Array]], blank: Tree, end: LoopState
) -> Tree:
    """`run(is_refined)` gives a result, and whether it failed to follow the solve to its `end`.

    It may run out of steps, or meet other events. Then it is repeated without refinement, so that
    no solve fails for its derivative's sake. A solve that failed is not refined at all.
    """

    def turn(carry: tuple[Tree, Array, Array]) -> tuple[Tree, Array, Array]:
        result, has_strayed = run(carry[1])
        return vary_like((result, jnp.array(False), carry[1] & has_strayed), end)

    first = blank, end.status == causes.NONE, jnp.array(True)
    return while_loop(lambda carry: carry[2], turn, first, end)[0]


def _events(loop_state: LoopState) -> Array | int:
    own = loop_state.step_state.event_state
    return 0 if own is None else own.events


def _meets_the_same_events(last: LoopState, end: LoopState) -> Array:
    return (last.status == causes.NONE) & (_events(last) == _events(end))


def forward_sweep(
    integrator_of: IntegratorOf,
    parameters: Leaves,
    tangents: Leaves,
    end: LoopState,
    recorded: list[Recording],
    solved: Solved,
) -> Outputs:
    """The tangents of the floating outputs. They are NaN if the run fails and the solve did not."""
    integrator = integrator_of(parameters)
    initial, history = integrator.initial_state(), integrator.problem.solver.history
    first_step = integrator.begin(initial)[0].h_abs

    def run(is_refined: Array) -> tuple[Outputs, Array]:
        surveyed = solved.surveyed(integrator_of, parameters, end, is_refined)
        control = surveyed.control_along(tangents, first_step)

        def outputs(parameters: Leaves) -> tuple[Outputs, tuple[LoopState, list[Array]]]:
            integrator = surveyed.integrator_of(parameters)
            initial, problem = integrator.initial_state(), integrator.problem

            def turn(before: LoopState, recordings: list[Recording], running: Array) -> tuple:
                after, recordings, _ = control.advance(problem, before, recordings, running)
                return control.stopping_with_failure(after), recordings

            first, recordings = integrator.begin(initial)
            last, recordings = until_done(problem, turn, control.begin(first), recordings, None)
            grid = history.grid(end.step_state.solver_state)
            handed = history.reinterpolated(last.step_state.solver_state, grid)
            state = last.step_state._replace(solver_state=handed)
            saved = integrator.finish(initial, state, end.accepted, recordings)
            return floating(saved), (last, [own.filled for own in recordings])

        _, changes, (last, counts) = jax.jvp(outputs, (parameters,), (tangents,), has_aux=True)
        is_same = _meets_the_same_events(last, end)
        for recorder, count, own in zip(integrator.problem.recorders, counts, recorded):
            if isinstance(recorder, AtTimes):
                is_same &= count >= own.filled
        is_whole = jnp.where(is_refined, is_same, last.status == causes.NONE)
        is_whole |= end.status != causes.NONE
        changes = jax.tree.map(lambda d: jnp.where(is_whole, d, jnp.nan), changes)
        return changes, ~is_whole

    blank = floating(integrator.finish(initial, end.step_state, end.accepted, recorded))
    return refined_if_possible(run, jax.tree.map(jnp.zeros_like, blank), end)


def probed_run(
    integrator: Integrator,
    end: LoopState,
    solved: Solved,
    is_refined: Array,
    log: StepLog | None = None,
) -> tuple[LoopState, StepLog | None]:
    """With a probe in all that the solve depends on. It saves nothing, but fills any `log`."""
    surveyed = solved.surveyed(*Surveyed.inputs_of(integrator), end, is_refined)
    probe, first = surveyed.probe()
    problem = integrator.problem

    def turn(before: LoopState, log: StepLog | None, running: Array) -> tuple:
        after, h_abs = probe.advance(lambda own: own, before, running)
        if log is not None:
            log = log.appended(problem, before, after, h_abs)
            is_full = is_running(after) & (after.attempts >= problem.max_steps)
            after = after._replace(status=jnp.where(is_full, causes.STEP_LIMIT, after.status))
        return probe.control.stopping_with_failure(after), log

    return until_done(problem, turn, first, log, None)


class RefinedSteps(NamedTuple):
    """For dense output, whose derivative has no more segments than it has itself."""

    log: StepLog
    is_refined: Array

    @classmethod
    def of(cls, integrator: Integrator, end: LoopState, solved: Solved) -> "RefinedSteps":
        """The solve's own steps serve if the refined ones do not fit in `max_steps`."""
        first = integrator.begin(integrator.initial_state())[0]
        empty = StepLog.empty(integrator.problem, first)

        def run(is_refined: Array) -> tuple[RefinedSteps, Array]:
            last, log = probed_run(integrator, end, solved, is_refined, empty)
            assert log is not None
            return cls(log, is_refined), ~_meets_the_same_events(last, end)

        return refined_if_possible(run, cls(empty, jnp.array(False)), end)
