"""Fit an SBML model to a table of measurements from many starts, with error bars."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import isocline

jax.config.update("jax_enable_x64", True)

HERE = Path(__file__).parent
FITTED = ["k_on", "k_off", "k_cat", "k_back"]
NOISE = 0.02  # the standard deviation of each measurement
STARTS, STEPS = 24, 40

model = isocline.sbml.load(HERE / "receptor.xml")
table = np.genfromtxt(HERE / "receptor.csv", delimiter=",", names=True)
measured = table.dtype.names[1:]


def residuals(logarithms):
    """A start far from the data may fail to solve. Its residuals are then infinite."""
    parameters = dict(zip(FITTED, jnp.exp(logarithms)))
    ys = model.solve(table["time"], parameters, outputs=measured, throw=False).ys
    return jnp.concatenate([ys[name] - table[name] for name in measured]) / NOISE


def fit(start):
    """The method of Levenberg and Marquardt: a step that does not help raises the damping."""

    def step(_, state):
        trial, damping, best = state
        jacobian, r = jax.jacfwd(lambda x: (residuals(x),) * 2, has_aux=True)(trial)
        found = {"x": trial, "cost": r @ r, "slope": r @ jacobian, "matrix": jacobian.T @ jacobian}
        helps = found["cost"] < best["cost"]
        best = jax.tree.map(lambda new, old: jnp.where(helps, new, old), found, best)
        damping = jnp.where(helps, damping / 3, damping * 4)
        change = jnp.linalg.solve(best["matrix"] + damping * identity, best["slope"])
        return best["x"] - jnp.clip(change, -1, 1), damping, best

    identity = jnp.eye(len(start))
    nothing = {"x": start, "cost": jnp.inf, "slope": 0 * start, "matrix": identity}
    return jax.lax.fori_loop(0, STEPS, step, (start, 10.0, nothing))[2]


starts = np.log(10) * np.random.default_rng(0).uniform(-2, 2, (STARTS, len(FITTED)))
fits = isocline.ensemble(fit, starts)
best = jax.tree.map(lambda x: x[jnp.argmin(fits["cost"])], fits)

# At the best fit, the inverse of JᵀJ estimates the covariance of the logarithms.
shares = jnp.sqrt(jnp.diag(isocline.linalg.inv(best["matrix"])))
print(f"{jnp.sum(fits['cost'] < best['cost'] + 0.01)} of {STARTS} starts reached the best fit.")
print(f"Chi-squared: {best['cost']:.1f}, for {len(table) * len(measured) - len(FITTED)} degrees.")
for name, value, share in zip(FITTED, jnp.exp(best["x"]), shares):
    print(f"{name:6} = {value:.3f} ± {value * share:.3f}")
