"""Tolerances, and the size of an error measured against them."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..._plumbing import Traced, epsilon, fence_if_long, shortcut, tiny
from ...errors import causes
from ...nonlinear.newton import Roundoff
from ...nonlinear.scaled_atol import ScaledAtol
from ...solvers.stepper import NextOrder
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
    return jnp.sum(vector * vector) / max(layout.continuous, 1)


class ErrorEstimate(NamedTuple):
    """An attempted step, as a controller sees it."""

    h_abs: Array
    y0: Array
    y1: Array
    error: Array | None
    is_usable: Array  # false if anything in it was non-finite
    next_order: NextOrder | None
    roundoff: Roundoff
    is_shortest: ArrayLike = False  # whether it is near the shortest step that the loop takes
    witness: Array | None = None  # a vector that is finite just if it `is_usable`


class Measure(NamedTuple):
    squared_ratios: list[Array]  # of the error, and of any for the next order; below 1 is good
    is_usable: Array
    is_too_tight: Array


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
        return at_least(atol, tiny(size)) + self.rtol * size

    def measure(self, estimate: ErrorEstimate, finest: float) -> Measure:
        """Each step waits for this, so all that is rarely needed stands behind one branch."""
        y0, y1, scaled, witness = estimate.y0, estimate.y1, self.scaled_atol, estimate.witness
        errors = [estimate.error, *(estimate.next_order or ())[:1]]

        def ratios(atol: Callable[[Array], Array], witness: Array | None = None) -> list[Array]:
            size = at_least(self.layout.magnitude(y0), self.layout.magnitude(y1))
            # The error is known last, so the slow division does not wait for it.
            weight = 1 / estimate.roundoff.added_to(self._allowed(atol(size), size))
            return [self._squared_norm(error * weight, witness) for error in errors]

        def moved(size: Array) -> Array:
            assert scaled is not None
            excused = scaled.at_shortest_step(self.layout.magnitude(y0))
            return scaled.moved(size) + jnp.where(estimate.is_shortest, excused, 0)

        def in_full() -> tuple[list[Array] | None, Array]:
            return scaled and ratios(moved), jnp.any(self.is_below(finest, y0))

        # Only a sum of squares is sure to pass on a NaN, and to make none of its own.
        witness = witness if self.norm is None and type(estimate.roundoff) is Roundoff else None
        usual = ratios(lambda _: scaled.least if scaled else self.atol, witness)
        is_usable = estimate.is_usable if witness is None else ~jnp.isnan(usual[0])
        is_rare = jnp.min(self.rtol) < finest * epsilon(y0)
        if scaled is not None:
            is_rare |= scaled.moves | estimate.is_shortest
        found, is_too_tight = shortcut(is_rare, in_full, (scaled and usual, jnp.array(False)), y0)
        return Measure(found or usual, is_usable, is_too_tight)

    def _squared_norm(self, vector: Array, witness: Array | None) -> Array:
        """Overflow gives inf, which is as good as the truth. A non-finite `witness` gives NaN."""
        if self.norm is not None:
            return self.norm(vector) ** 2
        squares = vector * vector if witness is None else vector * vector + 0 * witness
        # A CPU's library for long sums is slow at any arithmetic that is fused into them.
        return jnp.sum(fence_if_long(squares)) * (1 / max(self.layout.continuous, 1))

    def is_below(self, finest: float, y: Array) -> Array:
        """For each component, whether it asks for less than `finest` epsilons of `y`."""
        size = self.layout.magnitude(y)
        return self._allowed(self.atol, size) < finest * epsilon(y) * size

    def fault(self) -> Fault:
        rtol, atol = jnp.broadcast_arrays(self.rtol, self.atol)
        good = (rtol >= 0) & (atol >= 0) & (rtol + atol > 0) & jnp.isfinite(rtol)
        culprit = jnp.where((atol >= 0), rtol, atol)
        return fault_where(causes.TOLERANCE, ~good, culprit)
