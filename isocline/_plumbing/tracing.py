"""Users' functions, traced once."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.core
from jax.extend.core import Jaxpr, JaxprEqn, get_opaque_trace_state, jaxprs_in_params

from .precision import with_quick_products
from .sharding import hoist_constants, vary, varying_axes

_FREE_OPERATIONS = set("broadcast_in_dim convert_element_type fence reshape slice squeeze".split())


class Traced(eqx.Module):
    """A function of arrays whose closure has become pytree leaves.

    The Python function runs once, however many stages call it, and everything that it closed over
    can be batched, sharded and differentiated as `constants`.
    """

    constants: list
    jaxpr: Jaxpr = eqx.field(static=True)
    _evaluate: Callable = eqx.field(static=True)
    _axes: frozenset = eqx.field(static=True)

    def __init__(self, function: Callable, *examples: Any):
        closed, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
        jaxpr, constants, structure = closed.jaxpr, closed.consts, jax.tree.structure(outputs)
        self._axes = varying_axes(examples)
        if any(self._axes - varying_axes(constant) for constant in constants):
            jaxpr, constants = hoist_constants(jaxpr, constants, jax.tree.leaves(examples))
        jaxpr = with_quick_products(jaxpr)

        def evaluate(constants: list, arguments: tuple) -> Any:
            flat = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments))
            return jax.tree.unflatten(structure, flat)

        self.constants = list(constants)
        self.jaxpr = jaxpr
        self._evaluate = jax.jit(evaluate)

    def __call__(self, *arguments: Any) -> Any:
        return self._evaluate(self.constants, vary(arguments, self._axes))

    @property
    def operations(self) -> int:
        """The size of its program, which says what a copy of it costs to compile."""
        names = (equation.primitive.name for equation in equations(self.jaxpr))
        return sum(name not in _FREE_OPERATIONS for name in names)

    def reads(self, position: int) -> bool:
        """Whether its result depends on its array argument at `position` at all."""
        return _live_inputs(self.jaxpr)[position]


def _live_inputs(jaxpr: Jaxpr) -> list[bool]:
    live = {id(var) for var in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if any(id(var) in live for var in equation.outvars):
            used = [True] * len(equation.invars)
            if equation.primitive.name == "jit":
                used = _live_inputs(equation.params["jaxpr"].jaxpr)
            live.update(id(var) for var, is_used in zip(equation.invars, used) if is_used)
    return [id(var) in live for var in jaxpr.invars]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation of `jaxpr`, those inside calls, loops and branches included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def is_outside_transformations() -> bool:
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()
