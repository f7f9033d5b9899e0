"""The public call, which picks the hardware."""

from collections.abc import Callable

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from ..._plumbing import as_integer, is_outside_transformations, require_arguments, require_instance
from ..._plumbing.snapshot import Snapshot
from ..output.progress import AbstractProgressMeter, NoProgressMeter
from .chunks import on_one_device, size_of
from .cores import over_cores
from .devices import mesh_around, over_devices

_CPU_CHUNK, _ACCELERATOR_CHUNK = 1024, 16_384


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
    and `grad`. Called outside those on a CPU, it uses every core.

    Args:
        fn: A function of one member.
        batch: A pytree of arrays with one leading axis, of any length.
        mesh: The devices to use, which may span hosts. By default they are those of
            `jax.set_mesh`, or those that hold the batch, or all the local ones.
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
    size = size_of(batch)
    platform = jax.default_backend() if mesh is None else mesh.devices.flat[0].platform
    default = _CPU_CHUNK if platform == "cpu" else _ACCELERATOR_CHUNK
    most = default if chunk_size is None else as_integer(chunk_size, "chunk_size")
    if not size:
        return jax.vmap(fn)(batch)

    member = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batch)
    fn, is_inside_a_mesh = Snapshot(fn, member), bool(jax.sharding.get_abstract_mesh().manual_axes)
    devices = mesh if mesh is not None or is_inside_a_mesh else mesh_around(batch)
    if devices is None and not is_inside_a_mesh:
        if platform == "cpu" and is_outside_transformations():
            return over_cores(fn, batch, most, progress_meter)
        if jax.local_device_count() > 1:
            devices = Mesh(jax.local_devices(), ("members",))
    if devices is None:
        return on_one_device(fn, batch, most, progress_meter)
    return over_devices(fn, batch, devices, most, progress_meter)
