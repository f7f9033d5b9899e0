"""Eigenvalues of a non-Hermitian matrix inside a jitted, differentiated function.

A chain of masses on springs has a damper on each mass. With too little damping it rings, and with
too much it creeps. Gradient descent finds the dampers that make its slowest mode decay fastest.
The same step is then lowered for a TPU, which needs no TPU.
"""

import jax
import jax.numpy as jnp

from isocline import check_backends, linalg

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


def main():
    log_dampers, decay_rates = jnp.log(jnp.linspace(0.05, 0.2, MASSES)), []
    for _ in range(300):
        log_dampers, decay_rate = improve(log_dampers)
        decay_rates.append(decay_rate)
    print(f"Decay rate of the slowest mode: {decay_rates[0]:.3f}, then {decay_rates[-1]:.3f}")
    print("Dampers:", " ".join(f"{damper:.2f}" for damper in jnp.exp(log_dampers)))
    print(check_backends(improve, log_dampers, backends=["tpu"]))


if __name__ == "__main__":
    main()
