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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .sharding import vary_like

Tree = TypeVar("Tree")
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
    return _implicit(rule, inputs, outputs, frozen, tuple(failed))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _implicit(rule: Rule, inputs: tuple, outputs: Any, frozen: Any, failed: tuple) -> Any:
    # Under `vmap` an output must be batched if its tangent is. XLA drops this choice.
    flags = [lax.reduce_or(lax.ne(x, x), range(x.ndim)) for x in inputs]
    flag = functools.reduce(jnp.logical_or, flags)
    return jax.tree.map(lambda x: lax.select(flag, x, x), outputs)


@_implicit.defjvp
def _implicit_jvp(rule: Rule, primals: tuple, tangents: tuple) -> tuple:
    inputs, _, frozen, failed = primals
    outputs = _implicit(rule, *primals)
    with standard_promotion():
        if failed:
            change = _fenced(rule, inputs, outputs, frozen, tangents[0], failed)
        else:
            change = rule(inputs, outputs, frozen, tangents[0])

    def typed(output: Array, tangent: Array | None) -> Any:
        if tangent is None:
            return np.zeros(output.shape, jax.dtypes.float0)
        return vary_like(tangent, output)

    return outputs, jax.tree.map(typed, outputs, change)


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
_taint_p = Primitive("taint")
_taint_p.def_impl(_nan_unless_zero)
_taint_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_taint_p, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
batching.primitive_batchers[_taint_p] = lambda xs, axes: (_taint(*xs), *axes)
ad.deflinear2(_taint_p, lambda cotangent, _: [_taint(cotangent)])


def _taint(x: Array) -> Array:
    return _taint_p.bind(x)


def linear_solve(
    apply: Callable[[Array], Array],
    right: Array,
    solve: Callable[[Array], Array],
    transposed: Callable[[Array], Array] | None = None,
) -> Array:
    """The `x` with `apply(x) = right`, found by `solve` and differentiated through `apply`.

    Without `transposed`, JAX transposes `solve`.
    """

    def by_transposing(cotangent: Array) -> Array:
        return jax.vjp(solve, jnp.zeros_like(cotangent))[1](cotangent)[0]

    transposed = transposed or by_transposing
    right = vary_like(right, apply(right))
    return lax.custom_linear_solve(apply, right, lambda _, b: solve(b), lambda _, b: transposed(b))


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lets Isocline's own code broadcast, whatever the user asks of theirs."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
