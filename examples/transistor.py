"""A two-stage transistor amplifier: a DAE whose singular mass matrix has no zero row.

The circuit is that of Hairer & Wanner, Solving ODEs II, section VI.1, with the second stage and the
reference value of the Test Set for IVP Solvers (Bari and CWI). The gradient says how the output's
power depends on each capacitor.
"""

import jax
import jax.numpy as jnp
import numpy as np

import isocline

jax.config.update("jax_enable_x64", True)

SUPPLY, THERMAL, ALPHA, SATURATION, R_IN, R = 6.0, 0.026, 0.99, 1e-6, 1000.0, 9000.0
CAPACITANCES = 1e-6 * np.arange(1, 6)
# Each capacitor joins two of the eight nodes, or one to the ground, which is node 8.
_nodes = np.eye(9)[:, :8]
INCIDENCE = _nodes[[0, 2, 3, 5, 6]] - _nodes[[1, 8, 4, 8, 7]]
AT_REST = np.array([0.0, 3, 3, 6, 3, 3, 6, 0])
PUBLISHED_OUTPUT = 1.236995868  # at t = 0.2


def currents(t, v, args):
    """What flows into each node through the resistors and the transistors."""
    signal = 0.1 * jnp.sin(200 * jnp.pi * t)

    def stage(base, emitter, collector):
        current = SATURATION * jnp.expm1((base - emitter) / THERMAL)
        return (
            (SUPPLY - 2 * base) / R - (1 - ALPHA) * current,
            current - emitter / R,
            (SUPPLY - collector) / R - ALPHA * current,
        )

    return jnp.stack([(signal - v[0]) / R_IN, *stage(*v[1:4]), *stage(*v[4:7]), -v[7] / R])


def power(log_capacitances):
    mass = INCIDENCE.T @ (jnp.exp(log_capacitances)[:, None] * INCIDENCE)
    ts = np.linspace(0, 0.2, 2001)
    solution = isocline.solve(currents, AT_REST, ts, mass_matrix=mass, rtol=1e-7, atol=1e-7)
    return jnp.log(jnp.mean(solution.ys[-100:, 7] ** 2)), solution


def main():
    gradient, solution = jax.jit(jax.grad(power, has_aux=True))(np.log(CAPACITANCES))
    output = solution.ys[:, 7]
    print(f"{solution.stats['num_steps']} steps")
    print(f"Input swing: 0.2 V. Output swing in the last period: {jnp.ptp(output[-100:]):.2f} V")
    print(f"Last output: {output[-1]:.7f} V, published: {PUBLISHED_OUTPUT:.7f} V")
    print("Per cent more power for 1% more of each capacitor:", np.round(gradient, 3))


if __name__ == "__main__":
    main()
