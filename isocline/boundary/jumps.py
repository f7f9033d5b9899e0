"""The warning that a derivative misses how a jump of the field moves along the mesh."""

from .._plumbing.arguments import warn_user
from .._plumbing.derivatives import Leaves
from .._plumbing.watching import Follower, Operation, follow
from ..system.switches import SMOOTH, THRESHOLDS
from .problem import Problem

# A value varies along the mesh, or changes with what is differentiated.
_VARIES, _MOVES = 1, 2


def warn_of_moving_jumps(problem: Problem, moved: Leaves) -> None:
    def moves(x: object) -> int:
        return _MOVES * any(x is own for own in moved)

    field, thresholds = problem.field, _Thresholds()
    time, state = _VARIES | moves(problem.span.ends), _VARIES | _MOVES
    follow(field, [*map(moves, field.constants), time, state], thresholds)
    if thresholds.is_found:
        warn_user(
            "`f` compares the time or the state with something, and that place moves with what is "
            "differentiated. If `f` jumps there, the derivative is wrong: smooth the jump with "
            "`tanh`, or map each layer to a fixed interval. For a kink, use `jnp.maximum`."
        )


class _Thresholds(Follower):
    is_found = False

    def enters(self, call: Operation) -> bool:
        return call.name not in SMOOTH

    def flags_after(self, operation: Operation) -> int:
        self.is_found |= operation.name in THRESHOLDS and operation.flags == _VARIES | _MOVES
        return operation.flags
