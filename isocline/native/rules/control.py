"""Calls, branches and loops."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from .. import flow, jaxprs
from ..arrays import (
    Array,
    Mutable,
    Uniform,
    Value,
    broadcast,
    computed,
    parts_of,
    regrouped,
    view,
)
from ..builder import Builder
from ..indices import Index, flat
from ..program import BOOL, INDEX, Node, Unsupported
from ..translation import DIFFERENTIATED_BY_JAX, real_dtype, rule, translate
from .elementwise import chosen
from .reductions import reduction
from .shapes import stacked

# A call of more operations than this becomes a function, so that many calls share one copy.
MOST_INLINED = 120
_LONGEST_WRITTEN_OUT = 2**10
SUBROUTINE = "subroutine"  # the name of a `jit` that always becomes a function


def are_complex(variables: Sequence) -> list[bool]:
    return [var.aval.dtype.kind == "c" for var in variables]


def part_types(variables: Sequence) -> list[flow.Type]:
    """Of the real arrays that stand for them."""
    types = [jaxprs.type_of(var.aval) for var in variables]
    return [(shape, real_dtype(t)) for shape, t in types for _ in range(1 + (t.kind == "c"))]


def on_parts(program: Any, b: Builder, *parts: Array) -> list[Array]:
    """`translate`, between real arrays."""
    inputs = regrouped(parts, are_complex(jaxprs.opened(program)[0].invars))
    return parts_of(translate(b, program, inputs))


@rule("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
def _call(b: Builder, equation: JaxprEqn, *operands: Value) -> list[Value]:
    params = equation.params
    program = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    is_long = len(jaxprs.opened(program)[0].eqns) > MOST_INLINED
    if not is_long and params.get("name") != SUBROUTINE:
        return translate(b, program, operands)
    return flow.outlined_values(b, program, lambda b, *xs: translate(b, program, xs), operands)


DIFFERENTIATED_BY_JAX.update(["custom_jvp_call", "custom_vjp_call", "custom_linear_solve"])


@rule("custom_linear_solve")
def _linear_solve(b: Builder, equation: JaxprEqn, *operands: Value) -> list[Value]:
    counts = equation.params["const_lengths"]
    own = operands[counts.matvec + counts.vecmat :][: counts.solve]
    return translate(b, equation.params["jaxprs"].solve, [*own, *operands[sum(counts) :]])


@rule("platform_index")
def _platform_index(b: Builder, equation: JaxprEqn) -> Array:
    served = [own is None or "cpu" in own for own in equation.params["platforms"]]
    if not any(served):
        raise Unsupported("it has no branch for a CPU")
    return Uniform(b, b.constant(served.index(True), part_types(equation.outvars)[0][1]))


@rule("cond")
def _cond(b: Builder, equation: JaxprEqn, index: Array, *operands: Value) -> list[Value]:
    branches, which = equation.params["branches"], index.item()
    types = part_types(equation.outvars)

    def taken(i: int) -> list[Array]:
        return parts_of(translate(b, branches[i], operands))

    def from_branch(i: int) -> list[Array]:
        if i == len(branches) - 1:
            return taken(i)
        goes_on = b.convert(which, BOOL) if i == 0 else b.op("ne", which, i)
        return flow.branch(b, goes_on, lambda: from_branch(i + 1), lambda: taken(i), types)

    if b.writes_out and which.op != "constant" and not any(map(_may_not_end, branches)):
        cases = zip(*map(taken, range(len(branches))))
        results = [chosen(b, index, list(own)) for own in cases]
    else:
        results = from_branch(0)
    return regrouped(results, are_complex(equation.outvars))


def _may_not_end(program: Any) -> bool:
    """Whether it is unsafe to run where it was not chosen."""
    equations = jaxprs.equations(program)
    return any(e.primitive.name == "while" or jaxprs.is_composite(e) for e in equations)


def _ready(values: Sequence[Value]) -> list[Array]:
    """For a loop to read in every turn."""
    return list(map(computed, parts_of(values)))


@rule("while")
def _while(b: Builder, equation: JaxprEqn, *operands: Value) -> list[Value]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    of_test, of_body = _ready(operands[:first]), _ready(operands[first:second])

    def test(carry: list[Array]) -> Array:
        return on_parts(params["cond_jaxpr"], b, *of_test, *carry)[0]

    def body(carry: list[Array]) -> list[Array]:
        return on_parts(params["body_jaxpr"], b, *of_body, *carry)

    if jaxprs.opened(params["cond_jaxpr"])[0].outvars[0].aval.shape:  # pyright: ignore[reportAttributeAccessIssue]
        test, body = _for_members(b, test, body)
    results = flow.loop(b, parts_of(operands[second:]), lambda own: test(own).item(), body)
    return regrouped(results, are_complex(equation.outvars))


def _for_members(b: Builder, test: Any, body: Any) -> tuple[Any, Any]:
    """Under `vmap` a loop runs while any member's test holds, and the others stand still."""

    def any_member(carry: list[Array]) -> Array:
        each = test(carry)
        return reduction(b, "or", lambda _, k: each.at(k), (), each.shape, BOOL, each.cost, True)

    def masked(carry: list[Array]) -> list[Array]:
        each = computed(test(carry))
        return [
            chosen(b, broadcast(each, old.shape, range(len(each.shape))), [old, new])
            for old, new in zip(carry, body(carry))
        ]

    return any_member, masked


@rule("scan")
def _scan(b: Builder, equation: JaxprEqn, *operands: Value) -> list[Value]:
    params, (first, carried) = equation.params, jaxprs.scan_counts(equation)
    length, fixed, xs = params["length"], _ready(operands[:first]), operands[first + carried :]
    carry, xs = parts_of(operands[first : first + carried]), _ready(xs)
    count, types = len(carry), part_types(equation.outvars[carried:])

    def step(turn: Index, carry: list[Array]) -> tuple[Index, list[Array], list[Array]]:
        i = length - 1 - turn if params["reverse"] else turn
        rows = [view(x, x.shape[1:], lambda at: (i, *at)) for x in xs]
        results = on_parts(params["jaxpr"], b, *fixed, *carry, *rows)
        return i, results[:count], results[count:]

    if length == 1 or (b.writes_out and 0 < length <= _LONGEST_WRITTEN_OUT):
        rows: list = [None] * length
        for turn in range(length):
            i, carry, own = step(turn, carry)
            rows[i], carry = own, list(map(computed, carry))  # pyright: ignore[reportCallIssue, reportArgumentType]
        ys = [stacked(own, 0) for own in zip(*rows)]
    else:
        outputs = [Mutable(b, math.prod(shape), dtype, False) for shape, dtype in types]

        def body(own: list[Array]) -> list[Array]:
            turn = own[0].item()
            i, carry, rows = step(b.index(turn), own[1:])
            for output, row, (shape, _) in zip(outputs, rows, types):
                output.write(row, lambda at, shape=shape: flat((i, *at), shape))
            return [Uniform(b, b.add(turn, 1)), *carry]

        def test(own: list[Array]) -> Node:
            return b.op("lt", own[0].item(), length)

        if length:
            _, *carry = flow.loop(b, [Uniform(b, b.constant(0, INDEX)), *carry], test, body)
        ys = [output.done(shape) for output, (shape, _) in zip(outputs, types)]
    return regrouped([*carry, *ys], are_complex(equation.outvars))
