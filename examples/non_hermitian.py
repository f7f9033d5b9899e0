"""Eigenvalues of a non-Hermitian matrix inside a jitted, differentiated function.

A chain of masses on springs has a damper on each mass. With too little damping it rings, and with
too much it creeps. Gradient descent finds the dampers that make its slowest mode decay fastest.
The same step is then compiled for a TPU, which needs `pip install "jax[tpu]"` but no TPU.
"""

import importlib.util
import os

# libtpu is wanted for its compiler alone, and must not look for a device or a cloud. On a machine
# with an accelerator, set JAX_PLATFORMS to run there.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # no device is opened

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import topologies  # noqa: E402

from isocline import linalg  # noqa: E402

MASSES = 5


def growth_rates(log_dampers):
    """The real parts of the eigenvalues of x' = v, v' = -K x - D v."""
    eye = jnp.eye(MASSES)
    stiffness = 2 * eye - jnp.eye(MASSES, k=1) - jnp.eye(MASSES, k=-1)
    system = jnp.block([[0 * eye, eye], [-stiffness, -jnp.diag(jnp.exp(log_dampers))]])
    return linalg.eigvals(system).real


@jax.jit
def improve(log_dampers):
    def loss(log_dampers):
        rates = growth_rates(log_dampers)
        return jax.nn.logsumexp(20 * rates) / 20, jnp.max(rates)  # a smooth maximum

    gradient, slowest = jax.grad(loss, has_aux=True)(log_dampers)
    # Near critical damping two eigenvalues merge, and their derivatives grow without bound.
    return log_dampers - jnp.clip(gradient, -0.02, 0.02), -slowest


def compile_for_tpu():
    device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("chip",)), jax.P())
    lowered = improve.lower(jax.ShapeDtypeStruct((MASSES,), jnp.float32, sharding=sharding))
    lowered.compile()
    print(
        f"Compiled for {device.device_kind}; host callbacks: {lowered.as_text().count('callback')}"
    )


def main():
    log_dampers, decay_rates = jnp.log(jnp.linspace(0.05, 0.2, MASSES)), []
    for _ in range(300):
        log_dampers, decay_rate = improve(log_dampers)
        decay_rates.append(decay_rate)
    print(f"Decay rate of the slowest mode: {decay_rates[0]:.3f}, then {decay_rates[-1]:.3f}")
    print("Dampers:", " ".join(f"{damper:.2f}" for damper in jnp.exp(log_dampers)))
    if importlib.util.find_spec("libtpu") is None:
        print('Install "jax[tpu]" to see this compile for a TPU.')
    elif jax.default_backend() != "tpu":
        compile_for_tpu()


if __name__ == "__main__":
    main()
