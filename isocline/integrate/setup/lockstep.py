"""How many members of a batch should step together."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ..._plumbing import as_integer, equations, is_product
from ..._plumbing.schedules import Schedule
from ...solvers.stepper import Stepper
from ...system.system import System

# A matrix of this many entries in the field is better multiplied by all members at once.
_LARGE_MATRIX = 256
# Members in step share the cost of starting each operation, until they hold this many numbers.
_MOST_MEMBERS, _MOST_NUMBERS = 64, 2**12
# From this version a CPU runs one member's loop as a single kernel. Only the tiniest steps gain
# more than that by filling its vector registers.
_FUSES_LOOPS, _TINY_STEP, _TINY_MEMBERS = (0, 12), 16, 32
_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "reduce_scatter")


def as_lockstep(lockstep: Any) -> int | str:
    if isinstance(lockstep, str) and lockstep not in ("auto", "all"):
        raise ValueError(f'`lockstep` must be "auto", "all" or a number, not {lockstep!r}.')
    return lockstep if isinstance(lockstep, str) else as_integer(lockstep, "lockstep")


def schedule_for(
    system: System, solver: Stepper, is_adaptive: bool, lockstep: int | str
) -> Schedule:
    if is_adaptive and _couples_members(system):
        raise ValueError(
            "The field combines the members of a batch, as `psum` or batch normalisation does, but "
            "with adaptive steps each member is at a time of its own. Solve the whole batch as one "
            "state, or take fixed steps."
        )
    if isinstance(lockstep, int):
        return Schedule(lockstep, lockstep)
    # With fixed steps no member waits for another, and all share the times.
    if lockstep == "all" or not is_adaptive or _has_large_product(system):
        return Schedule()
    size = system.layout.size
    numbers = size * (system.jacobian_cost if solver.traits.uses_jacobian else 1)
    if jax.__version_info__ >= _FUSES_LOOPS:
        return Schedule(_TINY_MEMBERS if size < numbers <= _TINY_STEP else 1)
    return Schedule(max(min(_MOST_MEMBERS, _MOST_NUMBERS // numbers), 1))


def _couples_members(system: System) -> bool:
    """Whether the time or the state reaches an operation over an axis of an enclosing batch."""
    jaxpr = system.field.jaxpr
    moving = set(map(id, jaxpr.invars))
    for step in jaxpr.eqns:
        if any(id(var) in moving for var in step.invars):
            moving.update(map(id, step.outvars))
            if _is_collective(step):
                return True
    return False


def _is_collective(step: JaxprEqn) -> bool:
    if step.primitive.name.startswith(_COLLECTIVES):
        axes = jax.tree.leaves([step.params.get("axes"), step.params.get("axis_name")])
        return not all(isinstance(axis, int) for axis in axes)
    inner = (own for body in jaxprs_in_params(step.params) for own in body.eqns)
    return step.primitive.name != "shard_map" and any(map(_is_collective, inner))


def _has_large_product(system: System) -> bool:
    def is_large(operand: Any) -> bool:
        size = operand.aval.size  # it can be symbolic under `jax.export`
        return not isinstance(size, int) or size >= _LARGE_MATRIX

    return any(
        equation.primitive.name == "conv_general_dilated"
        or (is_product(equation) and any(map(is_large, equation.invars)))
        for equation in equations(system.field.jaxpr)
    )
