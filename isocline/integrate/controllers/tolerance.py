"""Tolerances, and the size of an error measured against them."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..._plumbing import Traced, cond_any
from ...errors import causes
from ...nonlinear.newton import Roundoff
from ...nonlinear.scaled_atol import ScaledAtol
from ...system.dtypes import spread_over_state
from ...system.layout import Layout
from ..common.input_checks import Fault, fault_where
from .fast_math import at_least


def rms_norm(tree: PyTree) -> Array:
    """The root mean square of all entries of a pytree."""
    layout = Layout.of(jax.tree.map(jnp.asarray, tree))
    vector = layout.flatten(tree)
    largest = jnp.max(jnp.abs(vector))
    scale = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return scale * jnp.sqrt(_mean_square(vector / scale, layout))


def _mean_square(vector: Array, layout: Layout) -> Array:
    return jnp.sum(vector * vector) / max(layout.entries, 1)


class Tolerance(eqx.Module):
    """`rtol` and `atol` as scalars or as vectors like the flat state."""

    rtol: Array
    atol: Array
    scaled_atol: ScaledAtol | None  # takes the place of `atol`, which is then for the start
    norm: Traced | None  # None for the root mean square
    layout: Layout = eqx.field(static=True)

    def __init__(
        self,
        rtol: PyTree,
        atol: PyTree,
        norm: Callable,
        layout: Layout,
        y: Array,
        scaled_atol: ScaledAtol | None = None,
    ):
        self.rtol = spread_over_state(rtol, "rtol", layout, y)
        self.atol = spread_over_state(atol, "atol", layout, y)
        self.scaled_atol, self.layout = scaled_atol, layout

        def flat_norm(vector: Array) -> Array:
            size = jnp.asarray(norm(layout.unflatten(vector)))
            if size.shape != () or jnp.iscomplexobj(size):
                raise ValueError(
                    f"`norm` must return a real scalar, but returned {size.dtype}{size.shape}."
                )
            return size.astype(vector.dtype)

        self.norm = None if norm is rms_norm else Traced(flat_norm, y)

    def scale(self, y0: Array, y1: Array) -> Array:
        """The error allowed in each component on a step from `y0` to `y1`."""
        size = at_least(self.layout.magnitude(y0), self.layout.magnitude(y1))
        return self._allowed(self.absolute(size), size)

    def absolute(self, size: Array) -> Array:
        """The `atol` for components of this size."""
        return self.scaled_atol.at(size) if self.scaled_atol else self.atol

    def _allowed(self, atol: Array, size: Array) -> Array:
        return jnp.maximum(atol, jnp.finfo(size.dtype).tiny) + self.rtol * size

    def squared_ratio(
        self, error: Array, y0: Array, y1: Array, roundoff: Roundoff, is_shortest: ArrayLike = False
    ) -> Array:
        """Below 1 if the error is acceptable. Overflow gives inf, which is as good as the truth."""
        scaled = error / roundoff.added_to(self._of_error_test(y0, y1, is_shortest))
        return _mean_square(scaled, self.layout) if self.norm is None else self.norm(scaled) ** 2

    def _of_error_test(self, y0: Array, y1: Array, is_shortest: ArrayLike) -> Array:
        if (atol := self.scaled_atol) is None:
            return self.scale(y0, y1)
        start, end = self.layout.magnitude(y0), self.layout.magnitude(y1)
        size = at_least(start, end)

        def current() -> Array:
            return atol.at(size) + jnp.where(is_shortest, atol.at_shortest_step(start), 0)

        # Each step waits for this, so the usual case skips it.
        return self._allowed(cond_any(atol.moves | is_shortest, current, atol.least, size), size)

    def is_below(self, finest: float, y: Array) -> Array:
        """For each component, whether it asks for less than `finest` epsilons of `y`."""
        size = self.layout.magnitude(y)
        return self._allowed(self.atol, size) < finest * float(jnp.finfo(y.dtype).eps) * size

    def fault(self) -> Fault:
        rtol, atol = jnp.broadcast_arrays(self.rtol, self.atol)
        good = (rtol >= 0) & (atol >= 0) & (rtol + atol > 0) & jnp.isfinite(rtol)
        culprit = jnp.where((atol >= 0), rtol, atol)
        return fault_where(causes.TOLERANCE, ~good, culprit)
