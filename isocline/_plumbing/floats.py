"""Whether Python floats can be traced, and a function still compute what it would from them."""

import math
import operator
import struct
from collections.abc import Callable, Sequence

import jax
import numpy as np

from .tracing import ScalarStep, Traced

_OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "pow": math.pow,
    "integer_pow": math.pow,
    "convert_element_type": float,
}
_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_MOST_ERROR = 16 * float(np.finfo(np.float32).eps)


class NeedsDoubles(Exception):
    """These floats must stay Python's own, for single precision would spoil them."""


class FloatArithmetic:
    """What the user's functions compute from the floats alone.

    Python would do that in double precision, and without x64 a traced program does it in single.
    There the square of Planck's constant is zero.
    """

    def __init__(self, may_be_differentiated: bool):
        self._may_be_differentiated = may_be_differentiated
        self._programs: list[list[ScalarStep]] = []

    def note(self, function: Traced, tracers: Sequence, floats: Sequence[float]) -> None:
        """Of a function that was traced with `tracers` in place of the `floats`."""
        if function.calls_host() or (self._may_be_differentiated and function.has_custom_rule()):
            raise TypeError("Python code that runs later may have closed over a traced float.")
        if not jax.config.jax_enable_x64:  # pyright: ignore[reportAttributeAccessIssue]
            self._programs.append(function.scalar_steps(tracers, _OPERATIONS))
            self.require_accurate(floats)

    def require_accurate(self, floats: Sequence[float]) -> None:
        if not all(_suits_float32(steps, floats) for steps in self._programs):
            raise NeedsDoubles


def _suits_float32(steps: list[ScalarStep], floats: Sequence[float]) -> bool:
    if not all(name in _OPERATIONS for name, _ in steps):
        return False
    try:
        doubles, singles = (_values(steps, floats, rounded) for rounded in (float, _single))
    except (ArithmeticError, ValueError):
        return False
    is_outside = any(0 < abs(x) < _LEAST or _MOST < abs(x) < math.inf for x in doubles)
    is_spoilt = any(abs(x - y) > _MOST_ERROR * abs(x) for x, y in zip(doubles, singles))
    return not (is_outside or is_spoilt)


def _values(steps: list[ScalarStep], floats: Sequence[float], rounded: Callable) -> list[float]:
    """The floats, the results of the steps, and their operands."""
    values, operands = list(map(rounded, floats)), []
    for name, places in steps:
        given = [values[x] if isinstance(x, int) else rounded(x) for x in places]
        values.append(rounded(_OPERATIONS[name](*given)))
        operands += given
    return values + operands


def _single(x: float) -> float:
    return struct.unpack("f", struct.pack("f", x))[0]
