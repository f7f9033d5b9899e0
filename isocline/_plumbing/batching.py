"""Control flow that stays cheap under `vmap`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .primitives import primitive

Tree = TypeVar("Tree")

_batch_any_p = primitive(
    "batch_any",
    lambda flag: flag,
    lambda flag: flag,
    batch=lambda flags, _: (batch_any(jnp.any(*flags)), None),
)


def batch_any(flag: Array) -> Array:
    """Whether the scalar `flag` holds for any member of any enclosing `vmap`.

    A batched predicate makes `while_loop` copy its whole carry at each turn and `cond` run both
    branches. This one is never batched, so the body must leave the other members unchanged.
    """
    return _batch_any_p.bind(flag)


_batch_mask_p = primitive(
    "batch_mask",
    lambda _: np.True_,
    lambda flag: flag,
    eagerly=jnp.ones_like,
    batch=lambda flags, axes: (*flags, *axes),
)


def batch_mask(flag: Array) -> Array:
    """`flag`, in code that runs only if `batch_any(flag)`.

    Without `vmap` that is the constant true, and XLA drops the masks that depend on it.
    """
    return _batch_mask_p.bind(flag)


_batch_min_p = primitive(
    "batch_min", lambda x: x, lambda x: x, batch=lambda xs, _: (batch_min(jnp.min(*xs)), None)
)


def batch_min(x: Array) -> Array:
    """The least value of the scalar `x` over any enclosing `vmap`. It has no derivative."""
    return _batch_min_p.bind(lax.stop_gradient(x))


def select(flag: Array, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over two pytrees."""

    def choose(a: Any, b: Any) -> Any:
        if a is b:
            return a
        # `lax` traces faster, but wants both of one type.
        is_plain = jnp.ndim(flag) == 0 and jax.typeof(a) == jax.typeof(b)
        return lax.select(flag, a, b) if is_plain else jnp.where(flag, a, b)

    return jax.tree.map(choose, if_true, if_false)


def stop_gradient_unless(flag: Array, tree: Tree) -> Tree:
    """`tree`, for a result that is used only if `flag`. Otherwise no NaN derivative reaches it."""
    return select(flag, tree, lax.stop_gradient(tree))


def batch_size(operands: Sequence[Array], axes: Sequence[int | None]) -> int:
    """For a batching rule: the length of the mapped axis."""
    return next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)


def to_front(operands: Sequence[Array], axes: Sequence[int | None], size: int) -> list[Array]:
    """For a batching rule: each operand with the mapped axis first, broadcast if it had none."""
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes)
    ]
