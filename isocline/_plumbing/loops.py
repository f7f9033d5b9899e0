"""Loops and branches for the numerical code, which need no thought of `vmap` or `shard_map`.

Under `vmap` a loop runs while any member needs it. Under `shard_map` its carry varies over the same
axes as `model`, which is any pytree of the arrays that the body reads.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .batching import batch_any, batch_mask, select
from .sharding import vary_like

Tree = TypeVar("Tree")


def while_loop(
    is_going: Callable[[Tree], Array], body: Callable[[Tree], Tree], carry: Tree, model: Any
) -> Tree:
    """Repeats `body` while `is_going`. A batch member that has stopped keeps its carry."""
    return masked_loop(is_going, lambda last, going: select(going, body(last), last), carry, model)


def masked_loop(
    is_going: Callable[[Tree], Array], body: Callable[[Tree, Array], Tree], carry: Tree, model: Any
) -> Tree:
    """`while_loop`, for a carry too large to be copied at each turn.

    `body(carry, going)` must itself leave a member that is not `going` unchanged.
    """
    return lax.while_loop(
        lambda carry: batch_any(is_going(carry)),
        lambda carry: body(carry, batch_mask(is_going(carry))),
        vary_like(carry, (carry, model)),
    )


def scan(
    body: Callable[[Tree, Any], tuple[Tree, Any]],
    carry: Tree,
    xs: Any,
    model: Any,
    reverse: bool = False,
) -> tuple[Tree, Any]:
    return lax.scan(body, vary_like(carry, model), xs, reverse=reverse)


def cond_any(flag: Array, compute: Callable[[], Tree], otherwise: Tree, model: Any) -> Tree:
    """`compute()` if `flag` else `otherwise`, skipping the work if no batch member needs it.

    Under `shard_map` the result varies like `model`.
    """
    otherwise = vary_like(otherwise, model)

    def for_those_that_need_it() -> Tree:
        return vary_like(select(batch_mask(flag), compute(), otherwise), model)

    return lax.cond(batch_any(flag), for_those_that_need_it, lambda: otherwise)


def shortcut(is_needed: Array, compute: Callable[[], Tree], usual: Tree, model: Any) -> Tree:
    """`compute()`, which gives the `usual` unless it `is_needed`. Only a CPU gains by a branch."""
    traced = jax.jit(compute)
    return lax.platform_dependent(
        cpu=lambda: cond_any(is_needed, traced, usual, model),
        default=lambda: vary_like(traced(), model),
    )


def if_needed(flag: Array, compute: Callable[[], Tree], model: Any) -> Tree:
    """`cond_any`, with zeros otherwise."""
    traced = jax.jit(compute)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced.eval_shape())
    return cond_any(flag, traced, zeros, model)


def repeat(start: Any, stop: Any, body: Callable[[Array, Tree], Tree], carry: Tree, model: Any):
    """`lax.fori_loop` with a 32-bit index and a carry that varies like `model`.

    It has a reverse mode only if the bounds are Python's integers: `jnp.int32(3)` may be traced.
    """
    if isinstance(stop, int) and stop <= start:
        return carry  # the body may index an empty array
    bounds = (np.int32(start), np.int32(stop)) if isinstance(stop, int) else (start, stop)
    return lax.fori_loop(*bounds, body, vary_like(carry, (carry, model)))
