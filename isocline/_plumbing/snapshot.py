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
from .tracing import observing


class Keyed:
    """Holds a value, and compares by a key."""

    def __init__(self, value: Any, key: Hashable):
        self.value, self.key, self._hash = value, key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and self.key == other.key


class Snapshot(eqx.Module):
    """`function`, with its own arrays as leaves. Two match only if they trace to one program."""

    arrays: list
    _rebuild: Keyed = eqx.field(static=True)

    def __init__(self, function: Callable, *examples: Any):
        dynamic, static = eqx.partition(function, eqx.is_array)
        self.arrays, structure = jax.tree.flatten(dynamic)

        def rebuild(arrays: list) -> Callable:
            return eqx.combine(structure.unflatten(arrays), static)

        key = _key_of(lambda arrays, *xs: rebuild(arrays)(*xs), self.arrays, *examples)
        self._rebuild = Keyed(rebuild, key)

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


def key_of_traced(trace: Callable, may_be_differentiated: bool, *examples: Any) -> Hashable | None:
    """Equal if each `Traced` that `trace` makes is, whatever the values of the `examples`.

    It cannot hold custom rules for derivatives, so there is none if those could matter.
    """
    found = []

    def constants_of(*arguments: Any) -> list:
        with observing(found.append):
            trace(*arguments)
        return [own.constants for own in found]

    try:
        jaxpr, constants = opened(jax.make_jaxpr(constants_of)(*examples))
        # What is neither given nor a constant was computed by the library, from what is given.
        sources = _spelled_out(jaxpr.replace(eqns=[])), *map(_digest, constants)
        key = sources, *((_spelled_out(own.jaxpr, _in_full), own.structure) for own in found)
        hash(key)
    except Exception:  # the real trace reports it
        return None
    return None if may_be_differentiated and any(own.has_custom_rule() for own in found) else key


def _by_identity(step: Any) -> tuple:
    """Its parameters. Inner programs match where JAX's own caches do."""
    return tuple(step.params.items())


def _in_full(step: Any) -> tuple:
    """Its parameters, but for a custom rule: that is new in each trace, and changes no value."""

    def spelled_out(value: Any) -> Hashable:
        if type(value) is tuple:
            return tuple(map(spelled_out, value))
        if not is_program(value):
            return value
        jaxpr, constants = opened(value)
        return _spelled_out(jaxpr, _in_full), *map(_digest, constants)

    has_rule = step.primitive.name.startswith(("custom_jvp", "custom_vjp"))
    kept = {name: x for name, x in step.params.items() if not has_rule or is_program(x)}
    return tuple(kept), *map(spelled_out, kept.values())


def _spelled_out(jaxpr: Any, parameters: Callable[[Any], tuple] = _by_identity) -> tuple:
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
        (step.primitive, parameters(step), names(step.invars), names(step.outvars))
        for step in jaxpr.eqns
    )
    return inputs, steps, names(jaxpr.outvars)


def _digest(value: Any) -> bytes:
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes()).digest()
