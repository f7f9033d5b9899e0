"""The calling convention: a routine sees one matrix, and this file gives it dtypes, batch axes,
failures and derivatives.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import as_flag, differentiated_as, implicit, one_of, standard_promotion, vary_like
from ...errors.raising import guard, raises_on_host
from . import failures
from .matrices import is_finite
from .routes import Method
from .scalars import by_parts, cast, where


class Outcome(NamedTuple):
    outputs: Any
    frozen: Any = None  # what the derivative can reuse
    cause: Any = failures.NONE  # a failure of the matrix, never of a right-hand side
    has_no_derivative: Any = False  # where the rule would divide by zero


@dataclasses.dataclass(frozen=True)
class Routine(abc.ABC):
    """A function of a matrix or two, and perhaps a right-hand side. Its fields are its options."""

    method: Method
    # NaN would keep an iteration from ever converging, and can hang LAPACK, so it gets zeros.
    iterates: ClassVar[bool] = True
    matrices: ClassVar[int] = 1  # how many of the arguments are matrices: the first, or two

    def read(self, matrix: Array) -> Array:
        """The part of a matrix that counts."""
        return matrix

    @abc.abstractmethod
    def compute(self, *arrays: Array) -> Outcome:
        """The result for arrays of one floating dtype. It is never differentiated."""

    def bounded(self, outputs: Any) -> Any:
        """The outputs in which infinity means an overflow."""
        return outputs

    def for_derivatives(self) -> "Routine":
        """The routine to differentiate. It may compute more, for `tangent` to reuse."""
        return self

    @abc.abstractmethod
    def tangent(self, inputs: tuple, outputs: Any, frozen: Any, tangents: tuple) -> Any:
        """The change of the outputs, from the equations that define them: see `implicit`."""


def call(
    function: str,
    routine: Routine,
    throw: bool,
    indices: tuple[str, ...] = (),
    **arrays: Array,
) -> Any:
    """Runs `routine` as `linalg.<function>`. The arrays named in `indices` are integer vectors."""
    one_of(routine.method, "method", get_args(Method))
    throw = as_flag(throw, "throw")
    names = list(arrays)
    is_index = tuple(name in indices for name in names)
    try:
        np.broadcast_shapes(*map(_batch_shape, arrays.values(), is_index))
    except ValueError:
        shapes = " and ".join(f"`{name}` {array.shape}" for name, array in arrays.items())
        raise ValueError(f"The batch axes of {shapes} must broadcast together.") from None

    outputs, causes = _run(routine, is_index, *arrays.values())
    if not throw:
        return outputs
    if raises_on_host(causes):
        failures.raise_if_failed(np.asarray(causes), function, names)
        return outputs
    checked = functools.partial(guard, messages=failures.messages(function, names))
    return functools.reduce(lambda f, _: jax.vmap(f), causes.shape, checked)(outputs, causes)


def _batch_shape(array: Array, is_index: bool) -> tuple[int, ...]:
    return array.shape[: -1 if is_index else -2]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(routine: Routine, is_index: tuple[bool, ...], *arrays: Array) -> tuple[Any, Array]:
    with standard_promotion():
        given = jnp.result_type(*(x for x, skip in zip(arrays, is_index) if not skip))
        if not jnp.issubdtype(given, jnp.inexact):
            given = jnp.result_type(float)
        working = given if jnp.finfo(given).bits >= 32 else jnp.dtype(jnp.float32)
        arrays = tuple(x if skip else cast(x, working) for x, skip in zip(arrays, is_index))
        member = functools.partial(_member, routine, given)
        if (fuller := routine.for_derivatives()) != routine:
            member = differentiated_as(member, functools.partial(_member, fuller, given))
        return _broadcast(member, arrays, list(map(_batch_shape, arrays, is_index)))


def _broadcast(function: Callable, arrays: tuple, batches: list[tuple[int, ...]]) -> Any:
    """Maps over leading axes. A matrix that many right-hand sides share is factorised once."""
    batch = np.broadcast_shapes(*batches)
    if not batch:
        return function(*arrays)
    has_axis = [len(own) == len(batch) for own in batches]
    is_mapped = [has and own[0] == batch[0] for has, own in zip(has_axis, batches)]
    inner = [own[1:] if has else own for has, own in zip(has_axis, batches)]
    return jax.vmap(
        lambda *members: _broadcast(function, members, inner),
        in_axes=[0 if mapped else None for mapped in is_mapped],
    )(*(x[0] if has and not mapped else x for x, has, mapped in zip(arrays, has_axis, is_mapped)))


def _member(routine: Routine, given: Any, *arrays: Array) -> tuple[Any, Array]:
    matrices, others = arrays[: routine.matrices], arrays[routine.matrices :]
    inputs = (*map(routine.read, matrices), *others)
    values = lax.stop_gradient(inputs)
    safe = [where(jnp.isfinite(x), x, 0) for x in values] if routine.iterates else values
    outputs, frozen, cause, has_no_derivative = routine.compute(*safe)
    rule = routine.tangent
    if routine.for_derivatives() != routine:
        rule, frozen = functools.partial(_late_tangent, routine.for_derivatives()), safe

    def as_given(x: Array) -> Array:
        is_narrowed = jnp.finfo(given).bits < 32 and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(given) if is_narrowed else x

    if len(matrices) > 1:
        cause = failures.if_else(~is_finite(values[1]), failures.SECOND_NOT_FINITE, cause)
    cause = matrix_cause = failures.if_else(
        ~is_finite(values[0]), failures.MATRIX_NOT_FINITE, cause
    )
    if others:
        bad_right = (cause == failures.NONE) & ~is_finite(values[-1])
        cause = failures.if_else(bad_right, failures.RIGHT_NOT_FINITE, cause)
    if finite := [is_finite(as_given(x)) for x in jax.tree.leaves(routine.bounded(outputs))]:
        overflowed = (cause == failures.NONE) & ~functools.reduce(jnp.logical_and, finite)
        cause = failures.if_else(overflowed, failures.OVERFLOW, cause)
    failed = cause != failures.NONE

    def blank(x: Array) -> Array:
        is_float = eqx.is_inexact_array(x)
        return by_parts(lambda part: jnp.where(failed, jnp.nan, part), x) if is_float else x

    # A shared matrix is not blamed for one right-hand side, or its tangent would be batched too.
    is_blamed = (matrix_cause != failures.NONE if others else failed) | has_no_derivative
    blamed = [is_blamed] * len(matrices) + [failed] * len(others)
    outputs = implicit(rule, inputs, jax.tree.map(blank, outputs), frozen, blamed)
    return jax.tree.map(as_given, outputs), vary_like(cause, inputs)


def _late_tangent(routine: Routine, inputs: tuple, outputs: Any, values: list, tangents: tuple):
    """For when JAX has dropped the substitute of `differentiated_as`, as 0.10 can in a `scan`."""
    return routine.tangent(inputs, outputs, routine.compute(*values).frozen, tangents)
