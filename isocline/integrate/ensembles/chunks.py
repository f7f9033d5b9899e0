"""The members of one device, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import has_io_callback, scan
from ..._plumbing.schedules import chunked, joined
from ..output.progress import AbstractProgressMeter


def size_of(batch: PyTree) -> int:
    leaves = jax.tree.leaves_with_path(batch)
    for path, leaf in leaves:
        if not eqx.is_array(leaf) or not leaf.ndim or len(leaf) != len(leaves[0][1]):
            found = f"has shape {leaf.shape}" if eqx.is_array(leaf) else f"is {leaf!r}"
            raise ValueError(
                f"`batch{jax.tree_util.keystr(path)}` {found}, but all leaves must be arrays with "
                "one leading axis over the members. Let `fn` close over what they share."
            )
    if not leaves:
        raise ValueError("`batch` holds no array. Give one with a leading axis over the members.")
    return len(leaves[0][1])


def chunk_by_chunk(
    fn: Callable, batch: PyTree, most: int, report: Callable[[Any, Array], Any], shown: Any
) -> tuple[Any, PyTree]:
    """The meter's last state, and the results."""
    size = size_of(batch)
    if size <= most:
        return shown, jax.vmap(fn)(batch)
    chunks = chunked(batch, most)
    count, solve = size_of(chunks), jax.jit(jax.vmap(fn))
    if not has_io_callback(solve, jax.tree.map(lambda x: x[0], chunks)):  # JAX will not repeat one
        solve = jax.checkpoint(solve, prevent_cse=False)

    def turn(carry: tuple[Any, Array], chunk: PyTree) -> tuple[tuple[Any, Array], PyTree]:
        results, done = solve(chunk), carry[1] + 1
        return (report(carry[0], done.astype(jnp.float32) / count), done), results

    (shown, _), results = scan(turn, (shown, jnp.int32(0)), chunks, batch)
    return shown, joined(results, size)


@eqx.filter_jit
def on_one_device(fn: Callable, batch: PyTree, most: int, meter: AbstractProgressMeter) -> PyTree:
    shown, results = chunk_by_chunk(fn, batch, most, meter.step, meter.init())
    meter.close(shown)
    return results
