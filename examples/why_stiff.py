"""Why Robertson's problem is stiff, in words and in pictures."""

import argparse

import jax
import jax.numpy as jnp
from matplotlib import pyplot

import isocline
from isocline import analysis, plot

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--picture", default="why_stiff.png", help="default: why_stiff.png")
picture = parser.parse_args().picture


def robertson(t, y, args):
    slow, fast, catalysed = 0.04 * y["A"], 3e7 * y["B"] ** 2, 1e4 * y["B"] * y["C"]
    return {"A": catalysed - slow, "B": slow - fast - catalysed, "C": fast}


def solve(solver):
    return isocline.diffeqsolve(
        isocline.ODETerm(robertson),
        solver,
        *(0.0, 1e5, None, {"A": 1.0, "B": 0.0, "C": 0.0}),
        saveat=isocline.SaveAt(steps=True),
        stepsize_controller=isocline.PIDController(1e-6, 1e-10),
        throw=False,
    )


stiff, explicit = solve(isocline.Rodas5P()), solve(isocline.Tsit5())
stiffness = analysis.stiffness(robertson, stiff)
print(stiff, explicit, stiffness, sep="\n\n")

figure, axes = pyplot.subplots(2, 2, figsize=(10, 7), layout="constrained")
plot.trajectories(stiff, axes[0, 0], logx=True, logy=True).set(ylim=(1e-8, 2), title="B is a trace")
plot.step_sizes(explicit, axes[0, 1], logx=True).set_title("Its time scale holds Tsit5 back")
# Each eigenvalue times the step that was taken to there.
for ax, solution, solver in zip(axes[1], (stiff, explicit), (isocline.Rodas5P(), isocline.Tsit5())):
    steps = jnp.diff(solution.ts, prepend=0.0)
    plot.eigenvalues(analysis.stiffness(robertson, solution), solver, steps, ax)
axes[1, 0].set_title("Rodas5P steps far beyond it")
axes[1, 1].set_title("Tsit5 hovers at the edge of its region")
figure.savefig(picture, dpi=90)
