"""Infer the heating and cooling of a reactor with NumPyro, where some proposals run away.

The scaled temperature follows θ' = heating e^θ − cooling θ. If the heating is too strong, it blows
up before the last measurement. The solve then fails, and that counts as a density of zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive, init_to_median

import isocline

numpyro.enable_x64()

TRUE = {"heating": 0.6, "cooling": 1.5, "noise": 0.02}
TS = np.linspace(0, 6, 25)


def reactor(t, temperature, args):
    heating, cooling = args
    return heating * jnp.exp(temperature) - cooling * temperature


def model(measured=None):
    heating = numpyro.sample("heating", dist.LogNormal(np.log(0.3), 1))
    cooling = numpyro.sample("cooling", dist.LogNormal(np.log(2.0), 1))
    noise = numpyro.sample("noise", dist.HalfNormal(0.1))
    solution = isocline.solve(reactor, 0.0, TS, (heating, cooling), throw=False, max_steps=500)
    solved = numpyro.deterministic("solved", isocline.is_successful(solution.result))
    numpyro.factor("exists", jnp.where(solved, 0, -jnp.inf))
    temperatures = jnp.where(solved, solution.ys, 0)
    numpyro.sample("temperature", dist.Normal(temperatures, noise), obs=measured)


keys = jax.random.split(jax.random.key(0), 3)
prior = Predictive(model, num_samples=200)(keys[0])
print(f"Solves that fail under the prior: {1 - prior['solved'].mean():.0%}")

measured = Predictive(numpyro.handlers.condition(model, TRUE), num_samples=1)(keys[1])
sampler = NUTS(model, dense_mass=True, init_strategy=init_to_median)
chain = MCMC(sampler, num_warmup=500, num_samples=500, progress_bar=False)
chain.run(keys[2], measured["temperature"][0])

print(f"{'':8} {'true':>7} {'mean':>7} {'spread':>7} {'spreads off':>11}")
for name, true in TRUE.items():
    samples = chain.get_samples()[name]
    mean, spread = samples.mean(), samples.std()
    print(f"{name:8} {true:7.3g} {mean:7.3g} {spread:7.2g} {(mean - true) / spread:+11.1f}")
