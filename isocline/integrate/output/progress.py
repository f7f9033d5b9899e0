"""Progress meters. Those that show something call the host, so a solve has one only on request."""

import abc
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from ..._plumbing import integer_field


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

    def __check_init__(self) -> None:
        share = self.minimum_increase
        is_real = eqx.is_array_like(share) and np.isrealobj(share) and not np.ndim(share)
        if not is_real or not (isinstance(share, jax.Array) or 0 <= share <= 1):
            raise ValueError(f"`minimum_increase` must be a number from 0 to 1, not {share!r}.")

    def init(self) -> Array:
        return _on_host(_print, jnp.float32(0))

    def step(self, state: Array, progress: Array) -> Array:
        progress = jnp.asarray(progress).astype(jnp.float32)
        is_due = progress - state >= jnp.asarray(self.minimum_increase).astype(jnp.float32)
        _if_due(is_due, _print, progress)
        return jnp.where(is_due, progress, state)

    def close(self, state: Array) -> None:
        _if_due(state < 1, _print, jnp.ones_like(state))


def _print(progress: np.ndarray) -> np.ndarray:
    print(f"{100 * float(progress):.2f}%", flush=True)
    return progress


class _Bar(NamedTuple):
    key: Array
    steps: Array


_BARS: dict[int, Any] = {}
_KEYS = itertools.count()


class TqdmProgressMeter(AbstractProgressMeter):
    """A tqdm bar, refreshed every `refresh_steps` steps. It needs the `progress` extra."""

    refresh_steps: int = integer_field("refresh_steps", 20)

    def __check_init__(self) -> None:
        if importlib.util.find_spec("tqdm") is None:
            raise ValueError('`TqdmProgressMeter` needs tqdm: `pip install "isocline[progress]"`.')

    def init(self) -> _Bar:
        return _Bar(_on_host(_open_bar, jnp.int32(0)), jnp.int32(0))

    def step(self, state: _Bar, progress: Array) -> _Bar:
        _if_due(state.steps % self.refresh_steps == 0, _move_bar, state.key, progress)
        return state._replace(steps=state.steps + 1)

    def close(self, state: _Bar) -> None:
        _on_host(_close_bar, state.key)


def _open_bar(_: np.ndarray) -> np.int32:
    import tqdm  # pyright: ignore[reportMissingModuleSource]

    key = next(_KEYS)
    _BARS[key] = tqdm.tqdm(total=100, unit="%", bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
    return np.int32(key)


def _move_bar(key: np.ndarray, progress: Any) -> None:
    if (bar := _BARS.get(int(key))) is not None:  # the devices of a mesh may share a key
        bar.update(min(100 * float(progress), 100) - bar.n)


def _close_bar(key: np.ndarray) -> np.ndarray:
    _move_bar(key, 1)
    if (bar := _BARS.pop(int(key), None)) is not None:
        bar.close()
    return key


def _on_host(function: Callable, x: Array) -> Array:
    """`function(x)`, which is like `x`. What reads the result comes after the call."""
    return io_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def _if_due(is_due: Array, function: Callable, *arguments: Array) -> None:
    # Not an `io_callback`, which `vmap` refuses inside a branch.
    lax.cond(is_due, lambda: jax.debug.callback(function, *arguments), lambda: None)
