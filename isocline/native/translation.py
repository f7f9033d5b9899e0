"""From a jaxpr to scalars and loops, by a rule for each primitive."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from . import jaxprs
from .arrays import (
    Array,
    Complex,
    Formula,
    Uniform,
    Value,
    computed,
    constant,
    is_small,
    mapped,
    parts_of,
)
from .builder import Builder
from .program import Unsupported

# Takes the builder, the equation and its operands. Gives its result, or a list if there are many.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# The primitives whose derivative is not that of their rule's scalar operations, so JAX is asked.
DIFFERENTIATED_BY_JAX: set[str] = set()

# A formula that several operations read is computed again by each up to this cost, and one that a
# single operation reads up to that.
_MOST_REPEATED, _MOST_FUSED = 3, 48


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def known(b: Builder, values: Any, aval: Any) -> Value:
    shape, dtype = jaxprs.type_of(aval)
    if not shape and dtype.kind != "c":
        return Uniform(b, b.constant(np.asarray(values).astype(dtype), dtype))
    values = np.asarray(values, dtype)
    if dtype.kind == "c":
        return Complex(constant(b, values.real), constant(b, values.imag))
    return constant(b, values)


def translate(b: Builder, program: Any, operands: Sequence[Value]) -> list[Value]:
    """The results of a jaxpr, whose operations are written into `b`."""
    jaxpr, constants = jaxprs.opened(program)
    fixed = [known(b, values, var.aval) for var, values in zip(jaxpr.constvars, constants)]
    inputs = zip([*jaxpr.constvars, *jaxpr.invars], [*fixed, *operands], strict=True)
    equations, readers = _needed(jaxpr)
    values: dict = {var: _settled(value, readers[var]) for var, value in inputs}

    def read(var: Any) -> Value:
        return known(b, var.val, var.aval) if isinstance(var, Literal) else values[var]

    for equation in equations:
        try:
            results = _apply(b, equation, jaxpr, list(map(read, equation.invars)))
        except Unsupported as error:
            error.path = (equation, *error.path)
            raise
        for var, result in zip(equation.outvars, results, strict=True):
            if var in readers:
                values[var] = _settled(result, readers[var])
    return list(map(read, jaxpr.outvars))


def side_effect(jaxpr: Jaxpr) -> Unsupported | None:
    """A callback, or an operation over an enclosing batch, if the program has one."""
    if not jaxpr.effects:
        return None
    error = Unsupported("it reaches outside the solve")
    error.path = tuple(equation for equation in jaxprs.equations(jaxpr) if equation.effects)[-1:]
    return error


def _needed(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], collections.Counter]:
    """The equations that the results depend on, and how many of them read each variable."""
    if effect := side_effect(jaxpr):
        raise effect
    readers = collections.Counter(x for x in jaxpr.outvars if not isinstance(x, Literal))
    needed = []
    for equation in reversed(jaxpr.eqns):
        if any(var in readers for var in equation.outvars):
            needed.append(equation)
            for var in {x for x in equation.invars if not isinstance(x, Literal)}:
                readers[var] += 1
    return needed[::-1], readers


def _settled(value: Value, readers: int) -> Value:
    if isinstance(value, Complex):
        return Complex(*(_settled(part, 2 * readers) for part in value))  # pyright: ignore[reportArgumentType]
    if not isinstance(value, Formula) or not value.cost or not readers:
        return value
    is_dear = value.cost > (_MOST_REPEATED if readers > 1 else _MOST_FUSED)
    return computed(value) if is_dear or is_small(value.b, value.shape) else value


def _apply(b: Builder, equation: JaxprEqn, around: Jaxpr, operands: list[Value]) -> Sequence[Value]:
    name, is_composite = equation.primitive.name, jaxprs.is_composite(equation)
    if name not in RULES and not is_composite:
        raise Unsupported("the compiler has no rule for it")
    types = [jaxprs.type_of(var.aval) for var in equation.outvars]
    if all(0 in shape for shape, _ in types):
        return [known(b, np.zeros(*own), var.aval) for own, var in zip(types, equation.outvars)]
    if b.order and (is_composite or name in DIFFERENTIATED_BY_JAX):
        order, b.order = b.order, 0
        results = _with_derivatives_of_jax(b, equation, around, operands, order)
        b.order = order
        return results
    if is_composite:
        return translate(b, jaxprs.expansion(equation), operands)
    results = RULES[name](b, equation, *operands)
    return results if equation.primitive.multiple_results else [results]


def _with_derivatives_of_jax(
    b: Builder, equation: JaxprEqn, around: Jaxpr, operands: list[Value], order: int
) -> list[Value]:
    """JAX's tangent is linear in those of the operands. With the operands themselves in their
    place, and held fixed elsewhere, it has the derivative that the chain rule gives the result.
    For each higher `order`, the next term of Taylor's series is added.
    """
    fixed = list(map(held_fixed, operands))
    results = list(_apply(b, equation, around, fixed))
    moving = [i for i, x in enumerate(operands) if any(map(_may_be_active, parts_of([x])))]
    inexact = [i for i, x in enumerate(results) if parts_of([x])[0].dtype.kind == "f"]
    if not moving or not inexact:
        return results
    function, count = jaxprs.alone(equation, around), len(operands)

    def tangents(*xs: Any) -> list:
        def of_moving(*own: Any) -> list:
            replaced = dict(zip(moving, own))
            outputs = function(*(replaced.get(i, x) for i, x in enumerate(xs[:count])))
            return [outputs[i] for i in inexact]

        def along(function: Callable, directions: Sequence, *own: Any) -> list:
            return jax.jvp(function, own, tuple(directions))[1]

        point = tuple(xs[i] for i in moving)
        total = along(of_moving, xs[count:], *point)
        offsets = [x - at for x, at in zip(xs[count:], point)]
        term = functools.partial(along, of_moving, offsets)
        for k in range(2, order + 1):
            term = functools.partial(along, term, offsets)
            total = [x + change / math.factorial(k) for x, change in zip(total, term(*point))]
        return total

    avals = [var.aval for var in equation.invars]
    try:
        program = jaxprs.traced(tangents, avals + [avals[i] for i in moving])
    except Exception:  # a user's rule may raise anything, and XLA's route will raise it again
        raise Unsupported("it has no forward derivative") from None
    models = translate(b, program, [*fixed, *(operands[i] for i in moving)])
    for i, model in zip(inexact, models):
        results[i] = by_parts(
            lambda x, model: mapped(b.differentiated_as, [x, model], x.shape, x.dtype),
            results[i],
            model,
        )
    return results


def _may_be_active(array: Array) -> bool:
    if array.dtype.kind != "f":
        return False
    return not is_small(array.b, array.shape) or any(node.is_active for node in array.nodes())


def held_fixed(value: Value) -> Value:
    """With no derivative."""

    def held(x: Array) -> Array:
        if not x.b.writes_out or not _may_be_active(x):
            return x
        return mapped(lambda node: x.b.differentiated_as(node, None), [x], x.shape, x.dtype)

    return by_parts(held, value)


def by_parts(function: Callable[..., Any], *values: Value) -> Any:
    """A linear function of real arrays, for complex ones too. Real operands are shared."""
    if not any(isinstance(value, Complex) for value in values):
        return function(*values)
    real, imag = (
        function(*(x[part] if isinstance(x, Complex) else x for x in values)) for part in (0, 1)
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def linear_rule(*names: str) -> Callable[[Rule], Rule]:
    """For an operation that only moves or adds entries."""

    def register(function: Rule) -> Rule:
        @rule(*names)
        def on_parts(b: Builder, equation: JaxprEqn, *operands: Value) -> Any:
            return by_parts(lambda *parts: function(b, equation, *parts), *operands)

        return function

    return register


def result_type(equation: JaxprEqn, index: int = 0) -> tuple[tuple[int, ...], np.dtype]:
    """Its shape, and the type of its entries or of their real parts."""
    aval: Any = equation.outvars[index].aval
    return aval.shape, real_dtype(aval.dtype)


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def require_real(*values: Value) -> list[Array]:
    if any(isinstance(value, Complex) for value in values):
        raise Unsupported("it has no rule for it on complex numbers")
    return list(values)  # pyright: ignore[reportReturnType]
