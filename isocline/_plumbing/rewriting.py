"""Making one traced program from another. What does not change stays the same object."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params, no_effects

from ..native.jaxprs import alone, equations, evaluate, is_program, opened, replaced

# These hold a program of their own, yet are one operation.
_INDIVISIBLE = ("scatter", "reduce", "select_and", "pallas")
# These are affine in all their operands together.
_AFFINE = set(
    """add add_any broadcast_in_dim concatenate convert_element_type copy dynamic_slice fence
    gather neg pvary reduce_sum reshape rev slice split squeeze stack sub transpose
    unstack""".split()
)


def holds_programs(equation: JaxprEqn) -> bool:
    """Whether it is a call, a loop or a branch."""
    name = equation.primitive.name
    holds = any(True for _ in jaxprs_in_params(equation.params)) or name == "custom_linear_solve"
    return holds and not name.startswith(_INDIVISIBLE)


def with_equations(program: Any, change: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """With each of its own equations changed."""
    own = opened(program)[0].eqns
    changed = list(map(change, own))
    return program if _are_same(changed, own) else replaced(program, changed)


def with_programs(equation: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """With each program that it holds changed."""

    def changed(value: Any) -> Any:
        if is_program(value):
            return change(value)
        if isinstance(value, tuple) and not _are_same(parts := list(map(changed, value)), value):
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        return value

    params = {key: changed(value) for key, value in equation.params.items()}
    is_same = _are_same(params.values(), equation.params.values())
    return equation if is_same else equation.replace(params=params)


def rewritten(program: Any, change: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """With each operation changed, those inside calls, loops and branches included."""

    @functools.cache  # so that a call from many places stays one function
    def inside(program: Any) -> Any:
        return with_equations(program, changed)

    def changed(equation: JaxprEqn) -> JaxprEqn:
        if equation.params.get("policy"):  # a checkpoint's, which knows only JAX's own operations
            return equation
        return with_programs(equation, inside) if holds_programs(equation) else change(equation)

    return inside(program)


def without_logging(jaxpr: Jaxpr) -> Jaxpr | None:
    """Without the operations that give no result. None if another one has an effect."""
    if any(own.effects and own.outvars and not holds_programs(own) for own in equations(jaxpr)):
        return None

    def inside(program: Any) -> Any:
        kept = [
            with_programs(own, inside).replace(effects=no_effects) if own.effects else own
            for own in opened(program)[0].eqns
            if own.outvars
        ]
        return replaced(program, kept, effects=no_effects)

    return inside(jaxpr)


def _are_same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those))


def hoist_constants(jaxpr: Jaxpr, constants: Sequence, arguments: list) -> tuple[Jaxpr, Sequence]:
    """Evaluates now all that depends on `constants` alone, and returns the rest with its constants.

    That takes in the casts of replicated parameters to varying. The transpose of such a cast is a
    sum over devices, which must not land in a loop whose length differs between them.
    """
    flat = jax.make_jaxpr(lambda *xs: evaluate(inlined(jaxpr), constants, *xs))
    jaxpr, own_constants = opened(flat(*arguments))
    known, early, late = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        is_known = all(isinstance(var, Literal) or var in known for var in equation.invars)
        if is_known and not equation.effects:
            known.update(equation.outvars)
            early.append(equation)
        else:
            late.append(equation)
    used = [*(var for equation in late for var in equation.invars), *jaxpr.outvars]
    needed = list(dict.fromkeys(v for v in used if not isinstance(v, Literal) and v in known))

    def rest(values: list, *xs: Any) -> list:
        remainder = Jaxpr([], [*needed, *jaxpr.invars], jaxpr.outvars, late, jaxpr.effects, info)
        return evaluate(remainder, [], *values, *xs)

    info = jaxpr.debug_info.with_unknown_names()
    prelude = Jaxpr([], jaxpr.constvars, needed, early, debug_info=info)
    values = evaluate(prelude, [], *own_constants)
    return opened(jax.make_jaxpr(lambda *xs: rest(values, *xs))(*arguments))


def affine_divisors(jaxpr: Jaxpr, most: int) -> Callable[..., list] | None:
    """The real divisors that are affine in its last argument, as a function of all its inputs.

    None if there are none, or if they take more than `most` operations.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    known: dict[int, Any] = {}
    degrees = [0] * (len(inputs) - 1) + [1]  # of each value, by its place; 2 stands for any other
    steps, divisors = [], {}

    def place_of(value: Any) -> int:
        known[len(degrees)] = value
        degrees.append(0)
        return len(degrees) - 1

    def unfold(jaxpr: Jaxpr, variables: list, given: list[int]) -> list[int]:
        places = dict(zip(variables, given))

        def read(xs: Sequence) -> list[int]:
            return [place_of(x.val) if isinstance(x, Literal) else places[x] for x in xs]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, read(equation.invars)
            if name == "jit":
                inner, constants = opened(equation.params["jaxpr"])
                operands = [*map(place_of, constants), *operands]
                results = unfold(inner, [*inner.constvars, *inner.invars], operands)
            else:
                own = [degrees[i] for i in operands]
                divides = name == "div" or (name == "integer_pow" and equation.params["y"] < 0)
                if divides and own[-1] == 1 and equation.invars[-1].aval.dtype.kind == "f":  # pyright: ignore[reportAttributeAccessIssue]
                    divisors[operands[-1]] = None
                results = list(range(len(degrees), len(degrees) + len(equation.outvars)))
                degrees.extend([2 if equation.effects else _degree(name, own)] * len(results))
                steps.append((equation, operands, results))
            places.update(zip(equation.outvars, results))
        return read(jaxpr.outvars)

    unfold(jaxpr, inputs, list(range(len(inputs))))
    needed, kept = set(divisors), []
    for step in reversed(steps):
        if needed.intersection(step[2]):
            needed.update(step[1])
            kept.append(step)

    def function(*arguments: Any) -> list:
        values = known | dict(enumerate(arguments))
        for equation, operands, results in reversed(kept):
            values.update(zip(results, alone(equation, jaxpr)(*(values[i] for i in operands))))
        return [values[i] for i in divisors]

    return function if 0 < len(kept) <= most else None


def _degree(name: str, operands: list[int]) -> int:
    if name == "mul" or (name == "div" and not operands[1]):
        return min(sum(operands), 2)
    return max(operands, default=0) if name in _AFFINE else 2 * any(operands)


def inlined(program: Any) -> Any:
    """The same program, whose `jit` calls dissolve when it is traced again."""

    def inline(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name != "jit":
            return equation
        return equation.replace(primitive=_inline_call_p)

    return with_equations(program, inline)


class _InlineCall(Primitive):
    multiple_results = True

    def bind(self, *arguments: Any, jaxpr: Any, **_: Any) -> list:  # pyright: ignore[reportIncompatibleMethodOverride]
        return evaluate(*opened(inlined(jaxpr)), *arguments)


_inline_call_p = _InlineCall("inline_call")
