"""Translate a JAX vector field into scalar source code, for the peers that cannot call JAX.

Each problem is thus written once, and no peer pays for a JAX dispatch in its inner loop.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from .problems import Problem


class Operation(NamedTuple):
    sign: str
    left: "Expression"
    right: "Expression"


Expression = Operation | str | float  # a string names an input

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}
_SIGNS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_REARRANGEMENTS = set(
    "broadcast_in_dim concatenate reshape slice split squeeze stack transpose unstack".split()
)


def python_function(function: Callable, problem: Problem) -> Callable:
    """`function(t, y, args)` as `(t, y) -> array` in plain floats, with the problem's `args`.

    Scalar code avoids NumPy's cost per operation. Only on pleiades, whose field is all whole-array
    operations, would NumPy be faster (about 1.6 times).
    """
    outputs = _trace(function, problem, problem.args.tolist())
    lines = [f"{', '.join(_names('y', problem.y0))}, = y.tolist()"]

    @functools.cache
    def render(node: Expression) -> str:
        if not isinstance(node, Operation):
            return f"({node})"
        value = f"{render(node.left)} {node.sign} {render(node.right)}"
        name = f"v{len(lines)}"
        lines.append(f"{name} = {value}")
        return name

    result = f"array([{', '.join(map(render, outputs.flat))}])"
    lines.append(f"return {result}" + (f".reshape{outputs.shape}" if outputs.ndim > 1 else ""))
    namespace: dict[str, Any] = {"array": np.array}
    exec("\n    ".join(["def function(t, y):", *lines]), namespace)
    return namespace["function"]


def diffsl_source(problem: Problem) -> str:
    """The problem in DiffSL, with `args` as its inputs. LLVM merges the repeated terms."""

    def render(node: Expression) -> str:
        if isinstance(node, str):
            return node
        if not isinstance(node, Operation):
            return f"({np.format_float_positional(node, trim='0')})"
        if node.sign == "**":
            return f"pow({render(node.left)}, {render(node.right)})"
        return f"({render(node.left)} {node.sign} {render(node.right)})"

    def declare(prefix: str, values: np.ndarray) -> str:
        pairs = zip(_names(prefix, values), values.tolist())
        return ", ".join(f"{name} = {render(value)}" for name, value in pairs)

    field = _trace(problem.f, problem, _names("p", problem.args))
    return (
        f"in_i {{ {declare('p', problem.args)} }}\n"
        f"u_i {{ {declare('y', problem.y0)} }}\n"
        f"F_i {{ {', '.join(map(render, field))} }}\n"
    )


def check_translation(translated: Callable, original: Callable, problem: Problem) -> None:
    """Raise unless `translated(t, y)` agrees with `original(t, y, args)` at a generic state."""
    y = np.random.default_rng(0).uniform(0.5, 1.5, problem.y0.shape)
    expected = jax.jit(original)(0.3, y, problem.args)
    np.testing.assert_allclose(translated(0.3, y), expected, rtol=1e-10, err_msg=problem.name)


def _names(prefix: str, values: np.ndarray) -> list[str]:
    return [f"{prefix}{index}" for index in range(len(values))]


def _trace(function: Callable, problem: Problem, args: Sequence[Expression]) -> np.ndarray:
    traced = jax.make_jaxpr(function)(problem.t0, problem.y0, problem.args)
    inputs = [np.array(value, dtype=object) for value in ("t", _names("y", problem.y0), args)]
    (outputs,) = _interpret(traced, inputs)
    return outputs.astype(object)


def _interpret(closed_jaxpr: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Run a jaxpr on arrays that hold either numbers or, with dtype `object`, expressions."""
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed_jaxpr.consts, *inputs]))

    def read(variable: Any) -> np.ndarray:
        return np.asarray(variable.val if isinstance(variable, Literal) else values[variable])

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results if isinstance(results, list) else [results]))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: Any, operands: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    name, params = equation.primitive.name, equation.params

    def bind(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(x) for x in jax.tree.leaves(equation.primitive.bind(*arrays, **params))]

    if name == "jit":
        return _interpret(params["jaxpr"], operands)
    if all(operand.dtype != object for operand in operands):
        return bind(operands)
    if name in _REARRANGEMENTS:
        # JAX moves the positions about, and the expressions follow them.
        pool = np.concatenate([operand.astype(object).ravel() for operand in operands])
        starts = np.cumsum([0] + [operand.size for operand in operands])
        positions = [
            start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, operands)
        ]
        return [pool[moved.ravel()].reshape(moved.shape) for moved in bind(positions)]
    if name in _SIGNS:
        return _elementwise(_SIGNS[name], *operands)
    if name == "neg":
        return _elementwise("*", np.array(-1.0), operands[0])
    if name == "integer_pow" and params["y"] > 0:
        return functools.reduce(functools.partial(_elementwise, "*"), operands * params["y"])
    if name == "reduce_sum" and len(params["axes"]) == 1:
        terms = np.moveaxis(operands[0], params["axes"][0], 0)
        slices = [terms[index, ...] for index in range(len(terms))]
        return functools.reduce(functools.partial(_elementwise, "+"), slices)
    if name == "select_n" and operands[0].dtype == bool:
        return np.where(operands[0], operands[2], operands[1])
    if name == "convert_element_type":
        return operands[0]
    raise NotImplementedError(f"No scalar translation of the JAX primitive {name!r}.")


def _elementwise(sign: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    left, right = np.broadcast_arrays(left.astype(object), right.astype(object))
    result = np.empty(left.shape, dtype=object)
    for index in np.ndindex(left.shape):
        result[index] = _combine(sign, left[index], right[index])
    return result


def _combine(sign: str, left: Expression, right: Expression) -> Expression:
    """`left sign right`, less the work that someone writing it by hand would leave out."""
    if isinstance(left, float) and isinstance(right, float):
        return _ARITHMETIC[sign](left, right)
    if (sign, left) in (("*", 0), ("/", 0)) or (sign, right) == ("*", 0):
        return 0.0
    if sign == "-" and left == right:
        return 0.0
    if (sign, left) in (("+", 0), ("*", 1)):
        return right
    if (sign, right) in (("+", 0), ("-", 0), ("*", 1), ("/", 1)):
        return left
    return Operation(sign, left, right)
