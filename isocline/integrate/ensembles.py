"""Many solves at once, over cores, devices and hosts."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from .._plumbing import (
    as_integer,
    is_outside_transformations,
    require_arguments,
    require_instance,
    vary_like,
)
from .._plumbing.schedules import chunked, joined, padded
from .meters import AbstractProgressMeter, NoProgressMeter

_CPU_CHUNK, _ACCELERATOR_CHUNK = 1024, 16_384
# Each core takes several tasks, so that none is left with the slow members, of at least this size.
_TASKS_PER_CORE, _LEAST_TASK = 8, 64


def ensemble(
    fn: Callable[[PyTree], PyTree],
    batch: PyTree,
    *,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    progress_meter: AbstractProgressMeter = NoProgressMeter(),
) -> PyTree:
    """What `jax.vmap(fn)(batch)` returns, in bounded memory and on all the hardware.

    Each device takes a share of the members, and runs its own loop over them. It works under `jit`
    and `grad`. Called outside those on a single CPU device, it uses every core.

    Args:
        fn: A function of one member.
        batch: A pytree of arrays with one leading axis, of any length.
        mesh: The devices to use, which may span hosts. By default they are all the local ones.
        chunk_size: The most members that a device holds at once: by default 1,024 on a CPU and
            16,384 elsewhere. With several chunks, reverse mode solves each again.
        progress_meter: `TqdmProgressMeter(refresh_steps=1)` or `TextProgressMeter()`, to show the
            chunks done.
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of one member, not {fn!r}. It comes first.")
    require_arguments(fn, "fn", "member")
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a `jax.sharding.Mesh`, not {mesh!r}. See `jax.make_mesh`.")
    require_instance(progress_meter, "progress_meter", AbstractProgressMeter, "TqdmProgressMeter()")
    size = _size_of(batch)
    is_inside_a_mesh = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if mesh is None and not is_inside_a_mesh and jax.local_device_count() > 1:
        mesh = _mesh_of(batch) or Mesh(jax.local_devices(), ("members",))
    is_cpu = (jax.default_backend() if mesh is None else mesh.devices.flat[0].platform) == "cpu"
    default = _CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK
    most = default if chunk_size is None else as_integer(chunk_size, "chunk_size")

    if not size:
        return jax.vmap(fn)(batch)
    if mesh is not None:
        return _over_devices(fn, _freed(batch, mesh), mesh, most, progress_meter)
    if is_cpu and is_outside_transformations():
        return _over_cores(fn, batch, most, progress_meter)
    return _on_one_device(fn, batch, most, progress_meter)


def _size_of(batch: PyTree) -> int:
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


def _mesh_of(batch: PyTree) -> Mesh | None:
    """That on which the batch lies already."""
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer):
            mesh = getattr(leaf.sharding, "mesh", None)
            if isinstance(mesh, Mesh) and mesh.size > 1:
                return mesh
    return None


def _freed(batch: PyTree, mesh: Mesh) -> PyTree:
    """An array that is committed to other devices is copied to the mesh's."""

    def free(leaf: Any) -> Any:
        is_held = (
            isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
        )
        if is_held and leaf.sharding.device_set != set(mesh.devices.flat):
            return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))
        return leaf

    return jax.tree.map(free, batch)


def _chunk_by_chunk(
    fn: Callable, batch: PyTree, most: int, report: Callable[[Any, Array], Any], shown: Any
) -> tuple[Any, PyTree]:
    """The meter's last state, and the results."""
    size = _size_of(batch)
    if size <= most:
        return shown, jax.vmap(fn)(batch)
    chunks = chunked(batch, most)
    count, solve = _size_of(chunks), jax.checkpoint(jax.vmap(fn), prevent_cse=False)

    def turn(carry: tuple[Any, Array], chunk: PyTree) -> tuple[tuple[Any, Array], PyTree]:
        results, done = solve(chunk), carry[1] + 1
        return (report(carry[0], done.astype(jnp.float32) / count), done), results

    (shown, _), results = lax.scan(turn, vary_like((shown, jnp.int32(0)), batch), chunks)
    return shown, joined(results, size)


@eqx.filter_jit
def _on_one_device(fn: Callable, batch: PyTree, most: int, meter: AbstractProgressMeter) -> PyTree:
    shown, results = _chunk_by_chunk(fn, batch, most, meter.step, meter.init())
    meter.close(shown)
    return results


@eqx.filter_jit
def _over_devices(
    fn: Callable, batch: PyTree, mesh: Mesh, most: int, meter: AbstractProgressMeter
) -> PyTree:
    size, split, whole = _size_of(batch), PartitionSpec(mesh.axis_names), PartitionSpec()
    shared, rest = eqx.partition(fn, eqx.is_array)

    def report(shown: Any, progress: Array) -> Any:
        if isinstance(meter, NoProgressMeter):
            return shown
        is_first = lax.axis_index(mesh.axis_names) == 0
        return lax.cond(is_first, lambda: meter.step(shown, progress), lambda: shown)

    def share(shared: Any, batch: PyTree, shown: Any) -> tuple[Any, PyTree]:
        return _chunk_by_chunk(eqx.combine(shared, rest), batch, most, report, shown)

    def placed(tree: PyTree, spec: PartitionSpec) -> PyTree:
        if AxisType.Explicit not in mesh.axis_types:
            return tree
        return jax.sharding.reshard(tree, NamedSharding(mesh, spec))

    even = -(-size // mesh.size) * mesh.size
    batch = placed(jax.tree.map(lambda leaf: padded(leaf, even), batch), split)
    # Unchecked, so that `fn` needs no casts of its own, and the gradients of what it closes over
    # are summed once, at the end.
    shown, results = jax.shard_map(
        share, mesh=mesh, in_specs=(whole, split, whole), out_specs=(whole, split), check_vma=False
    )(shared, batch, meter.init())
    meter.close(shown)
    return results if even == size else jax.tree.map(lambda x: x[:size], placed(results, whole))


@eqx.filter_jit
def _task(fn: Callable, batch: PyTree, first: Array, width: int, most: int) -> PyTree:
    members = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, width), batch)
    return _chunk_by_chunk(fn, members, most, lambda *_: None, None)[1]


def _over_cores(fn: Callable, batch: PyTree, most: int, meter: AbstractProgressMeter) -> PyTree:
    """XLA runs a loop on one core, but the loops of several threads side by side."""
    size = _size_of(batch)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    width = -(-size // (cores * int(np.clip(size // (cores * _LEAST_TASK), 1, _TASKS_PER_CORE))))
    # The last task overlaps the one before, so that all have one shape.
    firsts = [np.int32(min(first, size - width)) for first in range(0, size, width)]
    batch = jax.tree.map(jnp.asarray, batch)
    # Compiled here, since JAX's settings belong to a thread.
    task = _task.lower(fn, batch, firsts[0], width, most).compile()  # pyright: ignore[reportFunctionMemberAccess]

    def finish(first: np.int32) -> PyTree:
        return jax.block_until_ready(task(fn, batch, first, width, most))

    parts, shown, pool = [], meter.init(), ThreadPoolExecutor(cores)
    try:
        for part in pool.map(finish, firsts):
            parts.append(part)
            shown = _report(meter, shown, np.float32(len(parts) / len(firsts)))
    finally:
        pool.shutdown(cancel_futures=True)
    meter.close(shown)
    return _concatenated(parts, len(firsts) * width - size)


def _report(meter: AbstractProgressMeter, shown: Any, progress: Any) -> Any:
    return shown if isinstance(meter, NoProgressMeter) else _step(meter, shown, progress)


@eqx.filter_jit
def _step(meter: AbstractProgressMeter, shown: Any, progress: Array) -> Any:
    return meter.step(shown, progress)


@functools.partial(jax.jit, static_argnums=1)
def _concatenated(parts: list[PyTree], overlap: int) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.concatenate([*xs[:-1], xs[-1][overlap:]]), *parts)
