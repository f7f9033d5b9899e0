"""Progress meters. Those that show something call the host, so a solve has one only on request."""

import abc
import importlib.util
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from .._plumbing import vary_like


class AbstractProgressMeter(eqx.Module):
    """Shows how far a solve has come. Its state is a pytree of arrays."""

    @abc.abstractmethod
    def init(self) -> Any:
        """The state before the first step."""

    @abc.abstractmethod
    def step(self, state: Any, progress: Array) -> Any:
        """The state after an attempt. `progress` runs from 0 to 1, for a batch's slowest member."""

    @abc.abstractmethod
    def close(self, state: Any) -> None:
        """Called after the last step."""


class NoProgressMeter(AbstractProgressMeter):
    """Shows nothing, and adds nothing to the program."""

    def init(self) -> None:
        return None

    def step(self, state: None, progress: Array) -> None:
        return None

    def close(self, state: None) -> None:
        return None


class TextProgressMeter(AbstractProgressMeter):
    """Prints a percentage whenever it has grown by `minimum_increase`."""

    minimum_increase: Any = 0.02

    def init(self) -> Array:
        return _on_host(_print, jnp.float32(0))

    def step(self, state: Array, progress: Array) -> Array:
        progress = vary_like(jnp.asarray(progress).astype(jnp.float32), state)
        is_due = progress - state >= jnp.asarray(self.minimum_increase).astype(jnp.float32)
        # Reading `state` orders the calls.
        return lax.cond(is_due, lambda: _on_host(_print, progress, state), lambda: state)

    def close(self, state: Array) -> None:
        lax.cond(state < 1, lambda: _on_host(_print, jnp.ones_like(state), state), lambda: state)


def _print(progress: np.ndarray, *_: Any) -> np.ndarray:
    print(f"{100 * float(progress):.2f}%", flush=True)
    return progress


class _Bar(NamedTuple):
    key: Array
    steps: Array


_BARS: dict[int, Any] = {}
_KEYS = itertools.count()


class TqdmProgressMeter(AbstractProgressMeter):
    """A tqdm bar, refreshed every `refresh_steps` steps. It needs the `progress` extra."""

    refresh_steps: int = eqx.field(default=20, static=True)

    def __check_init__(self) -> None:
        if importlib.util.find_spec("tqdm") is None:
            raise ValueError('`TqdmProgressMeter` needs tqdm: `pip install "isocline[progress]"`.')
        if not hasattr(self.refresh_steps, "__index__") or operator.index(self.refresh_steps) < 1:
            raise ValueError(
                f"`refresh_steps` must be a positive integer, not {self.refresh_steps}."
            )

    def init(self) -> _Bar:
        return _Bar(_on_host(_open_bar, jnp.int32(0)), jnp.int32(0))

    def step(self, state: _Bar, progress: Array) -> _Bar:
        is_due = state.steps % self.refresh_steps == 0
        key = lax.cond(is_due, lambda: _on_host(_move_bar, state.key, progress), lambda: state.key)
        return _Bar(key, state.steps + 1)

    def close(self, state: _Bar) -> None:
        _on_host(_close_bar, state.key)


def _open_bar(_: np.ndarray) -> np.int32:
    import tqdm  # pyright: ignore[reportMissingModuleSource]

    key = next(_KEYS)
    _BARS[key] = tqdm.tqdm(total=100, unit="%", bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
    return np.int32(key)


def _move_bar(key: np.ndarray, progress: Any) -> np.ndarray:
    if (bar := _BARS.get(int(key))) is not None:  # the devices of a mesh may share a key
        bar.update(min(100 * float(progress), 100) - bar.n)
    return key


def _close_bar(key: np.ndarray) -> np.ndarray:
    _move_bar(key, 1)
    if (bar := _BARS.pop(int(key), None)) is not None:
        bar.close()
    return key


def _on_host(function: Callable, first: Array, *others: Array) -> Array:
    """`function(first, *others)`, which is like `first`."""
    shape = jax.ShapeDtypeStruct(first.shape, first.dtype)
    return vary_like(io_callback(function, shape, first, *others), first)
