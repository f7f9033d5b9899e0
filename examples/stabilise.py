"""Tune two feedback gains by gradient descent until an inverted pendulum's rest is stable."""

import jax
import jax.numpy as jnp

from isocline import analysis

jax.config.update("jax_enable_x64", True)

WIND = 0.2  # which keeps the equilibrium off the vertical, by an angle that depends on the gains


def pendulum(t, y, gains):
    wanted = -gains["angle"] * y["angle"] - gains["spin"] * y["spin"]
    return {
        "angle": y["spin"],
        "spin": jnp.sin(y["angle"]) + WIND * jnp.cos(y["angle"]) + y["torque"],
        "torque": 2 * (wanted - y["torque"]),  # the motor lags
    }


def upright(gains):
    return analysis.steady_state(pendulum, {"angle": 0.0, "spin": 0.0, "torque": 0.0}, gains)


@jax.jit
@jax.value_and_grad
def growth_rate(gains):
    return upright(gains).eigenvalues[0].real


gains = {"angle": jnp.array(3.0), "spin": jnp.array(0.1)}
for _ in range(100):
    rate, gradient = growth_rate(gains)
    print(f"gains {gains['angle']:.3f} and {gains['spin']:.3f}: growth rate {rate:+.3f}")
    if rate < -0.1:
        break
    gains = jax.tree.map(lambda gain, slope: gain - slope, gains, gradient)

state = upright(gains)
print(f"Stable: {state.stable}, at an angle of {state.y['angle']:.3f}.")
