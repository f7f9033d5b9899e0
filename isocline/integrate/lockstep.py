"""How many members of a batch should step together."""

import math
from typing import Any

import jax

from .._plumbing import as_integer, equations
from .._plumbing.schedules import Schedule
from ..solvers.base import AbstractSolver
from ..solvers.system import System

# A matrix of this many entries in the field is better multiplied by all members at once.
_LARGE_MATRIX = 256
# Members in step share the cost of starting each operation, until they hold this many numbers.
_MOST_MEMBERS, _MOST_NUMBERS = 64, 2**12
# From this version a CPU runs one member's loop as a single kernel. Only the tiniest steps gain
# more than that by filling its vector registers.
_FUSES_LOOPS, _TINY_STEP, _TINY_MEMBERS = (0, 12), 16, 32


def as_lockstep(lockstep: Any) -> int | str:
    if isinstance(lockstep, str) and lockstep not in ("auto", "all"):
        raise ValueError(f'`lockstep` must be "auto", "all" or a number, not {lockstep!r}.')
    return lockstep if isinstance(lockstep, str) else as_integer(lockstep, "lockstep")


def schedule_for(
    system: System, solver: AbstractSolver, is_adaptive: bool, lockstep: int | str
) -> Schedule:
    if isinstance(lockstep, int):
        return Schedule(lockstep, lockstep)
    # With fixed steps no member waits for another, and all share the times.
    if lockstep == "all" or not is_adaptive or _has_large_product(system):
        return Schedule()
    size = system.layout.size
    numbers = size * (system.breadth if solver.innermost.uses_jacobian else 1)
    if jax.__version_info__ >= _FUSES_LOOPS:
        return Schedule(_TINY_MEMBERS if size < numbers <= _TINY_STEP else 1)
    return Schedule(max(min(_MOST_MEMBERS, _MOST_NUMBERS // numbers), 1))


def _has_large_product(system: System) -> bool:
    return any(
        equation.primitive.name == "conv_general_dilated"
        or (
            equation.primitive.name == "dot_general"
            and max(math.prod(var.aval.shape) for var in equation.invars) >= _LARGE_MATRIX  # pyright: ignore[reportAttributeAccessIssue]
        )
        for equation in equations(system.field.jaxpr)
    )
