"""The bifurcation diagram of an exothermic stirred-tank reactor, and one of its limit cycles.

The model is that of Uppal, Ray & Poore (1974), Chem. Eng. Sci. 29, 967-985.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import isocline
from isocline import analysis, plot

jax.config.update("jax_enable_x64", True)

HEAT, COOLING = 14.0, 2.0

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--picture", default="bifurcations.png", help="default: bifurcations.png")
picture = parser.parse_args().picture


def reactor(t, y, damkoehler):
    reaction = damkoehler * (1 - y["conversion"]) * jnp.exp(y["temperature"])
    return {
        "conversion": reaction - y["conversion"],
        "temperature": HEAT * reaction - (1 + COOLING) * y["temperature"],
    }


branch = analysis.continuation(reactor, {"conversion": 0.0, "temperature": 0.0}, 0.02, 0.2)
for name, points in ("Fold", branch.folds), ("Hopf point", branch.hopfs):
    for p in points.ps[np.isfinite(points.ps)]:
        print(f"{name} at Da = {p:.8f}")

damkoehler = 0.125  # below the Hopf point, where no steady state is stable
start = {"conversion": 0.3, "temperature": 1.5}
solution = isocline.diffeqsolve(
    isocline.ODETerm(reactor),
    isocline.Tsit5(),
    *(0.0, 20.0, None, start, damkoehler),
    saveat=isocline.SaveAt(dense=True),
    stepsize_controller=isocline.PIDController(1e-8, 1e-8),
)
orbit = analysis.periodic_orbit(reactor, solution.evaluate(20.0), 3.0, damkoehler)
print(f"At Da = {damkoehler} the cycle has period {orbit.period:.6f}. Stable: {orbit.stable}")

figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot.bifurcation_diagram(branch, "temperature", left, parameter="Damköhler number")
plot.phase_portrait(reactor, solution, damkoehler, right, xlim=(0.2, 1.0))
figure.savefig(picture, dpi=90)
