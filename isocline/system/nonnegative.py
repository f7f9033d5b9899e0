"""Components that must not become negative.

After Shampine, Thompson, Kierzenka & Byrne (2005), Non-negative solutions of ODEs, Appl. Math.
Comput. 170, 556-569: what a step takes below zero counts as its error, and is then cut off.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import Traced, all_finite, implicit_in, vary_like
from ..integrate.common.time import Interval
from .autodiff import linear_map
from .projection import Projection, resting_rate
from .system import ImexSplit, System

# To repay one component can empty the next along a chain.
_MOST_REPAYMENTS = 8
# In steps. Weights of both signs let a step drain more than its length times the rate.
_LONGEST_OUTFLOW = 16


def as_mask(nonnegative: Any) -> PyTree | None:
    """The argument, with None for no component."""
    leaves = [np.asarray(x) if isinstance(x, bool) else x for x in jax.tree.leaves(nonnegative)]
    if not all(getattr(leaf, "dtype", None) == np.bool_ for leaf in leaves):
        raise TypeError(
            f"`nonnegative` must be True, False, or booleans shaped like `y0`, not {nonnegative!r}."
        )
    return None if nonnegative is False else nonnegative


def kept_nonnegative(
    system: System, mask: Array, interval: Interval, y0: Array, is_stiff: bool
) -> System:
    """The system, continued below zero so that no stage sees what its field would do there.

    An explicit step gets f(y⁺). A stiff one gets 2 f(y⁺) − f(|y|), which is odd about zero, so that
    a fast rate has no kink there. Sums that the field conserves stay conserved.
    """
    if system.layout.complex_entries.size:
        raise ValueError("`nonnegative` needs a real state. Split complex leaves into their parts.")
    if system.mass is not None:
        return dataclasses.replace(system, nonnegative=mask)
    t0, direction = interval.start.value, interval.direction.astype(y0.dtype)

    def clipped(field: Traced) -> Callable[[Array, Array], Array]:
        return lambda t, y: _at_the_edge(field, t, jnp.where(mask & (y < 0), 0, y))

    def odd(field: Traced) -> Callable[[Array, Array], Array]:
        def evaluate(t: Array, y: Array) -> Array:
            is_below, at_zero = mask & (y < 0), clipped(field)(t, y)
            mirrored = _at_the_edge(field, t, jnp.where(is_below, -y, y))
            return jnp.where(jnp.any(is_below), 2 * at_zero - mirrored, at_zero)

        return evaluate

    def resting(field: Callable[[Array, Array], Array]) -> Traced:
        def evaluate(t: Array, y: Array) -> Array:
            slope = field(t, y)
            # Whatever sinks is held, or Newton could reach the negative root of a growing one.
            is_resting = mask & (y <= 0) & (direction * slope < 0) & jnp.isfinite(slope)
            # It sinks by next to nothing, so that it is lifted, and its derivative with it.
            return jnp.where(is_resting, -direction * resting_rate(y), slope)

        return Traced(evaluate, t0, y0)

    def with_field(system: System, field: Traced) -> System:
        given = system.jacobian
        jacobian = given and Traced(lambda t, y: given(t, at_least_zero(y, mask)), t0, y0)
        return dataclasses.replace(system, field=field, jacobian=jacobian)

    explicit = resting(clipped(system.field))
    field, parts = resting(odd(system.field)) if is_stiff else explicit, system.parts
    if parts is not None:
        stiff = Traced(odd(parts.implicit.field), t0, y0)
        rest = Traced(lambda t, y: field(t, y) - stiff(t, y), t0, y0)
        parts = ImexSplit(rest, with_field(parts.implicit, stiff))
    return dataclasses.replace(
        with_field(system, field), parts=parts, nonnegative=mask, for_explicit_steps=explicit
    )


def _at_the_edge(field: Traced, t: Array, y: Array) -> Array:
    """`field(t, y)`. If a root makes its derivative infinite at zero, zeros count as constants."""

    def tangent(point: tuple, _: Array, change: tuple) -> Array:
        (field, t, y), (d_field, d_t, d_y) = point, change
        frozen, at, state = lax.stop_gradient(point)
        probe = linear_map(lambda y: frozen(at, y), state)(jnp.ones_like(y))
        is_rough = (y == 0) & ~all_finite(probe)
        beside = jnp.where(is_rough, float(jnp.finfo(y.dtype).tiny) ** 0.5, y)
        changes = d_field, d_t, jnp.where(is_rough, 0, d_y)
        return jax.jvp(lambda field, t, y: field(t, y), (field, t, beside), changes)[1]

    return implicit_in(tangent, (field, t, y), field(t, y))


def projected(projection: Projection, y: Array) -> Array:
    """The end of a step after its `projection`, with a derivative from the end `y` before it.

    A change that would have left more of a component means that it runs out later. So its
    derivative is not dropped, but goes where the component was draining to.
    """

    def tangent(
        point: tuple[Projection, Array], _: Array, change: tuple[Projection, Array]
    ) -> Array:
        return point[0].project_tangent(change[1])

    return implicit_in(tangent, (projection, y), projection.y)


def conservative_projection(projection: Projection) -> tuple[Projection, Array]:
    """A cut that takes what it adds from where it had drained to, and the evaluations spent.

    With fixed steps nothing keeps the lift small, and it would add to the sums that are conserved.
    It stops if too many have run out, as on a fine grid, since each costs an evaluation a turn.
    """
    projection = projection._replace(longest=_LONGEST_OUTFLOW * projection.h)
    frozen = lax.stop_gradient(projection)

    def turn(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        y, correction, debt, turns, evaluations = carry
        last = frozen._replace(y=y, correction=correction)
        owing = y - last.project_tangent(debt)
        y = at_least_zero(owing, projection.system.nonnegative)
        evaluations += 1 + last.is_depleted.sum(dtype=jnp.int32)
        return y, correction + (y - owing), y - owing, turns + 1, evaluations

    def is_owed(carry: tuple[Array, ...]) -> Array:
        y, correction, debt, turns, _ = carry
        is_depleted = frozen._replace(y=y, correction=correction).is_depleted
        is_affordable = (is_depleted.sum() <= projection.most_linked) & (turns < _MOST_REPAYMENTS)
        return jnp.any(is_depleted & (debt > 0)) & is_affordable

    start = vary_like(
        (frozen.y, frozen.correction, frozen.correction, jnp.int32(0), jnp.int32(0)), frozen
    )
    y, correction, _, _, evaluations = lax.while_loop(is_owed, turn, start)
    return projection._replace(y=y, correction=correction), evaluations


def at_least_zero(y: Array, mask: Array | None) -> Array:
    """Overflow is left as it is, to be reported."""
    return y if mask is None else jnp.where(mask & (y < 0) & jnp.isfinite(y), 0, y)
