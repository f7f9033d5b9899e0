"""Robertson's chemical kinetics: three species, with rates nine decades apart."""

import jax
import jax.numpy as jnp
import numpy as np

import isocline

jax.config.update("jax_enable_x64", True)

# The state at t = 1e5, from Hairer & Wanner's stiff test set.
REFERENCE = np.array([1.7865921142e-02, 7.2747514684e-08, 9.8213400611e-01])


def robertson(t, y, rates):
    slow, fast, catalysed = rates * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
    return jnp.stack([catalysed - slow, slow - fast - catalysed, fast])


def solve(solver):
    return isocline.diffeqsolve(
        isocline.ODETerm(robertson),
        solver,
        t0=0.0,
        t1=1e5,
        dt0=None,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=jnp.array([0.04, 3e7, 1e4]),
        saveat=isocline.SaveAt(ts=10.0 ** np.arange(-2, 6)),
        stepsize_controller=isocline.PIDController(rtol=1e-7, atol=1e-13),
        throw=False,
    )


solution = solve(isocline.Rodas5P()).check()
print(f"{'t':>8} {'A':>14} {'B':>14} {'C':>14}")
for t, y in zip(solution.ts, solution.ys):
    print(f"{t:8g}", *(f"{amount:14.7e}" for amount in y))
error = np.max(np.abs(solution.ys[-1] / REFERENCE - 1))
print(f"\nRodas5P took {solution.stats['num_steps']} steps. Relative error at the end: {error:.1e}")

print("\nThe same problem with Tsit5, a method for non-stiff problems:")
print(solve(isocline.Tsit5()).explain())
