"""Matrix products at full precision on every backend, and at full speed on a CPU.

A TPU multiplies float32 matrices in bfloat16 by default, and that noise ruins step control. A CPU
never rounds them. But asked for the highest precision, that of jax 0.12 multiplies a matrix by a
vector one number at a time, which is ten times slower. So such a product becomes a primitive that
asks only on the other platforms.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from ..native.jaxprs import evaluate, opened
from .primitives import (
    instantiate_zeros,
    is_undefined_primal,
    lower_fun,
    primitive,
    zeros_like_aval,
)
from .rewriting import rewritten

# A matrix with fewer entries is multiplied as fast either way.
_LEAST_ENTRIES = 144
_HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


def full_precision() -> contextlib.AbstractContextManager:
    """Traces matrix products at the highest precision, unless the user has chosen one."""
    if jax.default_matmul_precision.value is None:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at the highest precision."""
    plain = functools.partial(jnp.matmul, precision=_HIGHEST)
    is_large = any(isinstance(x.size, int) and x.size >= _LEAST_ENTRIES for x in (a, b))
    return _call_quickly(plain, a, b) if is_large else plain(a, b)


def is_product(equation: JaxprEqn) -> bool:
    return equation.primitive in (lax.dot_general_p, _matvec_p)


def with_quick_products(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, whose products of a matrix and a vector are not slowed down on a CPU."""
    return rewritten(jaxpr, lambda own: own.replace(primitive=_matvec_p) if _is_slow(own) else own)


def _is_slow(equation: JaxprEqn) -> bool:
    if equation.primitive is not lax.dot_general_p or equation.params["precision"] != _HIGHEST:
        return False
    types: list = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if not all(map(_is_ordinary, types)):
        return False
    summed, batched = equation.params["dimension_numbers"]
    free = [
        math.prod(size for axis, size in enumerate(own.shape) if axis not in (*some, *others))
        for own, some, others in zip(types, summed, batched)
    ]
    terms = math.prod(types[0].shape[axis] for axis in summed[0])
    return min(free) == 1 and terms * max(free) >= _LEAST_ENTRIES


def _is_ordinary(kind: Any) -> bool:
    """Real, of a known size, and not a partial sum over devices or the cotangent of one."""
    spec = kind.sharding.spec
    return (
        jnp.issubdtype(kind.dtype, jnp.floating)
        and all(isinstance(size, int) for size in kind.shape)
        and not (spec.reduced or spec.unreduced)
    )


def _call_quickly(function: Callable[..., Array], *arrays: Array) -> Array:
    jaxpr, constants = opened(jax.make_jaxpr(function)(*arrays))
    return evaluate(with_quick_products(jaxpr), constants, *arrays)[0]


def _plain(a: Array, b: Array, **params: Any) -> Array:
    return lax.dot_general_p.bind(a, b, **params)


def _on_cpu(a: Array, b: Array, **params: Any) -> Array:
    return _plain(a, b, **{**params, "precision": None})


def _transpose(cotangent: Any, a: Any, b: Any, **params: Any) -> list:
    is_first = is_undefined_primal(a)
    unknown, known = (a, b) if is_first else (b, a)

    def transposed(cotangent: Array, known: Array) -> Array:
        def linear(x: Array) -> Array:
            return _plain(x, known, **params) if is_first else _plain(known, x, **params)

        return jax.linear_transpose(linear, zeros_like_aval(unknown.aval))(cotangent)[0]

    result = _call_quickly(transposed, instantiate_zeros(cotangent), known)
    return [result, None] if is_first else [None, result]


def _batch(operands: Sequence, axes: Sequence, **params: Any) -> tuple[Array, int]:
    # Where JAX's own rule leaves the axis, so that nothing is transposed.
    is_shared = [axis is None for axis in axes]
    axis = -1 if is_shared[0] else len(params["dimension_numbers"][1][0]) if is_shared[1] else 0
    result = _call_quickly(
        jax.vmap(functools.partial(_plain, **params), tuple(axes), axis), *operands
    )
    return result, axis % result.ndim


_matvec_p = primitive(
    "matvec",
    _plain,
    lax.dot_general_p.abstract_eval,
    has_effects=True,
    cpu_lowering=lower_fun(_on_cpu, multiple_results=False),
    batch=_batch,
    jvp=(
        lambda change, _, b, **params: _matvec_p.bind(change, b, **params),
        lambda change, a, _, **params: _matvec_p.bind(a, change, **params),
    ),
    transpose=_transpose,
)
