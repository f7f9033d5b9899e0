"""Derivatives of every mode and order, for a function that brings its own two sweeps.

JAX cannot transpose a `while_loop`, and a `custom_vjp` has no forward mode. So a function F
supplies a forward sweep for `F'(x) v` and a reverse sweep for `F'(x)ᵀ c`, and one primitive stands
for the derivatives of both:

    P(x; v1 … vk)    = the k-th derivative of F along v1 … vk
    Q(x; c; v1 … vk) = the k-th derivative of F'(x)ᵀ c along v1 … vk

Both are linear in `c` and each `v`. Differentiating either appends a `v`. And since higher
derivatives are symmetric, transposing one in any slot gives one of the two again. Evaluating them
takes only `jax.jvp` of the sweeps, which loops allow.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .batching import batch_size
from .precision import full_precision
from .primitives import Zero, bdim_at_front, instantiate_zeros, is_undefined_primal, zeros_like_aval
from .schedules import (
    Batches,
    Schedule,
    batched_types,
    over_batches,
    scheduled,
    scheduled_primitive,
    to_leading,
)

Leaves = list[Array]
Indices = tuple[int, ...]


class Derivative(NamedTuple):
    """One of P and Q. Its slots are `c` for Q, and then each `v`."""

    directions: tuple[Indices, ...]  # the leaves of `x` that each `v` moves
    wanted: Indices | None = None  # the leaves of `x` that Q gives; None for P

    def types(self, of_inputs: Sequence, of_outputs: Sequence) -> list:
        return list(of_outputs) if self.wanted is None else [of_inputs[i] for i in self.wanted]


class Differentiable(abc.ABC):
    """A function from a list of arrays to a list of floating ones. It must hold no tracer."""

    schedule = Schedule()

    @abc.abstractmethod
    def run(self, x: Leaves) -> tuple[Leaves, Any]:
        """The outputs, and a pytree of arrays that has no derivative."""

    def record(self, x: Leaves) -> tuple[Leaves, Any, Any]:
        """What `run` gives, and the tape that its derivatives need."""
        return *self.run(x), None

    @abc.abstractmethod
    def derivative(self, which: Derivative, x: Leaves, tape: Any, slots: list[Leaves]) -> Leaves:
        """JAX never differentiates this."""


class Sweeps(Differentiable):
    """One whose higher derivatives are `jax.jvp` of its two sweeps."""

    def tape(self, x: Leaves, earlier: Any) -> Any:
        """The `earlier` tape again, as a function of `x` and with no side effect."""
        return earlier

    @abc.abstractmethod
    def jvp(self, x: Leaves, tape: Any, moved: Indices, tangents: Leaves) -> Leaves:
        """The outputs' tangents, given those of the inputs at `moved`.

        It may take from the tape only what has no derivative.
        """

    @abc.abstractmethod
    def vjp(self, x: Leaves, tape: Any, cotangents: Leaves, wanted: Indices) -> Leaves:
        """The cotangents of the inputs at `wanted`."""

    def derivative(self, which: Derivative, x: Leaves, tape: Any, slots: list[Leaves]) -> Leaves:
        first, *others = slots

        def base(x: Leaves) -> Leaves:
            if which.wanted is None:
                return self.jvp(x, tape, which.directions[0], first)
            # The tape moves with `x`, so a derivative of the sweep has to record it again.
            return self.vjp(x, self.tape(x, tape) if others else tape, first, which.wanted)

        function = base
        for moved, v in zip(which.directions[::-1], others[::-1]):
            function = functools.partial(derivative_along, function, moved, v)
        return function(x)


class SweepsOfJax(Sweeps):
    """Those that JAX itself gives a function."""

    def __init__(self, function: Callable[[Leaves], Leaves]):
        self.function = function

    def run(self, x: Leaves) -> tuple[Leaves, None]:
        return self.function(x), None

    def jvp(self, x: Leaves, tape: None, moved: Indices, tangents: Leaves) -> Leaves:
        return derivative_along(self.function, moved, tangents, x)

    def vjp(self, x: Leaves, tape: None, cotangents: Leaves, wanted: Indices) -> Leaves:
        _, pullback = jax.vjp(as_function_of(self.function, x, wanted), [x[i] for i in wanted])
        return pullback(cotangents)[0]


def derivative_along(
    function: Callable[[Leaves], Leaves], moved: Indices, v: Leaves, x: Leaves
) -> Leaves:
    return jax.jvp(as_function_of(function, x, moved), ([x[i] for i in moved],), (v,))[1]


def as_function_of(function: Callable[[Leaves], Any], x: Leaves, indices: Indices) -> Callable:
    """`function` of the leaves at `indices` alone, with the others held at `x`."""

    def partial(chosen: Leaves) -> Any:
        replaced = dict(zip(indices, chosen))
        return function([replaced.get(i, leaf) for i, leaf in enumerate(x)])

    return partial


def differentiable(function: Differentiable, x: Leaves) -> tuple[Leaves, Any]:
    """`function.run(x)`, with derivatives. A call that is not differentiated records nothing."""
    plain = jax.custom_jvp(scheduled(function.run, function.schedule))
    recording = jax.custom_jvp(scheduled(function.record, function.schedule))

    def rule(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[tuple, tuple]:
        (x,), (dx,) = primals, tangents
        with full_precision():
            outputs, extras, tape = recording(x)
        moved = tuple(i for i, tangent in enumerate(dx) if _is_live(tangent))
        tape_leaves, tape_structure = jax.tree.flatten(tape)
        form = _Form(function, _types(x), _types(outputs), tape_structure, (moved,))
        changes = _bind(form, [*x, *tape_leaves], [[dx[i] for i in moved]])
        constant = jax.tree.map(
            functools.partial(zero_from_primal, symbolic_zeros=True), (extras, tape)
        )
        return (outputs, extras, tape), (changes, *constant)

    def rule_without_tape(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Any, Any]:
        values, changes = rule(primals, tangents)
        return values[:2], changes[:2]

    recording.defjvp(rule, symbolic_zeros=True)
    plain.defjvp(rule_without_tape, symbolic_zeros=True)
    return plain(x)


def told_of_derivatives(
    function: Callable[[tuple[Indices, ...], Leaves], Any],
    x: Leaves,
    directions: tuple[Indices, ...] = (),
) -> Any:
    """`function(directions, x)`, with no derivative. It must hold no tracer.

    It is told which leaves each enclosing differentiation moves, so that it can prepare for them.
    """
    told = jax.custom_jvp(lambda x: function(directions, jax.lax.stop_gradient(x)))

    def rule(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Any, Any]:
        moved = tuple(i for i, tangent in enumerate(tangents[0]) if _is_live(tangent))
        results = told_of_derivatives(function, primals[0], (*directions, moved))
        zero = functools.partial(zero_from_primal, symbolic_zeros=True)
        return results, jax.tree.map(zero, results)

    told.defjvp(rule, symbolic_zeros=True)
    return told(x)


def _is_live(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero | Zero) and tangent.dtype != jax.dtypes.float0


def _types(leaves: Leaves) -> tuple:
    return tuple(jax.typeof(leaf).strip_weak_type() for leaf in leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class _Form:
    """A `Derivative` of a function. Its operands are `x`, the tape, then the slots."""

    function: Differentiable
    input_types: tuple
    output_types: tuple
    tape_structure: Any
    directions: tuple[Indices, ...]
    wanted: Indices | None = None
    batches: Batches = ()  # of `x` and the tape; slots and results have every batch axis
    absent: Indices = ()  # the zero leaves of `c`, left out so that XLA need not fill them

    def split(self, operands: Sequence) -> tuple[list, list[list]]:
        remaining = iter(operands)
        fixed = [
            next(remaining) for _ in range(len(self.input_types) + self.tape_structure.num_leaves)
        ]
        sizes = [] if self.wanted is None else [len(self.output_types) - len(self.absent)]
        sizes += [len(moved) for moved in self.directions]
        return fixed, [[next(remaining) for _ in range(size)] for size in sizes]

    @property
    def _which(self) -> Derivative:
        return Derivative(self.directions, self.wanted)

    def result_types(self) -> list:
        # Declared, because tracing for them would run the forward mode of a `custom_vjp`.
        return batched_types(self._which.types(self.input_types, self.output_types), self.batches)

    def evaluate(self, most: int | None, *operands: Array) -> Leaves:
        def member(fixed: Leaves, slots: list[Leaves]) -> Leaves:
            x, tape = fixed[: len(self.input_types)], fixed[len(self.input_types) :]
            tape, first = self.tape_structure.unflatten(tape), list(slots[0])
            for i in self.absent:
                first.insert(i, zeros_like_aval(self.output_types[i]))
            slots = [first, *slots[1:]]
            return self.function.derivative(self._which, x, tape, slots)

        with full_precision():
            return over_batches(member, self.batches, most)(*self.split(operands))


def _bind(form: _Form, fixed: Leaves, slots: list[Leaves]) -> Leaves:
    return _derivative_p.bind(*fixed, *(leaf for slot in slots for leaf in slot), form=form)


def _jvp(operands: Sequence, tangents: Sequence, *, form: _Form) -> tuple[Leaves, Leaves]:
    (fixed, slots), (d_fixed, d_slots) = form.split(operands), form.split(tangents)
    terms = []
    moved = tuple(i for i in range(len(form.input_types)) if _is_live(d_fixed[i]))
    if moved:
        v = [_with_all_batch_axes(form, i, d_fixed[i]) for i in moved]
        longer = dataclasses.replace(form, directions=(*form.directions, moved))
        terms.append(_bind(longer, fixed, [*slots, v]))
    for k, change in enumerate(d_slots):
        if any(map(_is_live, change)):
            change = list(map(instantiate_zeros, change))
            terms.append(_bind(form, fixed, [*slots[:k], change, *slots[k + 1 :]]))
    results = _bind(form, fixed, slots)
    if not terms:
        return results, [jnp.zeros_like(result) for result in results]
    return results, [functools.reduce(jnp.add, parts) for parts in zip(*terms)]


def _with_all_batch_axes(form: _Form, index: int, leaf: Array) -> Array:
    for position, (size, axes) in enumerate(form.batches):
        if axes[index] is None:
            leaf = jnp.moveaxis(jax.lax.broadcast(leaf, (size,)), 0, position)
    return leaf


def _transpose(cotangents: Sequence, *operands: Any, form: _Form) -> list:
    fixed, slots = form.split(operands)
    (k,) = [k for k, slot in enumerate(slots) if any(map(is_undefined_primal, slot))]
    if form.wanted is None and any(map(_is_live, cotangents)):
        absent = tuple(i for i, own in enumerate(cotangents) if isinstance(own, Zero))
        given = [own for own in cotangents if not isinstance(own, Zero)]
    else:
        absent, given = form.absent if k else (), list(map(instantiate_zeros, cotangents))
    directions, others = form.directions, [*slots[:k], *slots[k + 1 :]]
    if form.wanted is None:  # P in a `v` is Q, with the given cotangent as `c`
        wanted, directions = directions[k], directions[:k] + directions[k + 1 :]
        others = [given, *others]
    elif k == 0:  # Q in `c` is P, with the given cotangent as one more `v`
        wanted, directions = None, (*directions, form.wanted)
        others = [*others, given]
    else:  # Q in a `v` is Q, with that `v` and the result trading places
        wanted, directions = directions[k - 1], (*directions[: k - 1], *directions[k:], form.wanted)
        others = [*others, given]
    transposed = dataclasses.replace(form, wanted=wanted, directions=directions, absent=absent)
    results = _bind(transposed, fixed, others)
    if wanted is None:
        results = [own for i, own in enumerate(results) if i not in form.absent]
    answers: list[list] = [[None] * len(slot) for slot in slots]
    answers[k] = [r if is_undefined_primal(leaf) else None for leaf, r in zip(slots[k], results)]
    return [None] * len(fixed) + [leaf for slot in answers for leaf in slot]


def _batch(operands: Sequence, axes: Sequence, *, form: _Form) -> tuple[Leaves, list[int]]:
    size = batch_size(operands, axes)
    fixed, slots = form.split(list(zip(operands, axes)))
    fixed, batch = to_leading([leaf for leaf, _ in fixed], [axis for _, axis in fixed], size)
    results = _bind(
        dataclasses.replace(form, batches=(batch, *form.batches)),
        fixed,
        [[bdim_at_front(leaf, axis, size) for leaf, axis in slot] for slot in slots],
    )
    return results, [0] * len(results)


_derivative_p = scheduled_primitive(
    "solve_derivative",
    lambda most, *operands, form: form.evaluate(most, *operands),
    lambda *_, form: form.result_types(),
    lambda form: form.function.schedule,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
