"""Users' functions, traced once."""

import contextlib
import contextvars
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal

from ..native import jaxprs
from ..native.jacobians import Jacobian, JacobianEntries
from . import dependence
from .derivatives import Leaves
from .forms import MOST_INLINED, Form, Remainder, evaluated
from .hoisting import hoisted
from .notes import NOTED, Notebook
from .precision import with_quick_products
from .programs import CALLBACKS, Program, Workload, couples_members, has_product
from .rewriting import affine_divisors, hoist_constants, without_logging
from .sharding import vary, varying_axes

_BRANCHING = {
    *"abs argmax argmin atan2 ceil clamp cond cummax cummin eq floor ge gt le lt max min".split(),
    *"ne reduce_max reduce_min rem round select_n sign sort top_k while".split(),
}

# An operation and its operands: each a number, or the place of an input or an earlier result.
ScalarStep = tuple[str, list[float | int]]

_observer: contextvars.ContextVar = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def observing(observer: Callable[["Traced"], None] | None) -> Iterator[None]:
    """Shows it each `Traced` that is made meanwhile."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class Traced(eqx.Module):
    """A function of arrays whose closure has become pytree leaves.

    The Python function runs once, however many stages call it, and everything that it closed over
    can be batched, sharded and differentiated as `constants`.
    """

    constants: list
    jaxpr: Jaxpr = eqx.field(static=True)
    _evaluate: Callable = eqx.field(static=True)
    _axes: frozenset = eqx.field(static=True)
    _form: Form = eqx.field(static=True)

    def __init__(self, function: Callable, *examples: Any):
        closed, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
        (jaxpr, constants), structure = jaxprs.opened(closed), jax.tree.structure(outputs)
        self._axes = varying_axes(examples)
        program = Program(jaxpr, constants)
        operands = program.traced_among(constants)
        if any(self._axes - varying_axes(constant) for constant in constants):
            jaxpr, constants = hoist_constants(jaxpr, constants, jax.tree.leaves(examples))
            # Hoisting hides the zeros of a known matrix, so the compiled route does without it.
            if any(self._axes - varying_axes(operand) for operand in operands):
                program = Program(jaxpr, constants)
                operands = program.traced_among(constants)
        jaxpr, count = with_quick_products(jaxpr), len(constants)

        def evaluate(constants: list, arguments: tuple) -> Any:
            flat = jaxprs.evaluate(jaxpr, constants[:count], *jax.tree.leaves(arguments))
            return jax.tree.unflatten(structure, flat)

        places = {id(constant): i for i, constant in enumerate(constants)}
        self.constants = [*constants, *(x for x in operands if id(x) not in places)]
        places = {id(constant): i for i, constant in enumerate(self.constants)}
        self.jaxpr = jaxpr
        self._evaluate = jax.jit(evaluate)
        self._form = Form(program, [places[id(x)] for x in operands], structure)
        if observer := _observer.get():
            observer(self)
        if notebook := Notebook.current():
            notebook.expect_in_a_solve(jaxpr)

    @staticmethod
    def all_in(tree: Any) -> list["Traced"]:
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
        return [node for node in nodes if isinstance(node, Traced)]

    def __call__(self, *arguments: Any) -> Any:
        return self._evaluate(self.constants, vary(arguments, self._axes))

    @property
    def operations(self) -> int:
        """The size of its program, which says what a copy of it costs to compile."""
        return self._form.program.operations

    @property
    def has_branches(self) -> bool:
        """Whether it compares or chooses, and so may have a jump or a kink."""
        return any(own.primitive.name in _BRANCHING for own in jaxprs.equations(self.jaxpr))

    def is_smooth(self) -> bool:
        """Whether it is sure to have no jump or kink, and a derivative that JAX can find."""
        return dependence.is_smooth(self.jaxpr) and self.has_forward_mode()

    def calls(self, name: str) -> bool:
        """Whether it calls a jitted function of that name."""
        return dependence.calls(self.jaxpr, name)

    def only_passes_on(self, name: str) -> bool:
        return dependence.only_passes_on(self.jaxpr, name)

    def is_entrywise(self, count: int) -> bool:
        """Whether entry i of its result is sure to read only that of its last `count` vectors."""
        return dependence.is_entrywise(self.jaxpr, count)

    def workload(self) -> Workload:
        return self._form.program.workload()

    def has_product(self, least: int) -> bool:
        """Whether it convolves, or multiplies by a matrix of `least` entries or more."""
        return has_product(self.jaxpr, least)

    def couples_members(self) -> bool:
        """Whether an argument reaches an operation over an axis of an enclosing batch."""
        return couples_members(self.jaxpr)

    def has_forward_mode(self) -> bool:
        """A `custom_vjp` has none."""
        return self._form.program.has_forward_mode

    def can_be_batched(self) -> bool:
        return self._form.program.can_be_batched

    def known_constants(self) -> list[np.ndarray]:
        """Those that are not traced, which the compiled route builds into its code."""
        return self._form.program.known_constants()

    @property
    def structure(self) -> Any:
        """That of its result."""
        return self._form.structure

    def calls_host(self) -> bool:
        """Whether it has a callback, or a check that will lead to one if it fails."""
        names = *CALLBACKS, NOTED
        return any(own.primitive.name in names for own in jaxprs.equations(self.jaxpr))

    def takes_any_state(self) -> bool:
        """Whether a call on non-finite values is sure to end, and to be seen by no one."""
        has_loop = any(own.primitive.name == "while" for own in jaxprs.equations(self.jaxpr))
        return not (has_loop or self.jaxpr.effects or self.calls_host())

    def has_custom_rule(self) -> bool:
        return any(
            own.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap"))
            or jaxprs.is_composite(own)
            for own in jaxprs.equations(self.jaxpr)
        )

    def scalar_steps(self, inputs: Sequence, names: Container[str]) -> list[ScalarStep]:
        """Its operations of these `names` that read only literals and the scalar `inputs`.

        A loop or a branch that takes one of those or of their results is listed with no operands.
        """
        given, steps = {id(x): i for i, x in enumerate(inputs)}, []
        constants = zip(self.jaxpr.constvars, self.constants)
        places: dict = {var: given[id(x)] for var, x in constants if id(x) in given}
        for own in self.jaxpr.eqns:
            takes_one = any(not isinstance(x, Literal) and x in places for x in own.invars)
            if takes_one and own.primitive.name != "jit" and any(jaxprs.programs_in(own)):
                steps.append((own.primitive.name, []))
            result: Any = own.outvars[0].aval if own.primitive.name in names else None
            if result is None or result.shape or result.dtype.kind != "f":
                continue
            if all(isinstance(x, Literal) or x in places for x in own.invars):
                operands = [
                    float(x.val) if isinstance(x, Literal) else places[x] for x in own.invars
                ]
                exponent = [float(own.params["y"])] if own.primitive.name == "integer_pow" else []
                places[own.outvars[0]] = len(inputs) + len(steps)
                steps.append((own.primitive.name, operands + exponent))
        return steps

    def require_pure(self) -> None:
        if effect := self._form.program.side_effect():
            raise effect

    def silenced(self, *examples: Array) -> "Traced | None":
        """Without what it prints or logs. None if it has other effects."""
        if not self.jaxpr.effects:
            return self
        if (jaxpr := without_logging(self.jaxpr)) is None:
            return None

        def function(*arguments: Array) -> Any:
            flat = jaxprs.evaluate(jaxpr, self.constants[: len(jaxpr.constvars)], *arguments)
            return jax.tree.unflatten(self.structure, flat)

        with observing(None):
            return Traced(function, *vary(examples, self._axes))

    def hoisted(self, *examples: Array) -> "Traced":
        """The same function, whose constants are what it would compute from its own."""
        rest = hoisted(self._form.program, self._form.operands(self.constants, ()))
        if rest is None:
            return self
        with observing(None):
            return Traced(lambda *xs: self.structure.unflatten(rest(*xs)), *examples)

    def compiled(self, with_derivatives: bool = False) -> "Traced":
        """The same function for the compiled route, where all its calls share one copy.

        So do those of its derivatives, if it is a function of `(t, y)` and `with_derivatives`.
        """
        return self._as(_WithDerivatives if with_derivatives else _Compiled, self._form)

    def grouped(self) -> "Traced":
        """The same function for XLA, with its like scalar operations as operations on arrays."""
        return self if self._form.grouped is None else self._as(_Grouped, self._form)

    def probe(self, t: Array, y: Array) -> Array:
        """Its value, in the form of whichever route is taken. It is not to be differentiated."""
        return self._form.probe(self._form.operands(self.constants, vary((t, y), self._axes)))[0]

    def without_tables(self) -> "Traced":
        """The same function, which the compiled route can differentiate in what it looks up."""
        return self._as(type(self), self._form.without_tables)

    def _as(self, kind: type["Traced"], form: Form) -> "Traced":
        own = object.__new__(kind)
        vars(own).update(vars(self), _form=form)
        return own

    def jacobian(self, growth: int | None = None) -> Jacobian:
        """Of a function of `(t, y)`, entry by entry. See `Jacobian` for the `growth`."""
        form = self._form
        if form.jacobian is None:
            form.jacobian = Jacobian(form.program.compute, form.program.variables, growth)
        return form.jacobian

    def evaluate_as(self, entries: JacobianEntries, *arguments: Array) -> Array:
        """Those entries of its Jacobian, on the compiled route."""
        return evaluated(entries, self._form.operands(self.constants, arguments))

    def remainder(self, *arguments: Array) -> Array:
        """Zero, with a first derivative of zero. Its higher ones are this function's."""
        operands = self._form.operands(self.constants, vary(arguments, self._axes))
        return self._form.differentiable(None, Remainder)(operands)[0]

    def with_tangent(self, t: Array, y: Array, direction: Array) -> list[Array]:
        """Its value, and its derivative in `y`. That is NaN if it has no forward mode."""
        *point, direction = vary((t, y, direction), self._axes)
        return self._form.with_tangent(self._form.operands(self.constants, (*point,)), direction)

    def divisors(self, most: int) -> Callable[..., list[Array]] | None:
        """Its `affine_divisors`, as a function of the same arrays."""
        own = affine_divisors(self.jaxpr, most)
        constants = self.constants[: len(self.jaxpr.constvars)]
        return own and (lambda *arguments: own(*constants, *vary(arguments, self._axes)))

    def reads(self, position: int) -> bool:
        """Whether its result depends on its array argument at `position` at all."""
        return self._form.program.live_inputs[position - len(self.jaxpr.invars)]


class _Grouped(Traced):
    def __call__(self, *arguments: Any) -> Any:
        operands = self._form.operands(self.constants, vary(arguments, self._axes))
        return jax.tree.unflatten(self._form.structure, self._form.on_xla(*operands))


class _Compiled(Traced):
    def __call__(self, *arguments: Any) -> Any:
        operands = self._form.operands(self.constants, vary(arguments, self._axes))
        return jax.tree.unflatten(self._form.structure, self._form.call(operands))

    @property
    def operations(self) -> int:
        return min(self._form.program.operations, MOST_INLINED)


class _WithDerivatives(_Compiled):
    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.unflatten(self._form.structure, self._results(None, arguments))

    def evaluate_as(self, entries: JacobianEntries, *arguments: Array) -> Array:
        return self._results(entries, arguments)[0]

    def _results(self, entries: JacobianEntries | None, arguments: tuple) -> Leaves:
        operands = self._form.operands(self.constants, vary(arguments, self._axes))
        return self._form.differentiable(entries)(operands)
