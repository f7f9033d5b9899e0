"""Running a surveyed solve again, in steps that are refined for its derivative."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import vary_like, while_loop
from ..._plumbing.derivatives import Leaves
from ...errors import causes
from ..events.handler import ConditionHandler
from ..loop.loop import until_done
from ..loop.state import InitialState, LoopState
from ..output.recorders import AtTimes, Recording
from ..setup.integrator import Integrator, Outputs
from .base import floating
from .error_control import Surveyed
from .following import Landmarks
from .replay import StepLog
from .survey import Survey, Surveyor

Tree = TypeVar("Tree")
IntegratorOf = Callable[[Leaves], Integrator]

# A derivative in steps that are too long is still given, up to this many times its tolerance.
_MOST_ERROR = 300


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


def solve_and_survey(
    integrator: Integrator, initial: InitialState
) -> tuple[LoopState, list[Recording], Solved]:
    own = integrator.problem.recorders
    recorders = [*own, *Landmarks.recorders(integrator.problem), Surveyor("survey")]
    surveying = integrator.with_problem(recorders=recorders)
    end, recordings = surveying.run(initial)
    landmarks = Landmarks.among(surveying.problem, recordings)
    return end, recordings[: len(own)], Solved(recordings[-1].entries, landmarks)


def refined_if_possible(
    run: Callable[[Array], tuple[Tree, Array]], blank: Tree, end: LoopState, may_stray: bool
) -> Tree:
    """`run(is_refined)` gives a result, and whether it strayed from the solve that got to `end`.

    If it did, it is repeated without refinement. So is a solve that failed.
    """
    succeeded = end.status == causes.NONE
    if not may_stray:
        return run(succeeded)[0]

    def turn(carry: tuple[Tree, Array, Array]) -> tuple[Tree, Array, Array]:
        result, has_strayed = run(carry[1])
        return vary_like((result, jnp.array(False), carry[1] & has_strayed), end)

    return while_loop(lambda carry: carry[2], turn, (blank, succeeded, jnp.array(True)), end)[0]


def may_stray(integrator: Integrator) -> bool:
    """An event that comes within the tolerances of not happening may be met by one run alone."""
    return isinstance(integrator.problem.events, ConditionHandler)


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
        return changes, ~is_whole & (last.status != causes.STEP_LIMIT)

    blank = floating(integrator.finish(initial, end.step_state, end.accepted, recorded))
    return refined_if_possible(run, jax.tree.map(jnp.zeros_like, blank), end, may_stray(integrator))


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
        log = log and log.appended(problem, before, after, h_abs)
        return probe.control.stopping_with_failure(after), log

    return until_done(problem, turn, first, log, None)


class RefinedSteps(NamedTuple):
    """For dense output, whose derivative has no more segments than it has itself."""

    log: StepLog
    is_refined: Array
    is_enough: Array  # for the derivative

    @classmethod
    def of(cls, integrator: Integrator, end: LoopState, solved: Solved) -> "RefinedSteps":
        """The solve's own steps serve if the refined ones do not fit in `max_steps`."""
        problem = integrator.problem
        coarsening = int(_MOST_ERROR ** (1 / problem.solver.order(None)))
        empty = StepLog.empty(problem, integrator.begin(integrator.initial_state())[0])

        def turn(carry: tuple[RefinedSteps, Array]) -> tuple[RefinedSteps, Array]:
            (_, is_refined, is_enough), _ = carry
            last, log = probed_run(integrator, end, solved, is_refined, empty)
            assert log is not None
            fits = _meets_the_same_events(last, end) & (last.attempts <= problem.max_steps)
            is_repeated = is_refined & ~fits
            is_enough &= ~is_repeated | (last.attempts // coarsening <= end.attempts)
            return vary_like((cls(log, is_refined & fits, is_enough), is_repeated), end)

        first = cls(empty, end.status == causes.NONE, jnp.array(True)), jnp.array(True)
        return while_loop(lambda carry: carry[1], turn, first, end)[0]
