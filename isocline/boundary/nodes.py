"""Loops over the nodes in use, so that work follows the mesh and not its capacity.

An array has a row for each node that the mesh may have, and a spare one at the end. That takes the
writes of a batch member whose own mesh has ended.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .._plumbing import masked_loop, row, select, set_row
from .._plumbing.kernels import by_route, unwritten

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")


def sweep(
    count: Array,
    body: Callable[[Array, Carry, Tree], tuple[Carry, Tree]],
    carry: Carry,
    arrays: Tree,
    reverse: bool = False,
    first: int = 1,
) -> tuple[Carry, Tree]:
    """For each `i` from `first` to `count`, `body(i, carry, arrays)` gives a carry and rows `i`.

    Under `shard_map`, all that the body reads must vary as `count` does.
    """

    def turn(state: tuple, going: Array) -> tuple:
        done, carry, arrays = state
        i = jnp.maximum(count + first - done if reverse else done, first)
        new, rows = body(i, carry, arrays)

        def write(array, own):
            return set_row(array, jnp.where(going, i, len(array) - 1), own)

        return done + 1, select(going, new, carry), jax.tree.map(write, arrays, rows)

    start = jnp.int32(first), carry, arrays
    return masked_loop(lambda state: state[0] <= count, turn, start, count)[1:]


def fold(count: Array, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """A `sweep` over the intervals that writes nothing."""
    return sweep(count, lambda i, carry, _: (body(i, carry), None), carry, None)[0]


def filled(arrays: Tree, count: Array, rows: Callable[[Array], Tree], first: int = 1) -> Tree:
    """`arrays`, with `rows(i)` in place from `first` to `count`."""
    return sweep(count, lambda i, *_: (None, rows(i)), None, arrays, first=first)[1]


def blank(like: Any, shape: tuple[int, ...], count: Array, dtype: Any = None) -> Array:
    """Room for as many rows of a `shape` as `like` has. The compiled route does not clear it."""
    kind = jax.ShapeDtypeStruct((like.shape[0], *shape), dtype or like.dtype)
    return by_route(
        lambda model: unwritten([kind], model)[0],
        lambda _: jnp.zeros(kind.shape, kind.dtype),
        count,
    )


def rows_at(arrays: Tree, i: Array) -> Tree:
    return jax.tree.map(lambda array: row(array, i), arrays)


def peaks(values: Array, count: Array) -> Array:
    """The largest coefficient of each component, over all nodes. NaN if it has one."""
    largest = fold(count, lambda i, most: jnp.maximum(most, abs(row(values, i))), abs(values[0]))
    return jnp.max(largest, axis=0)
