"""One second-order equation that many tests share, so that they share its programs too."""

import jax.numpy as jnp
import numpy as np

import isocline as iso

NAMES = ("spring", "drag", "force", "heat", "wave", "step", "left", "right", "is_free")
JUMP, FREQUENCY = 0.3137, 40.0


def field(t, y, p):
    own = p["spring"] * y[0] + p["drag"] * y[1] + p["force"] + p["wave"] * jnp.sin(FREQUENCY * t)
    heat = p["heat"] * jnp.exp(jnp.where(p["heat"] == 0, 0, y[0]))
    return [y[1], own + heat + jnp.where(t > JUMP, p["step"], 0)]


def ends(ya, yb, p):
    fixed = jnp.stack([ya[0] - p["left"], yb[0] - p["right"]])
    return jnp.where(p["is_free"] == 0, fixed, jnp.stack([ya[1], yb[1]]))


def second_order(span=(0.0, 1.0), guess=0.0, dtype=np.float64, throw=False, **options):
    p = {name: jnp.asarray(options.pop(name, 0.0), dtype) for name in NAMES}
    ts = jnp.linspace(*span, 5, dtype=dtype)
    return iso.solve_bvp(field, ends, ts, jnp.full((5, 2), guess, dtype), p, throw=throw, **options)


def points(start=0.0, end=1.0, dtype=np.float64):
    """They crowd towards both ends."""
    near = np.logspace(-7, -1, 60)
    shares = np.concatenate([near, np.linspace(0, 1, 301), 1 - near])
    return (start + (end - start) * shares).astype(dtype).astype(float)


def assert_near(found, exact, tolerance):
    """Relative to the peak."""
    np.testing.assert_allclose(found, exact, rtol=0, atol=tolerance * np.max(np.abs(exact)))
