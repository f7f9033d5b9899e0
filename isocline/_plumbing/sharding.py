"""Types for `shard_map`, which wants a loop's carry to vary over the same axes on entry and exit.

Outside `shard_map` nothing varies and these functions return their arguments.
"""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
from jax.extend.core import Jaxpr, Literal, Primitive

Tree = TypeVar("Tree")


def varying_axes(tree: Any) -> frozenset:
    """The mesh axes over which any array of `tree` varies."""
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in tracers))


def vary(tree: Tree, axes: frozenset) -> Tree:
    """Marks each array of `tree` as varying over `axes`."""
    if not axes:
        return tree

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return (
            jax.lax.pcast(leaf, missing, to="varying") if eqx.is_array(leaf) and missing else leaf
        )

    return jax.tree.map(cast, tree)


def vary_like(tree: Tree, model: Any) -> Tree:
    """Marks each array of `tree` as varying wherever `model` does."""
    return vary(tree, varying_axes(model))


def hoist_constants(jaxpr: Jaxpr, constants: list, arguments: list) -> tuple[Jaxpr, list]:
    """Evaluates now all that depends on `constants` alone, and returns the rest with its constants.

    That takes in the casts of replicated parameters to varying. The transpose of such a cast is a
    sum over devices, which must not land in a loop whose length differs between them.
    """
    flat = jax.make_jaxpr(lambda *xs: jax.core.eval_jaxpr(_inlined(jaxpr), constants, *xs))
    closed = flat(*arguments)
    jaxpr, known, early, late = closed.jaxpr, set(closed.jaxpr.constvars), [], []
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
        return jax.core.eval_jaxpr(remainder, [], *values, *xs)

    info = jaxpr.debug_info.with_unknown_names()
    prelude = Jaxpr([], jaxpr.constvars, needed, early, debug_info=info)
    values = jax.core.eval_jaxpr(prelude, [], *closed.consts)
    closed = jax.make_jaxpr(lambda *xs: rest(values, *xs))(*arguments)
    return closed.jaxpr, list(closed.consts)


def _inlined(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, whose `jit` calls dissolve when it is traced again."""

    def inline(equation: Any) -> Any:
        if equation.primitive.name != "jit":
            return equation
        return equation.replace(primitive=_inline_call_p)

    return jaxpr.replace(eqns=list(map(inline, jaxpr.eqns)))


class _InlineCall(Primitive):
    multiple_results = True

    def bind(self, *arguments: Any, jaxpr: Any, **_: Any) -> list:  # pyright: ignore[reportIncompatibleMethodOverride]
        return jax.core.eval_jaxpr(_inlined(jaxpr.jaxpr), jaxpr.consts, *arguments)


_inline_call_p = _InlineCall("inline_call")
