"""What a benchmark run covers, and how thoroughly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .problems import PROBLEMS, Problem
from .report import MemoryTarget, Target
from .sbml.catalogue import Entry
from .solvers import SOLVERS, Solver

SMALL = tuple(name for name, problem in PROBLEMS.items() if problem.y0.size <= 28)
# Only the gradient suite has these two.
NEURAL_ODE, LARGE_STATE = "neural_ode", "large_state"
NETWORK, EVERYDAY, SCALING, LINEAR_ALGEBRA = "network", "everyday", "scaling", "matrices"
PUBLISHED, REACTIONS, METHANE = "published", "reactions", "methane"
LARGE = ("brusselator_1d", "brusselator_2d")
SDES, NEURAL_CDE = ("ornstein_uhlenbeck", "three_noises"), "neural_cde"
DDES = ("mackey_glass", "delayed_oregonator")
PROBLEM_NAMES = (
    *SMALL,
    NETWORK,
    PUBLISHED,
    REACTIONS,
    METHANE,
    EVERYDAY,
    *LARGE,
    SCALING,
    NEURAL_ODE,
    LARGE_STATE,
    *SDES,
    NEURAL_CDE,
    *DDES,
    LINEAR_ALGEBRA,
)
STIFF_TARGET_PROBLEMS = ("robertson", "hires", "orego", "pollution")


@dataclass(frozen=True)
class Settings:
    problems: Sequence[str]
    libraries: Sequence[str]
    rounds: int
    compile_rounds: int
    whole_curves: bool  # or only the tolerances that give errors near the target
    only_for: Sequence[Target | MemoryTarget] | None  # measure nothing that these do not need
    models: Sequence[Entry] | None  # of the published suite, which is skipped without them
    model_gradients: bool
    species: Sequence[int]  # the sizes of the networks suite

    def cases(self) -> Iterator[tuple[Problem, Solver]]:
        for name in self.problems:
            if name not in SMALL:
                continue
            for solver in SOLVERS:
                selected = solver.library in self.libraries and solver.suits(PROBLEMS[name])
                needed = self.only_for is None or any(
                    name in target.problems and solver.label in (*target.ours, *target.peers)
                    for target in self.only_for
                )
                if selected and needed:
                    yield PROBLEMS[name], solver
