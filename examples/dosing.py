"""Fit a pharmacokinetic model to noisy blood levels under repeated oral doses.

The tablets act after an unknown lag, so the fit differentiates in the times of the doses too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import isocline

jax.config.update("jax_enable_x64", True)

NAMES = (
    "absorption (1/h)",
    "most clearance (mg/h)",
    "half-saturation (mg/l)",
    "volume (l)",
    "lag (h)",
)
TRUE = np.array([1.2, 25.0, 4.0, 30.0, 0.4])
FIRST_GUESS = np.array([0.6, 40.0, 8.0, 20.0, 0.2])
DOSE_TIMES = 12.0 * np.arange(6)
AMOUNTS = np.array([400.0, 200, 200, 0, 200, 200])  # a loading dose, and a missed one
SAMPLE_TIMES = (DOSE_TIMES[:, None] + [1, 1.5, 2.5, 4, 8, 11.5]).ravel()
NOISE = 0.03  # of the logarithm


def kinetics(t, drug, parameters):
    absorption, most, half, volume, _ = parameters
    level, absorbed = drug["body"] / volume, absorption * drug["gut"]
    return {"gut": -absorbed, "body": absorbed - most * level / (half + level)}


@jax.jit
def log_levels(log_parameters):
    *_, volume, lag = parameters = jnp.exp(log_parameters)
    solution = isocline.solve(
        kinetics,
        {"gut": 0.0, "body": 0.0},
        np.r_[0, SAMPLE_TIMES],
        parameters,
        event=isocline.doses(DOSE_TIMES + lag, {"gut": AMOUNTS}),
        solver=isocline.Tsit5(),
        rtol=1e-8,
    )
    return jnp.log(solution.ys["body"][1:] / volume)


measured = log_levels(np.log(TRUE)) + NOISE * np.random.default_rng(0).normal(
    size=SAMPLE_TIMES.size
)
fit = least_squares(
    lambda x: log_levels(x) - measured,
    np.log(FIRST_GUESS),
    jac=jax.jit(jax.jacfwd(log_levels)),
    bounds=(-np.inf, [np.inf] * 4 + [np.log(0.9)]),  # the first sample shows drug
)
errors = NOISE * np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))

print(f"{'':24} {'true':>7} {'fitted':>7} {'error':>6} {'errors off':>10}")
for name, true, found, error in zip(NAMES, TRUE, fit.x, errors):
    off = (found - np.log(true)) / error
    print(f"{name:24} {true:7.3g} {np.exp(found):7.3g} {error:6.1%} {off:+10.1f}")
