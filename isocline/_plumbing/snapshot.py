"""A function as it is now, for a `jit` that must notice when what it reads has changed."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ..native.jaxprs import equations, is_program, opened
from .primitives import is_outside_transformations


class _Keyed:
    """Holds a value, and compares by a key."""

    def __init__(self, value: Any, key: Hashable):
        self.value, self.key, self._hash = value, key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.key == other.key


class Snapshot(eqx.Module):
    """`function`, with its own arrays as leaves. Two match only if they trace to one program."""

    arrays: list
    _rebuild: _Keyed = eqx.field(static=True)

    def __init__(self, function: Callable, *examples: Any):
        dynamic, static = eqx.partition(function, eqx.is_array)
        self.arrays, structure = jax.tree.flatten(dynamic)

        def rebuild(arrays: list) -> Callable:
            return eqx.combine(structure.unflatten(arrays), static)

        key = _key_of(lambda arrays, *xs: rebuild(arrays)(*xs), self.arrays, *examples)
        self._rebuild = _Keyed(rebuild, key)

    def __call__(self, *arguments: Any) -> Any:
        return self._rebuild.value(self.arrays)(*arguments)

    def closes_over_explicit_mesh(self, *examples: Any) -> bool:
        """Whether it reads an array on a mesh with explicit axes that is none of its leaves."""
        try:
            closed = jax.make_jaxpr(Snapshot.__call__)(self, *examples)
        except Exception:  # as when it names an axis of a mesh
            return False
        held = [closed, *(value for own in equations(closed) for value in own.params.values())]
        constants = [x for program in filter(is_program, held) for x in opened(program)[1]]
        return any(jax.typeof(x).sharding.mesh.explicit_axes for x in constants)


def _key_of(function: Callable, *examples: Any) -> Hashable:
    """Without a key, `object()` matches nothing, and the real trace reports any error."""
    if not is_outside_transformations():
        return object()
    try:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        jaxpr, constants = opened(closed)
        key = _spelled_out(jaxpr), *map(_digest, constants), jax.tree.structure(shapes)
        hash(key)
    except Exception:  # as when it names an axis of a mesh
        return object()
    return key


def _spelled_out(jaxpr: Any) -> tuple:
    """Inner programs count by identity, so they match where JAX's own caches do."""
    numbers: dict = {}

    def names(variables: Any) -> tuple:
        return tuple(
            (
                v.aval,
                _digest(v.val) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers)),
            )
            for v in variables
        )

    inputs = names([*jaxpr.constvars, *jaxpr.invars])
    steps = tuple(
        (step.primitive, tuple(step.params.items()), names(step.invars), names(step.outvars))
        for step in jaxpr.eqns
    )
    return inputs, steps, names(jaxpr.outvars)


def _digest(value: Any) -> bytes:
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes()).digest()
