"""A child process that solves as if JAX had deleted what it has marked for deletion."""

import sys

import equinox  # noqa: F401  (it registers its own primitives in the old way)
import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

used = []  # an error alone could be caught


def refuse(name):
    """JAX itself still needs these names, so they fail only for Isocline."""
    frame = sys._getframe(2)
    if frame.f_globals["__name__"].startswith("isocline"):
        used.append(f"{name} at {frame.f_code.co_filename}:{frame.f_lineno}")
        raise AttributeError(name)


def poison(name, is_legacy=lambda *_, **__: True):
    original = getattr(core.Jaxpr, name)
    is_property = isinstance(original, property)

    def guarded(self, *arguments, **keywords):
        if is_legacy(*arguments, **keywords):
            refuse(name)
        return (original.fget if is_property else original)(self, *arguments, **keywords)

    setattr(core.Jaxpr, name, property(guarded) if is_property else guarded)


if hasattr(core.Jaxpr, "jaxpr"):  # the class has absorbed `ClosedJaxpr`
    poison("jaxpr")
    poison("literals")
    poison("map_jaxpr")
    poison("replace", lambda **keywords: "jaxpr" in keywords)
    poison("__init__", lambda first=None, *_, **__: isinstance(first, core.Jaxpr))
for module, name in [
    (batching, "primitive_batchers"),
    (batching, "axis_primitive_batchers"),
    (ad, "backward_pass"),
    (core, "ClosedJaxpr"),
]:
    vars(module).pop(name, None)

import isocline  # noqa: E402

MATRIX = -np.eye(12)  # large enough for its product to be rewritten


def final(rate):
    field = jax.jit(lambda t, y, rate: rate * (MATRIX @ y))
    return isocline.solve(field, jnp.ones(12), [0.0, 1.0], rate).ys[-1, 0]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-2)


rates = np.array([0.5, 1.0], np.float32)
close(final(1.0), np.exp(-1))
close(jax.jit(jax.vmap(final))(rates), np.exp(-rates))
close(jax.jit(jax.grad(final))(1.0), -np.exp(-1))
close(isocline.ensemble(jnp.sin, rates, chunk_size=1), np.sin(rates))
assert isocline.check_backends(jax.jit(jnp.cumsum), rates, backends=["cuda"])
assert not used, used
