"""Compiles lowered programs for a TPU that is not there. `tpu.py` runs this file as a script.

For each job `N.mlir` it writes `N.json` as soon as the outcome is known, since the next may abort.
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib.xla_client import DeviceList

_KNOWN_TOPOLOGY = "v5e:2x2"
_EMPTY = b"module { func.func @main() { return } }"


def compiled(program: bytes, chips: list) -> dict[str, Any]:
    assignment = np.array([[chip.id for chip in chips]])
    options = get_compile_options(1, len(chips), assignment)
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(program)
        executable = chips[0].client.compile(module, DeviceList(tuple(chips)), options)
    sizes = executable.get_compiled_memory_stats()
    parts = ("argument", "output", "temp", "generated_code")
    memory = sum(getattr(sizes, f"{part}_size_in_bytes") for part in parts)
    return {
        "chip": chips[0].device_kind,
        "memory_bytes": memory - sizes.alias_size_in_bytes,
        "program": executable.hlo_modules()[0].to_string(),
    }


def main(topology: str, *jobs: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    try:
        chips = topologies.get_topology_desc(topology, "tpu").devices
    except Exception as error:
        topologies.get_topology_desc(_KNOWN_TOPOLOGY, "tpu")  # raises if libtpu itself is at fault
        Path("unknown_topology").write_text(str(error))
        return
    compiled(_EMPTY, chips[:1])  # so that a broken compiler is not blamed on the program
    Path("started").touch()
    for name, count in (job.split(":") for job in jobs):
        try:
            if int(count) > len(chips):
                raise ValueError(f"It spans {count} devices. Pass a `tpu` topology with as many.")
            outcome = compiled(Path(f"{name}.mlir").read_bytes(), chips[: int(count)])
        except Exception as error:
            outcome = {"fault": "refused", "reason": str(error)}
        Path("partial").write_text(json.dumps(outcome))
        Path("partial").rename(f"{name}.json")


if __name__ == "__main__":
    main(*sys.argv[1:])
