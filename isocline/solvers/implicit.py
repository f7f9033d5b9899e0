"""What the solvers that iterate have in common."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jax import Array

from ..errors import causes
from .base import AbstractAdaptiveSolver, Attempt, Span
from .jacobian import linearise
from .reuse import Factorise, Kept, Solved
from .system import System


class AbstractImplicitSolver(AbstractAdaptiveSolver):
    """A method that solves its equations by Newton's iteration. Its state has a member `kept`.

    Attributes:
        root_finder: A `VeryChord` or an Optimistix root finder, whose `rtol` and `atol` bind the
            Newton iteration where they are tighter than the controller's. The rest is unused.
        root_find_max_steps: The most iterations: by default 7, or 50 with fixed steps.
    """

    root_finder: eqx.AbstractVar[Any]
    root_find_max_steps: eqx.AbstractVar[int | None]
    reads_tolerances = True

    def __check_init__(self) -> None:
        most = self.root_find_max_steps
        if most is not None and (not hasattr(most, "__index__") or operator.index(most) < 2):
            raise ValueError(
                f"`root_find_max_steps` must be an integer of at least 2, not {most!r}: it takes "
                "two iterations to see that they converge."
            )

    def next_length(
        self, attempt: Attempt, accepted: Array, attempted: Array, proposed: Array
    ) -> Array:
        converged = attempt.trouble == causes.NONE
        return attempt.state_if_accepted.kept.next_length(attempted, proposed, converged)


def solve_step(
    system: System,
    span: Span,
    y: Array,
    field_value: Callable[[], tuple[Array, int]],
    kept: Kept,
    solve: Callable[[Kept, Array], Solved],
    factorise: Factorise,
    h: Array,
    blank: Array,
) -> tuple[Solved, Kept]:
    """`Kept.tried` for a step from `y`.

    `field_value` gives the implicit part of the field there, and the evaluations that took.
    """
    assert system.newton is not None
    if system.newton.is_persistent:  # it forms its own matrices
        return solve(kept, h != 0), kept

    def linearised() -> tuple[Array, Array]:
        value, evaluations = field_value()
        jacobian, _, quotients = linearise(system.implicit, span.start, span.h, y, value)
        return jacobian, evaluations + quotients

    return kept.tried(solve, linearised, factorise, h, blank)
