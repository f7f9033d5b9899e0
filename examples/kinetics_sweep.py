"""A sweep of stiff kinetics in float32, on whatever device is present.

An enzyme binds its substrate up to a million times faster than it turns it over. The sweep finds
where the Michaelis-Menten law, which takes that binding to be instant, predicts the yield. The same
program is then lowered for a TPU, which needs no TPU.
"""

import jax
import jax.numpy as jnp

import isocline

BINDING, RELEASE, TURNOVER = 1e6, 1e5, 1.0
ENZYME_SHARES = jnp.logspace(-4, 1, 1001)  # of the substrate


def mass_action(t, y, args):
    bound = BINDING * y["enzyme"] * y["substrate"] - RELEASE * y["complex"]
    made = TURNOVER * y["complex"]
    return {"substrate": -bound, "enzyme": made - bound, "complex": bound - made, "product": made}


def michaelis_menten(t, product, enzyme):
    substrate = 1 - product
    return TURNOVER * enzyme * substrate / ((RELEASE + TURNOVER) / BINDING + substrate)


@jax.jit
@jax.vmap
def yields(enzyme):
    ts = jnp.array([0, 0.8]) / (TURNOVER * enzyme)
    y0 = {"substrate": 1.0, "enzyme": enzyme, "complex": 0.0, "product": 0.0}
    full = isocline.solve(mass_action, y0, ts, throw=False)
    reduced = isocline.solve(
        michaelis_menten, 0.0, ts, enzyme, solver=isocline.Tsit5(), throw=False
    )
    return full, reduced


def main():
    full, reduced = (solution.check() for solution in yields(ENZYME_SHARES))
    made, steps = full.ys["product"][:, -1], full.stats["num_steps"]
    print(f"{len(made)} solves in {made.dtype} on a {jax.default_backend().upper()}")
    print(f"Steps: {steps.min()} to {steps.max()}")
    print("Enzyme  Yield   By Michaelis-Menten")
    for i in range(0, len(made), 200):
        print(f"{ENZYME_SHARES[i]:<7.0e} {made[i]:.4f}  {reduced.ys[i, -1]:.4f}")
    print(isocline.check_backends(yields, ENZYME_SHARES, backends=["tpu"]))


if __name__ == "__main__":
    main()
