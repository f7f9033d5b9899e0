"""Compiles a function for a TPU that is not there. Import this before JAX.

It needs `pip install "jax[tpu]"`, whose libtpu holds the compiler. If a real TPU is not found,
set `JAX_PLATFORMS=tpu`.
"""

import glob
import importlib.util
import os

HAS_COMPILER = importlib.util.find_spec("libtpu") is not None
_WANTS_TPU = "tpu" in os.environ.get("JAX_PLATFORMS", "") or bool(glob.glob("/dev/accel[0-9]*"))

# Without a TPU, libtpu must not look for a device or a cloud.
if HAS_COMPILER and not _WANTS_TPU:
    os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu" if glob.glob("/dev/nvidia[0-9]*") else "cpu")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # no device is opened

import jax  # noqa: E402
from jax.experimental import topologies  # noqa: E402


def show_that_it_compiles(jitted, example):
    if jax.default_backend() == "tpu":
        return
    if not HAS_COMPILER:
        print('Install "jax[tpu]" to see this compile for a TPU.')
        return
    device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("chip",)), jax.P())
    lowered = jitted.lower(jax.ShapeDtypeStruct(example.shape, example.dtype, sharding=sharding))
    lowered.compile()
    print(
        f"Compiled for {device.device_kind}; host callbacks: {lowered.as_text().count('callback')}"
    )
