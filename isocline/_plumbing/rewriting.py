"""Replacing operations in a traced program. What does not change stays the same object."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

# These hold a program of their own, yet are one operation.
_INDIVISIBLE = ("scatter", "reduce", "select_and", "pallas")


def holds_programs(equation: JaxprEqn) -> bool:
    """Whether it is a call, a loop or a branch."""
    name = equation.primitive.name
    holds = any(True for _ in jaxprs_in_params(equation.params)) or name == "custom_linear_solve"
    return holds and not name.startswith(_INDIVISIBLE)


def with_equations(program: Any, change: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """With each of its own equations changed."""
    if not isinstance(program, Jaxpr):
        jaxpr = with_equations(program.jaxpr, change)
        return program if jaxpr is program.jaxpr else program.replace(jaxpr=jaxpr)
    equations = list(map(change, program.eqns))
    return program if _are_same(equations, program.eqns) else program.replace(eqns=equations)


def with_programs(equation: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """With each program that it holds changed."""

    def changed(value: Any) -> Any:
        # Newer versions of JAX have merged the two classes.
        if type(value).__name__ in ("Jaxpr", "ClosedJaxpr"):
            return change(value)
        if isinstance(value, tuple) and not _are_same(parts := list(map(changed, value)), value):
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        return value

    params = {key: changed(value) for key, value in equation.params.items()}
    is_same = _are_same(params.values(), equation.params.values())
    return equation if is_same else equation.replace(params=params)


def _are_same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those))
