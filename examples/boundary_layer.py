"""Find the diffusivity behind a thin boundary layer, from a few noisy readings inside it.

A flow carries a solute towards a wall that absorbs it, while it reacts on the way:
D c'' + c' = c², with c = 0 at the wall and 1 at the inlet. The layer is about D wide.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import isocline

jax.config.update("jax_enable_x64", True)

TRUE, FIRST_GUESS, NOISE = 1e-4, 1e-3, 0.002
SENSORS = np.geomspace(2e-5, 2e-3, 12)
XS = np.linspace(0, 1, 11)


def transport(x, y, diffusivity):
    return {"c": y["slope"], "slope": (y["c"] ** 2 - y["slope"]) / diffusivity}


def ends(wall, inlet, diffusivity):
    return wall["c"], inlet["c"] - 1


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def misfit(log_diffusivity, readings):
    guess = {"c": XS, "slope": np.ones_like(XS)}  # it knows nothing of the layer
    solution = isocline.solve_bvp(transport, ends, XS, guess, jnp.exp(log_diffusivity[0]))
    levels = solution.evaluate(SENSORS)["c"]
    return jnp.mean((levels - readings) ** 2), (levels, solution.mesh)


(_, (levels, mesh)), _ = misfit(np.log([TRUE]), np.zeros_like(SENSORS))
readings = np.asarray(levels) + NOISE * np.random.default_rng(0).normal(size=len(SENSORS))


def objective(x):
    (value, _), gradient = misfit(x, readings)
    return value, gradient


fit = minimize(objective, np.log([FIRST_GUESS]), jac=True, bounds=np.log([[1e-5, 0.1]]), tol=1e-12)

nodes, inside = np.isfinite(mesh).sum(), np.sum(np.asarray(mesh) < 10 * TRUE)
print(f"The mesh has {nodes} nodes, {inside} of them within 10 D of the wall.")
print(f"Fitted diffusivity: {np.exp(fit.x[0]):.3e}, truly {TRUE:.3e}, in {fit.nfev} gradients.")
