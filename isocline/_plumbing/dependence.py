"""How the result of a program depends on its inputs, as far as its operations prove."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ..native import jaxprs
from ..native.operations import COMPARISONS, LIBRARY_FUNCTIONS
from .programs import CALLBACKS

# For each entry of an array: the one place in the inputs that it depends on, or one of these.
_NONE, _MANY = -1, -2
_ENTRYWISE = {
    *COMPARISONS,
    *LIBRARY_FUNCTIONS,
    *"abs add and clamp convert_element_type copy div fence integer_pow logistic max min".split(),
    *"mul neg not or pvary rsqrt select_n sign sqrt square stop_gradient sub".split(),
}
_ABRUPT = (*CALLBACKS, *"abs atan2 ceil clamp floor max min rem round sign stop_gradient".split())


def is_smooth(jaxpr: Jaxpr) -> bool:
    """Whether it is sure to have no jump or kink, and to hide no part of its derivative."""

    def is_float(variable: Any) -> bool:
        return jnp.issubdtype(variable.aval.dtype, jnp.inexact)

    return not any(
        own.primitive.name in _ABRUPT
        or (any(map(is_float, own.invars)) and not all(map(is_float, own.outvars)))
        for own in jaxprs.equations(jaxpr)
    )


def calls(jaxpr: Jaxpr, name: str) -> bool:
    """Whether it calls a jitted function of that name."""
    return any(_is_call(own, name) for own in jaxprs.equations(jaxpr))


def only_passes_on(jaxpr: Jaxpr, name: str) -> bool:
    """Whether its result is that of one such call, with no entry changed, added or repeated."""
    passed: list = []
    for own in jaxpr.eqns:
        is_kept = own.primitive.name in ("convert_element_type", *_MOVES) and _keeps_size(own)
        operands = set(map(id, own.invars))
        is_kept &= len(operands) == len(own.invars) and operands <= set(map(id, passed))
        if is_kept or (_is_call(own, name) and not passed):
            passed += own.outvars
    return all(any(var is own for own in passed) for var in jaxpr.outvars)


def _is_call(equation: JaxprEqn, name: str) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == name


def _keeps_size(equation: JaxprEqn) -> bool:
    sizes = [sum(math.prod(_shape(x)) for x in own) for own in (equation.invars, equation.outvars)]
    return sizes[0] == sizes[1]


def is_entrywise(jaxpr: Jaxpr, count: int) -> bool:
    """Whether each entry of its result depends only on that entry of its last `count` inputs."""
    moved = [np.arange(_shape(var)[0]) for var in jaxpr.invars[-count:]]
    (result,) = _places(
        jaxpr, [np.broadcast_to(_NONE, _shape(x)) for x in jaxpr.invars[:-count]] + moved
    )
    return bool(np.all((result == _NONE) | (result == np.arange(result.size))))


def _places(jaxpr: Jaxpr, inputs: list[np.ndarray]) -> list[np.ndarray]:
    places: dict = dict(zip(jaxpr.invars, inputs))

    def read(var: Any) -> np.ndarray:
        is_moved = not isinstance(var, Literal) and var in places
        return places[var] if is_moved else np.broadcast_to(_NONE, _shape(var))

    for own in jaxpr.eqns:
        operands = list(map(read, own.invars))
        if any(np.any(x != _NONE) for x in operands):
            places.update(zip(own.outvars, _through(own, operands)))
    return list(map(read, jaxpr.outvars))


def _shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def _through(equation: JaxprEqn, operands: list[np.ndarray]) -> list[np.ndarray]:
    name, params, shape = equation.primitive.name, equation.params, _shape(equation.outvars[0])
    if name in _ENTRYWISE:
        merged = np.full(shape, _NONE)
        for own in operands:
            agrees = (own == _NONE) | (own == merged)
            merged = np.where(merged == _NONE, own, np.where(agrees, merged, _MANY))
        return [merged]
    if name == "jit":
        return _places(jaxprs.opened(params["jaxpr"])[0], operands)
    if name in _MOVES and not (name == "reshape" and params["dimensions"]):
        return _MOVES[name](operands, shape, params)
    return [np.broadcast_to(_MANY, _shape(var)) for var in equation.outvars]


def _sliced(operands: list, _: tuple, params: dict) -> list:
    strides = params["strides"] or [1] * operands[0].ndim
    return [
        operands[0][tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    ]


def _broadcast(operands: list, shape: tuple, params: dict) -> list:
    new_axes = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return [np.broadcast_to(np.expand_dims(operands[0], new_axes), shape)]


_MOVES: dict[str, Callable[[list, tuple, dict], list]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda xs, _, params: [np.concatenate(xs, params["dimension"])],
    "reshape": lambda xs, shape, _: [xs[0].reshape(shape)],
    "slice": _sliced,
    "split": lambda xs, _, p: np.split(xs[0], np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda xs, shape, _: [xs[0].reshape(shape)],
    "stack": lambda xs, _, params: [np.stack(xs, params["axis"])],
}
