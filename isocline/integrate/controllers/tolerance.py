"""Tolerances, and the size of an error measured against them."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import Traced
from ...errors import causes
from ...nonlinear.newton import Roundoff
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
    norm: Traced | None  # None for the root mean square
    layout: Layout = eqx.field(static=True)

    def __init__(self, rtol: PyTree, atol: PyTree, norm: Callable, layout: Layout, y: Array):
        self.rtol = spread_over_state(rtol, "rtol", layout, y)
        self.atol = spread_over_state(atol, "atol", layout, y)
        self.layout = layout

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
        return jnp.maximum(self.atol, jnp.finfo(y0.dtype).tiny) + self.rtol * size

    def squared_ratio(self, error: Array, y0: Array, y1: Array, roundoff: Roundoff) -> Array:
        """Below 1 if the error is acceptable. Overflow gives inf, which is as good as the truth."""
        scale = self.scale(y0, y1)
        scaled = error / roundoff.added_to(scale)
        return _mean_square(scaled, self.layout) if self.norm is None else self.norm(scaled) ** 2

    def is_below(self, finest: float, y: Array) -> Array:
        """For each component, whether it asks for less than `finest` epsilons of `y`."""
        return self.scale(y, y) < finest * float(jnp.finfo(y.dtype).eps) * self.layout.magnitude(y)

    def fault(self) -> Fault:
        rtol, atol = jnp.broadcast_arrays(self.rtol, self.atol)
        good = (rtol >= 0) & (atol >= 0) & (rtol + atol > 0) & jnp.isfinite(rtol)
        culprit = jnp.where((atol >= 0), rtol, atol)
        return fault_where(causes.TOLERANCE, ~good, culprit)
