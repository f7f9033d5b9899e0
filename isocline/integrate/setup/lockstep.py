"""How many members of a batch should step together."""

from typing import Any

from ..._plumbing import FUSES_LOOPS, as_integer
from ..._plumbing.schedules import Schedule
from ...solvers.stepper import Stepper
from ...system.system import System

# A matrix of this many entries in the field is better multiplied by all members at once.
_LARGE_MATRIX = 256
# Members in step share the cost of starting each operation, until they hold this many numbers.
_MOST_MEMBERS, _MOST_NUMBERS = 64, 2**12
# Where a CPU runs one member's loop as a single kernel, only the tiniest steps gain more than that
# by filling its vector registers.
_TINY_STEP, _TINY_MEMBERS = 16, 32


def as_lockstep(lockstep: Any) -> int | str:
    if isinstance(lockstep, str) and lockstep not in ("auto", "all"):
        raise ValueError(f'`lockstep` must be "auto", "all" or a number, not {lockstep!r}.')
    return lockstep if isinstance(lockstep, str) else as_integer(lockstep, "lockstep")


def schedule_for(
    system: System, solver: Stepper, is_adaptive: bool, lockstep: int | str
) -> Schedule:
    if is_adaptive and any(own.couples_members() for own in system.functions):
        raise ValueError(
            "The field combines the members of a batch, as `psum` or batch normalisation does, but "
            "with adaptive steps each member is at a time of its own. Solve the whole batch as one "
            "state, or take fixed steps."
        )
    if isinstance(lockstep, int):
        return Schedule(lockstep, lockstep)
    # With fixed steps no member waits for another, and all share the times.
    has_product = any(own.has_product(_LARGE_MATRIX) for own in system.functions)
    if lockstep == "all" or not is_adaptive or has_product:
        return Schedule()
    size = system.layout.size
    numbers = size * (system.jacobian_cost if solver.traits.uses_jacobian else 1)
    if FUSES_LOOPS:
        return Schedule(_TINY_MEMBERS if size < numbers <= _TINY_STEP else 1)
    return Schedule(max(min(_MOST_MEMBERS, _MOST_NUMBERS // numbers), 1))
