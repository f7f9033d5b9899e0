"""Turing spots on a periodic grid, with a sparse Jacobian, and a rate fitted to an early picture.

The reaction is Schnakenberg's (1979). The picture needs matplotlib.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import isocline

FEED, SPACING, DIFFUSION = 0.9, 1.0, np.array([1.0, 30.0])


def schnakenberg(t, y, feed):
    u, v = y[..., 0], y[..., 1]
    around = sum(jnp.roll(y, shift, axis) for shift in (-1, 1) for axis in (0, 1))
    made = u**2 * v
    return DIFFUSION * (around - 4 * y) / SPACING**2 + jnp.stack([0.1 - u + made, feed - made], -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=32, help="along each side")
    parser.add_argument("--picture", default="reaction_diffusion.png")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    y0 = jnp.array([1.0, 0.9] + 0.1 * rng.normal(size=(options.points, options.points, 2)))
    pattern = isocline.find_sparsity(schnakenberg, 0.0, y0, FEED)
    term = isocline.ODETerm(schnakenberg, jac_sparsity=pattern)
    print(f"{y0.size} unknowns, {pattern.nnz} entries in the Jacobian")

    def activator(feed, t1):
        return isocline.solve(term, y0, [0.0, t1], feed, solver=isocline.BDF()).ys[-1, ..., 0]

    spots, early = (activator(jnp.array(FEED), t1) for t1 in (100.0, 5.0))
    observed = early + 0.01 * rng.normal(size=early.shape)

    @jax.jit
    def gauss_newton(feed):
        predicted, slope = jax.jvp(lambda feed: activator(feed, 5.0), (feed,), (jnp.ones(()),))
        return feed + jnp.sum(slope * (observed - predicted)) / jnp.sum(slope**2)

    feed = jnp.array(0.7)
    for _ in range(5):
        feed = gauss_newton(feed)
    print(f"Fitted feed: {feed:.4f}, true: {FEED}")

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    figure.colorbar(left.imshow(spots, interpolation="bicubic"))
    left.set_title("The activator at t = 100")
    right.spy(pattern, markersize=0.2)
    right.set_title("Entries of the Jacobian")
    figure.savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()
