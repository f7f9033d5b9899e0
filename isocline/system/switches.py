"""Whether the field's program switches with time, in a way that a step can pass over unseen.

One switch between two fields that do not read the time is safe: the stages beyond it see it.
"""

import jax.numpy as jnp

from .._plumbing.watching import Follower, Operation, follow
from .system import System

# A value moves with the time, depends on the state, or may turn back as the time goes on.
_TIME, _STATE, _TURNS = 1, 2, 4

THRESHOLDS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "sign"}
_STAIRS = {"floor", "ceil", "round", "rem", "argmin", "argmax"}
_KINKS = {"max", "min", "clamp"}
# These are monotone in each operand, or only move it.
_MONOTONE = _KINKS | set(
    """add sub mul div neg exp exp2 expm1 log log1p sqrt tanh logistic erf broadcast_in_dim
    convert_element_type copy copy_p reshape slice squeeze stop_gradient""".split()
)
# Functions of JAX that compare their argument only to pick a formula.
SMOOTH = set(
    """celu elu hypot i0 leaky_relu log_sigmoid log_softmax logaddexp logaddexp2 logsumexp selu
    sinc softmax softplus""".split()
)


def may_hide_a_pulse(system: System) -> bool:
    if system.is_autonomous:
        return False
    switches = _Switches()
    flags = follow(system.field, [_TIME, _STATE], switches)
    return switches.recurs or len(switches.thresholds) + bool(flags & _TIME) > 1


class _Switches(Follower):
    def __init__(self) -> None:
        self.thresholds: set[frozenset] = set()  # that the time crosses once
        self.recurs = False

    def enters(self, call: Operation) -> bool:
        return bool(call.flags & _TIME) and call.name not in SMOOTH

    def flags_after(self, operation: Operation) -> int:
        name, operands, result, is_repeated, _ = operation
        flags = operation.flags
        if flags & _STATE or not flags & _TIME:
            return flags
        if sum(bool(operand.flags & _TIME) for operand in operands) > 1:
            flags |= _TURNS
        turns, is_scalar = bool(flags & _TURNS), result.size == 1
        if name in THRESHOLDS:
            self.thresholds.add(frozenset(operands))
            self.recurs |= turns or is_repeated or not is_scalar
            return 0
        is_truncated = name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.integer)
        # A rectified wave rests between its pulses. An array of them is a network's layer.
        self.recurs |= name in _STAIRS or is_truncated or (name in _KINKS and turns and is_scalar)
        if result.dtype == bool:  # a test for one instant, or for NaN
            return 0
        return flags if name in _MONOTONE else flags | _TURNS
