"""Failures that wait until every device has finished its share.

A device that raised alone would leave the others waiting for it, until XLA ends the process.
"""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import batch_min

# A context of JAX's own, since `jit` must not reuse what it traced under another ledger.
_open = jax.make_user_context(default_value=None)


class Ledger:
    """While it is `opened`, the checks that are traced write to it and do not raise."""

    def __init__(self):
        self.messages, self._entries, self._lock = [""], list[int](), threading.Lock()

    @staticmethod
    def current() -> "Ledger | None":
        return _open.value

    def opened(self) -> AbstractContextManager:
        return _open(self)

    def write(self, cause: Array, messages: Sequence[str]) -> Array:
        """The number 1, once any `cause` but 0 is written."""

        def on_host(entry: Any) -> np.float32:
            entry = int(entry)
            with self._lock:
                self._entries.append(entry)
            return np.float32(1)

        entry = -batch_min(jnp.where(cause != 0, -(cause + len(self.messages)), 0))
        self.messages += messages
        one = jnp.float32(1)
        return lax.cond(entry != 0, lambda: jax.pure_callback(on_host, one, entry), lambda: one)

    def settle(self, results: Any, axes: Sequence) -> Array:
        """A place in `messages` that all devices agree on, once each has its `results`."""

        def on_host(_: Any) -> np.int32:
            with self._lock:
                entries, self._entries = self._entries, []
            return np.int32(entries[0] if entries else 0)

        @jax.jit
        def _read_ledger(results: list) -> Array:
            firsts = [leaf.ravel()[:1] for leaf in lax.optimization_barrier(results)]
            return jax.pure_callback(on_host, jnp.int32(0), firsts, vmap_method="sequential")

        numbers = [
            lax.stop_gradient(leaf)
            for leaf in jax.tree.leaves(results)
            if eqx.is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
        ]
        own = lax.platform_dependent(numbers, tpu=lambda _: jnp.int32(0), default=_read_ledger)
        return lax.pmax(own, axes)
