"""A pytree state as one real vector, which is all that the steppers and the loop see."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import Named

_FEW_LEAVES = 16


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each entry of a state lies in the vector.

    The real parts of all entries come first, in leaf order, then the imaginary parts of the complex
    ones. So a complex field need not be holomorphic. An empty state gets one dummy zero, and needs
    no special case anywhere else.
    """

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, state: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(state)
        return cls(structure, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))

    @property
    def dtype(self) -> np.dtype:
        """The working precision: that of the widest leaf, and at least float32."""
        is_double = any(jnp.finfo(dtype).bits == 64 for dtype in self.dtypes)
        return np.dtype(np.float64 if is_double else np.float32)

    @property
    def entries(self) -> int:
        """The number of real or complex numbers in the state."""
        return sum(self._sizes)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return max(self.entries + self.complex_entries.size, 1)

    @property
    def is_named(self) -> bool:
        """Whether the state is one `Named` vector, each entry of which is a quantity of its own."""
        return (self.structure.node_data() or [None])[0] is Named

    @property
    def continuous(self) -> int:
        """The number of entries that steps can change. They come first."""
        return self.entries - (self.structure.unflatten([None]).discrete if self.is_named else 0)

    @property
    def sized(self) -> np.ndarray | None:
        """A mask of the entries that count towards the size of the state, unless all do."""
        aside = self.structure.unflatten([None]).aside if self.is_named else ()
        return ~np.isin(np.arange(self.entries), aside) if aside else None

    @property
    def complex_entries(self) -> np.ndarray:
        """Which entry each imaginary part belongs to."""
        return np.flatnonzero(np.repeat(np.array(self._is_complex, bool), self._sizes))

    @property
    def owners(self) -> np.ndarray:
        """Which entry each position of the vector belongs to."""
        return np.concatenate([np.arange(self.entries), self.complex_entries])

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def _is_complex(self) -> list[bool]:
        return [jnp.issubdtype(dtype, jnp.complexfloating) for dtype in self.dtypes]

    @property
    def has_many_leaves(self) -> bool:
        """Whether what is done for each leaf shows in the time to compile."""
        return len(self.shapes) > _FEW_LEAVES

    def flatten(self, state: PyTree) -> Array:
        leaves = jax.tree.leaves(state)
        real = [jnp.real(x) if jnp.iscomplexobj(x) else x for x in leaves]
        return self._join(real, map(jnp.imag, itertools.compress(leaves, self._is_complex)))

    def spread(self, values: PyTree) -> Array:
        """Flattens one real value for each entry, giving it to both parts of a complex one."""
        leaves = jax.tree.leaves(values)
        return self._join(leaves, itertools.compress(leaves, self._is_complex))

    def _join(self, real: Iterable, imaginary: Iterable) -> Array:
        dtype = self.dtype
        if self.entries == 0:
            return jnp.zeros(1, dtype)
        return jnp.concatenate([jnp.ravel(x).astype(dtype) for x in (*real, *imaginary)])

    def unflatten(self, vector: Array) -> PyTree:
        sizes = [*self._sizes, *itertools.compress(self._sizes, self._is_complex)]
        if self.has_many_leaves and self.entries:
            parts = lax.split(vector, sizes)  # the transpose of each slice would be a whole vector
        else:
            ends = itertools.accumulate(sizes)
            parts = [vector[end - size : end] for size, end in zip(sizes, ends)]
        leaves, imaginary = [], iter(parts[len(self.shapes) :])
        for real, shape, dtype, is_complex in zip(
            parts, self.shapes, self.dtypes, self._is_complex
        ):
            leaf = lax.complex(real, next(imaginary)) if is_complex else real
            leaves.append(leaf.reshape(shape).astype(dtype))
        return jax.tree.unflatten(self.structure, leaves)

    def split(self, values: Array) -> PyTree:
        """One value for each entry, as a pytree like the state."""
        parts = jnp.split(values, np.cumsum(self._sizes)[:-1])
        return self.structure.unflatten([x.reshape(shape) for x, shape in zip(parts, self.shapes)])

    def time(self, t: Array) -> Array:
        """The time for users' functions: if wider than the state, as weak as a Python float."""
        return t if t.dtype == self.dtype else lax.full_like(0.0, t)

    def magnitude(self, vector: Array) -> Array:
        """The absolute value of each entry, at both parts of a complex one; 0 if it is discrete."""
        if self.continuous < self.entries:
            return jnp.where(np.arange(self.entries) < self.continuous, jnp.abs(vector), 0)
        if not any(self._is_complex):
            return jnp.abs(vector)
        return self.spread(jax.tree.map(jnp.abs, self.unflatten(vector)))

    def entry(self, position: Array) -> Array:
        """The entry that a position in the vector belongs to."""
        if not self.complex_entries.size:
            return position
        return jnp.asarray(self.owners, position.dtype)[position]
