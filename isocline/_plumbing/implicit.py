"""Derivatives from a defining equation, for values that were computed out of JAX's sight."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .batching import batch_size, to_front
from .primitives import Zero, diagonal_primitive, instantiate_zeros, primitive
from .sharding import vary_like

Tree = TypeVar("Tree")
Output = TypeVar("Output")
Rule = Callable[[tuple, Any, Any, tuple], Any]


def implicit(
    rule: Rule, inputs: tuple, outputs: Tree, frozen: Any = None, failed: Sequence[Array] = ()
) -> Tree:
    """`outputs` as a function of `inputs`, with tangent `rule(inputs, outputs, frozen, tangents)`.

    The rule sees differentiable `inputs` and `outputs`, so it gives every order. It closes over no
    array, and returns `None` for an integer output.

    `failed` holds a flag for each input. If any is set, derivatives are NaN, yet a zero cotangent
    stays zero: a failed batch member that the loss leaves out does not spoil shared parameters.
    An input's flag must be set whenever the rule could send NaN to it.
    """
    outputs, frozen = lax.stop_gradient((vary_like(outputs, inputs), frozen))
    results, structure = jax.tree.flatten(outputs)
    others, others_structure = jax.tree.flatten((frozen, tuple(failed)))

    def flat_rule(inputs: tuple, results: tuple, others: tuple, tangents: tuple) -> list:
        frozen, failed = jax.tree.unflatten(others_structure, others)
        arguments = inputs, jax.tree.unflatten(structure, results), frozen, tangents
        with standard_promotion():
            change = _fenced(rule, *arguments, failed) if failed else rule(*arguments)
        return structure.flatten_up_to(change)

    counts = len(inputs), len(results)
    results = _implicit_p.bind(*inputs, *results, *others, rule=flat_rule, counts=counts)
    return jax.tree.unflatten(structure, results)


def implicit_in(
    rule: Callable[[Tree, Output, Tree], Output],
    inputs: Tree,
    output: Output,
    failed: Array | None = None,
) -> Output:
    """`implicit` for a pytree of inputs, with tangent `rule(inputs, output, tangents)`."""
    leaves, structure = jax.tree.flatten(inputs)

    def flat_rule(leaves: tuple, output: Output, frozen: None, tangents: tuple) -> Output:
        return rule(structure.unflatten(leaves), output, structure.unflatten(tangents))

    flags = [] if failed is None else [failed] * len(leaves)
    return implicit(flat_rule, tuple(map(jnp.asarray, leaves)), output, failed=flags)


def straight_through(x: Array, value: Array) -> Array:
    """`value`, with the derivatives of `x`."""
    return implicit_in(lambda _, __, change: change, x, value)


def _split(operands: Sequence, counts: tuple[int, int]) -> tuple[tuple, tuple, tuple]:
    """The inputs, the outputs, and what else the rule reads."""
    first, second = counts[0], sum(counts)
    return tuple(operands[:first]), tuple(operands[first:second]), tuple(operands[second:])


def _outputs(*operands: Any, rule: Callable, counts: tuple[int, int]) -> list:
    return list(_split(operands, counts)[1])


def _jvp(primals: tuple, tangents: tuple, rule: Callable, counts: tuple[int, int]) -> tuple:
    inputs, _, others = _split(primals, counts)
    outputs = _implicit_p.bind(*primals, rule=rule, counts=counts)
    changes = tuple(map(instantiate_zeros, tangents[: len(inputs)]))
    return outputs, [
        Zero(jax.typeof(output).to_tangent_aval()) if moved is None else vary_like(moved, output)
        for output, moved in zip(outputs, rule(inputs, tuple(outputs), others, changes))
    ]


def _batch(operands: tuple, axes: tuple, rule: Callable, counts: tuple[int, int]) -> tuple:
    inputs, outputs, others = _split(operands, counts)
    of_inputs, of_outputs, of_others = _split(axes, counts)
    outputs = to_front(outputs, of_outputs, batch_size(operands, axes))
    rule = jax.vmap(rule, (of_inputs, 0, of_others, of_inputs))
    return _implicit_p.bind(*inputs, *outputs, *others, rule=rule, counts=counts), [0] * counts[1]


# Not a `custom_jvp`, whose rule jax 0.10 silently drops from second derivatives through a `scan`.
_implicit_p = primitive(
    "implicit", _outputs, _outputs, multiple_results=True, batch=_batch, jvp=_jvp
)


def _fenced(rule: Rule, inputs: tuple, outputs: Any, frozen: Any, tangents: tuple, failed: tuple):
    def unless(flag: Array, tree: Any) -> Any:
        def zeroed(x: Any) -> Any:
            return jnp.where(flag, jnp.zeros_like(x), x) if eqx.is_inexact_array(x) else x

        return jax.tree.map(zeroed, tree)

    any_failed = functools.reduce(jnp.logical_or, failed)
    change = rule(
        tuple(map(unless, failed, inputs)),
        unless(any_failed, outputs),
        frozen,
        tuple(map(unless, failed, tangents)),
    )
    moved = jnp.stack(
        [
            jnp.sum(_taint(part))
            for t in filter(eqx.is_inexact_array, tangents)
            for part in _parts(t)
        ]
    ).sum()

    def spoil(tangent: Array) -> Array:
        parts = [_taint(jnp.broadcast_to(moved, tangent.shape)) for _ in _parts(tangent)]
        return jnp.where(any_failed, lax.complex(*parts) if parts[1:] else parts[0], tangent)

    return jax.tree.map(spoil, change)


def _parts(x: Array) -> tuple[Array, ...]:
    return (x.real, x.imag) if jnp.iscomplexobj(x) else (x,)


def _nan_unless_zero(x: Array) -> Array:
    return lax.select(x == lax.full_like(x, 0), x, lax.full_like(x, np.nan))


# Multiplication by NaN, as a linear map that keeps zero.
_taint_p = diagonal_primitive("taint", _nan_unless_zero)


def _taint(x: Array) -> Array:
    return _taint_p.bind(x)


def tainted(x: Array) -> Array:
    """Zero, whose derivative is NaN for any change of `x` but none."""
    return implicit_in(lambda _, __, change: _taint(change), x, jnp.zeros_like(x))


def differentiated_as(function: Callable, substitute: Callable) -> Callable:
    """`function`, with the derivatives of a `substitute` that returns the same values."""

    def rule(primals: tuple, tangents: tuple) -> tuple:
        with standard_promotion():
            return jax.jvp(substitute, primals, tangents)

    wrapped = jax.custom_jvp(lambda *arrays: function(*arrays))
    wrapped.defjvp(rule)
    return wrapped


def linear_solve(
    apply: Callable[[Array], Array],
    right: Array,
    solve: Callable[[Array], Array],
    transposed: Callable[[Array], Array] | None = None,
) -> Array:
    """The `x` with `apply(x) = right`, found by `solve` and differentiated through `apply`.

    Without `transposed`, JAX transposes `solve`.
    """
    transposed = transposed or (lambda cotangent: transpose_of(solve, cotangent)(cotangent))
    right = vary_like(right, apply(right))
    return lax.custom_linear_solve(apply, right, lambda _, b: solve(b), lambda _, b: transposed(b))


def transpose_of(linear: Callable[[Array], Array], example: Array) -> Callable[[Array], Array]:
    """Of a square map."""
    pullback = jax.vjp(linear, jnp.zeros_like(example))[1]
    return lambda cotangent: pullback(cotangent)[0]


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lets Isocline's own code broadcast, whatever the user asks of theirs."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
