"""Prints an ensemble's values and gradient. It is run alone, or as one of two hosts."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import isocline as iso

STARTS = np.r_[np.linspace(0.1, 0.8, 10), 2.0]  # the last blows up


def member(y0, rate=1.0):
    field = lambda t, y, args: rate * y**2  # noqa: E731
    return iso.solve(
        field, y0, [0.0, 1.0], solver=iso.Rodas3P(), rtol=1e-8, throw=False, max_steps=3000
    )


def main(address=None, index=None):
    jax.config.update("jax_enable_x64", True)
    mesh = None
    if address:
        jax.config.update("jax_num_cpu_devices", 2)
        options = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
        jax.distributed.initialize(address, 2, int(index), initialization_timeout=120, **options)
        mesh = jax.sharding.Mesh(jax.devices(), ("members",))

    def loss(rate):
        solutions = iso.ensemble(lambda y0: member(y0, rate), STARTS, mesh=mesh, chunk_size=2)
        return jnp.sum(jnp.where(iso.is_successful(solutions.result), solutions.ys[:, 1], 0))

    solutions = iso.ensemble(member, STARTS, mesh=mesh)
    outcome = {
        "devices": jax.device_count(),
        "ys": process_allgather(solutions.ys, tiled=True)[:-1, 1].tolist(),
        "gradient": float(jax.jit(jax.grad(loss))(1.0)),
        "failed": int(iso.tally(solutions).failed),
    }
    print("outcome", json.dumps(outcome))
    if address:
        jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
