"""Adding up the cotangents of a table, in a time that does not grow with its length.

JAX transposes a lookup into an array of zeros with a few entries set, and adds such arrays. Here
each stays a list of updates, which in the end go straight into the total.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from ..native import jaxprs
from .derivatives import Leaves
from .lookups import is_long, is_small_part
from .primitives import zeros_like_aval
from .rows import row, set_row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Update:
    values: Array
    place: list[Array]
    add: Callable[..., Array] = dataclasses.field(metadata={"static": True})  # to a total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sparse:
    """Zeros, but for its updates."""

    updates: list[_Update]
    aval: Any = dataclasses.field(metadata={"static": True})


def accumulated(totals: Leaves, pullback: Callable[[], tuple[Leaves, Any]]) -> tuple[Leaves, Any]:
    """`pullback()`, with the `totals` added to its first result."""
    if not any(map(is_long, totals)):
        terms, others = pullback()
        return list(map(jnp.add, totals, terms)), others
    program, results = jax.make_jaxpr(pullback, return_shape=True)()
    shapes = {own.outvars[0].aval.shape for own in jaxprs.equations(program) if _is_update(own)}  # pyright: ignore[reportAttributeAccessIssue]
    shapes &= {x.shape for x in totals}
    flat = _evaluate(shapes, program)
    count = len(totals)
    others = jax.tree.structure(results[1]).unflatten(map(_dense, flat[count:]))
    return list(map(_plus, totals, flat[:count])), others


def _is_update(equation: JaxprEqn) -> bool:
    place = {"set_row": 2, "dynamic_update_slice": 1, "scatter-add": 2}.get(equation.primitive.name)
    return place is not None and is_small_part(*(equation.invars[i].aval for i in (place, 0)))


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def _plus(total: Array, x: Array | _Sparse) -> Array:
    if not isinstance(x, _Sparse):
        return total + x
    return functools.reduce(lambda y, own: own.add(y, own.values, *own.place), x.updates, total)


def _dense(x: Any) -> Array:
    return _plus(zeros_like_aval(x.aval), x) if isinstance(x, _Sparse) else x


def _evaluate(shapes: Collection, program: Any, *operands: Any) -> list:
    """Arrays of these `shapes` stay sparse for as long as they can."""
    jaxpr, constants = jaxprs.opened(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        given, results = list(map(read, equation.invars)), None
        if equation.primitive.name == "broadcast_in_dim" and _is_zero(equation.invars[0]):
            results = [_Sparse([], equation.outvars[0].aval)]
        elif any(getattr(x.aval, "shape", None) in shapes for x in equation.outvars):
            results = _sparsely(shapes, equation, given)
        if results is None:
            results = jaxprs.alone(equation, jaxpr)(*map(_dense, given))
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars))


def _sparsely(shapes: Collection, equation: JaxprEqn, operands: list) -> list | None:
    name, params, first = (
        equation.primitive.name,
        equation.params,
        operands[0] if operands else None,
    )
    if name == "jit":
        return _evaluate(shapes, params["jaxpr"], *operands)
    if name == "cond" and not params.get("branches_platforms"):
        branches = [
            functools.partial(_evaluate, shapes, x, *operands[1:]) for x in params["branches"]
        ]
        return _switch(first, branches)
    updates = _updates(equation, operands)
    return None if updates is None else [_Sparse(updates, equation.outvars[0].aval)]


def _updates(equation: JaxprEqn, operands: list) -> list[_Update] | None:
    """Those that make up its one result, if that is sparse."""
    name, params = equation.primitive.name, equation.params
    aval: Any = equation.outvars[0].aval
    own = [x.updates if isinstance(x, _Sparse) else None for x in operands]
    is_broadcast = any(getattr(x.aval, "shape", ()) != aval.shape for x in equation.invars)
    if name in ("add", "add_any", "pvary") and None not in own and not is_broadcast:
        return sum(own, [])  # pyright: ignore[reportCallIssue, reportArgumentType]
    if name == "select_n" and not jnp.ndim(operands[0]) and None not in own[1:]:
        return [
            dataclasses.replace(x, values=jnp.where(jnp.int32(operands[0]) == i, x.values, 0))
            for i, case in enumerate(own[1:])
            for x in case or ()
        ]
    if (
        name == "pad"
        and _is_zero(equation.invars[1])
        and is_small_part(equation.invars[0].aval, aval)
    ):
        low, high, interior = zip(*params["padding_config"])
        if min(*low, *high) >= 0 and not any(interior):
            return [_Update(_dense(operands[0]), [], lambda y, x: _add_to_slice(y, x, *low))]
    if not _is_update(equation) or own[0] is None:
        return None
    if name == "scatter-add":
        scatter = functools.partial(equation.primitive.bind, **params)
        return [*own[0], _Update(operands[2], [operands[1]], lambda y, x, at: scatter(y, at, x))]
    if name == "set_row" and not own[0]:
        return [_Update(operands[2], [operands[1]], functools.partial(_add_to_row, **params))]
    return None if own[0] else [_Update(operands[1], operands[2:], _add_to_slice)]


def _add_to_row(total: Array, values: Array, index: Array, axis: int) -> Array:
    return set_row(total, index, row(total, index, axis) + values, axis)


def _add_to_slice(total: Array, values: Array, *corner: Any) -> Array:
    values += lax.dynamic_slice(total, corner, values.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(total, values, corner, allow_negative_indices=False)


def _switch(index: Any, branches: list[Callable[[], list]]) -> list:
    """A result that is sparse in each branch has the updates of all, zero if not taken."""
    traced = [jax.make_jaxpr(branch, return_shape=True)() for branch in branches]
    blanks = [
        jax.tree.structure(results).unflatten(map(zeros_like_aval, program.out_avals))
        for program, results in traced
    ]

    def taken(i: int) -> list:
        program, results = traced[i]
        own = jax.tree.structure(results).unflatten(jaxprs.evaluate(*jaxprs.opened(program)))
        return [
            _Sparse([update for x in choices for update in x.updates], choices[0].aval)
            if all(isinstance(x, _Sparse) for x in choices)
            else _dense(choices[i])
            for choices in zip(*blanks[:i], own, *blanks[i + 1 :])
        ]

    return lax.switch(index, [functools.partial(taken, i) for i in range(len(branches))])
