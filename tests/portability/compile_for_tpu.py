"""Compiles cases with the real TPU compiler, which needs no TPU.

Run as `python -m tests.portability.compile_for_tpu DTYPE CASE...`. The compiler may abort the
process, so it has one of its own, and each outcome is printed as soon as it is known.
"""

import functools
import json
import sys

import jax

from benchmarks.tpu_compiler import chips

from .cases import CASES, SHARDED, UNPORTABLE, VARIANTS
from .findings import collectives_in_loops, findings
from .linalg_cases import LINALG_CASES


def main(dtype, *names):
    devices = chips()
    jax.config.update("jax_enable_x64", dtype == "float64")
    for name in names:
        function, size = (CASES | LINALG_CASES | UNPORTABLE | VARIANTS | SHARDED)[name]
        mesh = jax.sharding.Mesh(devices if name in SHARDED else devices[:1], ("chips",))
        sharding = jax.NamedSharding(mesh, jax.P("chips") if name in SHARDED else jax.P())
        function = functools.partial(function, mesh=mesh) if name in SHARDED else function
        y = jax.ShapeDtypeStruct((size,), dtype, sharding=sharding)
        try:
            lowered = jax.jit(functools.partial(function, throw=True)).lower(y)
            found = findings(lowered.as_text())
            found += collectives_in_loops(lowered.compile().as_text())
        except Exception as error:
            found = [f"refused: {error}"]
        print("outcome", json.dumps({name: found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
