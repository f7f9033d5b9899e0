"""What Brownian paths have in common, and the one that draws each step afresh."""

import abc
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import as_any_array, require_real
from .._plumbing.random_bits import random_words
from .base import AbstractPath
from .levy import LEVY_AREAS, BrownianIncrement
from .moments import PER_AREA, oriented, unconditioned
from .normals import key_words, normals

# A rounded time, and what rounding dropped from it.
ExactTime = tuple[Array, Array]


class AbstractBrownianPath(AbstractPath):
    """A sample of standard Brownian motion, whose entries are independent.

    A subclass has `t0`, `t1` and `levy_area`, and defines `evaluate`.
    """

    if not TYPE_CHECKING:
        levy_area: eqx.AbstractVar[type]

    @abc.abstractmethod
    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        """The change from `t0` to `t1`; with `use_levy`, as an instance of `levy_area`."""

    def derivative(self, t: Any, left: bool = True) -> NoReturn:
        raise TypeError(
            "A Brownian path has no derivative. Give its `ControlTerm` to a solver for stochastic "
            "equations as it is, without `to_ode`."
        )


class GeneratedPath(AbstractBrownianPath):
    """One of Isocline's own. A solve walks along it with a cursor, and gets flat `moments`."""

    _NAME: ClassVar[str]  # of its `evaluate` in a traced program, which shows a wrapped path
    key: Array
    levy_area: type = eqx.field(static=True)
    _types: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    _structure: Any = eqx.field(static=True)

    def __init__(self, shape: Any, key: Any, levy_area: type):
        if not any(levy_area is own for own in LEVY_AREAS):
            names = ", ".join(f"`isocline.{own.__name__}`" for own in LEVY_AREAS)
            raise TypeError(f"`levy_area` must be one of the classes {names}, not {levy_area!r}.")
        self.key, self.levy_area = key_words(key), levy_area
        self._types, self._structure = _read_shape(shape)

    @property
    def shape(self) -> PyTree:
        """The shapes and dtypes of its values."""
        return self._structure.unflatten(self._types)

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        """The change from `t0` to `t1`, or with no `t1`, that from the path's start to `t0`.

        With `use_levy` it is an instance of `levy_area`. It has no derivative in the times.
        """
        times = [self._origin, self._time(t0, "t0")]
        if t1 is not None:
            times = [times[1], self._time(t1, "t1")]
        dt, areas = _named(self._NAME)(self, *times)
        return self.levy_area(dt, *areas) if use_levy else areas[0]

    @property
    def _origin(self) -> ExactTime:
        return exact(scalar_time(0, "t0"))

    def _time(self, t: Any, name: str) -> ExactTime:
        return exact(scalar_time(t, name))

    def _cursor(self, t: ExactTime) -> Any:
        """What it remembers of the time at which the next increment starts."""
        return None

    @abc.abstractmethod
    def _moments(self, cursor: Any, start: ExactTime, end: ExactTime) -> tuple[Array, Any]:
        """Those from `start`, where the `cursor` is, to `end`; and the cursor there."""

    def _covers(self, t: ExactTime) -> Any:
        return True

    @property
    def _dtype(self) -> np.dtype:
        is_double = any(jnp.finfo(own.dtype).bits == 64 for own in self._types)
        return jax.dtypes.canonicalize_dtype(np.float64 if is_double else np.float32)

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(own.shape) * (1 + (own.dtype.kind == "c")) for own in self._types]

    @property
    def _moments_shape(self) -> tuple[int, int]:
        return LEVY_AREAS.index(self.levy_area) + 1, sum(self._sizes)

    def _unflatten(self, vector: Array) -> PyTree:
        leaves = []
        for own, size, end in zip(self._types, self._sizes, itertools.accumulate(self._sizes)):
            leaf = vector[end - size : end]
            if own.dtype.kind == "c":  # its parts share the variance
                leaf = lax.complex(*jnp.split(leaf * 0.5**0.5, 2))
            leaves.append(leaf.reshape(own.shape).astype(own.dtype))
        return self._structure.unflatten(leaves)


@functools.cache
def _named(name: str) -> Callable[..., tuple[Array, list[PyTree]]]:
    def evaluate(path: GeneratedPath, start: ExactTime, end: ExactTime) -> tuple:
        path, start, end = lax.stop_gradient((path, start, end))
        moments, _ = path._moments(path._cursor(start), start, end)
        moments = jnp.where(path._covers(start) & path._covers(end), moments, jnp.nan)
        areas = [path._unflatten(row / unit) for row, unit in zip(moments, PER_AREA)]
        return elapsed(start, end).astype(path._dtype), areas

    evaluate.__name__ = name
    return jax.jit(evaluate)


def elapsed(start: ExactTime, end: ExactTime) -> Array:
    return (end[0] - start[0]) + (end[1] - start[1])


def exact(t: Any) -> ExactTime:
    """A time on the host keeps the digits that single precision would drop."""
    value = t.astype(jnp.result_type(float))
    with np.errstate(invalid="ignore"):
        return value, (t - value).astype(value.dtype)


def scalar_time(t: Any, name: str) -> Any:
    own = as_any_array(t, name)
    require_real(own, name)
    if own.ndim:
        raise ValueError(
            f"`{name}` must be a scalar, but has shape {own.shape}. For many, use `jax.vmap`."
        )
    return own.astype(float)


def _read_shape(shape: Any) -> tuple[tuple[jax.ShapeDtypeStruct, ...], Any]:
    is_plain = isinstance(shape, tuple) and all(isinstance(n, int | np.integer) for n in shape)
    leaves, structure = jax.tree.flatten(
        jax.ShapeDtypeStruct(shape, jnp.result_type(float)) if is_plain else shape
    )

    def is_valid(own: Any) -> bool:
        is_typed = isinstance(own, jax.ShapeDtypeStruct) or eqx.is_array(own)
        return is_typed and jnp.issubdtype(own.dtype, jnp.inexact) and min(own.shape or [0]) >= 0

    if not leaves or not all(map(is_valid, leaves)):
        raise TypeError(
            "`shape` must be a tuple of sizes, such as `(3,)`, or a pytree of real or complex "
            f"`jax.ShapeDtypeStruct`s, not {shape!r}."
        )
    canonical = jax.dtypes.canonicalize_dtype
    return tuple(jax.ShapeDtypeStruct(own.shape, canonical(own.dtype)) for own in leaves), structure


class UnsafeBrownianPath(GeneratedPath):
    """Brownian increments that are drawn afresh for each step, which is the quickest way.

    They depend on the key and on where the step starts, so other steps give another path. It is
    therefore for fixed steps only. The default adjoint differentiates it.

    Args:
        shape: A tuple of sizes, or a pytree of `jax.ShapeDtypeStruct`s.
        key: A key of JAX's.
        levy_area: `BrownianIncrement`, or if the solver needs it `SpaceTimeLevyArea` or
            `SpaceTimeTimeLevyArea`.
    """

    _NAME = "unsafe_brownian_path"

    def __init__(self, shape: Any, key: Any, levy_area: type = BrownianIncrement):
        super().__init__(shape, key, levy_area)

    @property
    def t0(self) -> float:
        """It has no first time."""
        return -math.inf

    @property
    def t1(self) -> float:
        """It has no last time."""
        return math.inf

    def _moments(self, cursor: None, start: ExactTime, end: ExactTime) -> tuple[Array, None]:
        # Not keyed on the end, which a replay works out in another way and may round otherwise.
        (value, offset), h = start, elapsed(start, end)
        high = lax.optimization_barrier(value.astype(np.float32))  # or a GPU skips the rounding
        low = (value - high.astype(value.dtype)).astype(np.float32)
        words = (lax.bitcast_convert_type(jnp.where(x == 0, 0, x), np.uint32) for x in (high, low))
        key = jnp.stack(random_words(key_words(self.key), *words))
        # Steps below the spacing of floats differ only in their offsets.
        counter = jnp.round(offset / jnp.where(h == 0, 1, h)).astype(np.int32)
        noise = normals(key, counter, self._moments_shape, self._dtype, abs(h).astype(self._dtype))
        return oriented(unconditioned(noise), h >= 0), None
