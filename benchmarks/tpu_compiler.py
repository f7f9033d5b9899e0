"""The real TPU compiler, which needs no TPU. It may abort, so give it a process of its own."""

import os
import re

import jax
from jax.experimental import topologies


def chips() -> list:
    """Four of a v5e. Call it before anything else uses JAX."""
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",  # or libtpu asks a cloud metadata server
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # no device is opened, so processes may overlap
    )
    jax.config.update("jax_platforms", "cpu")
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices


def in_loops(hlo: str) -> list[str]:
    """The lines of a compiled program that lie inside a loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.S | re.M))
    waiting, inside = re.findall(r"(?:body|condition)=%([\w.-]+)", hlo), set()
    while waiting:
        if (name := waiting.pop()) in bodies and name not in inside:
            inside.add(name)
            waiting += re.findall(r"%([\w.-]+)", bodies[name])
    return [line.strip() for name in sorted(inside) for line in bodies[name].splitlines()]
