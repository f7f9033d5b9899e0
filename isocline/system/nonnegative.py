"""Components that must not become negative.

After Shampine, Thompson, Kierzenka & Byrne (2005), Non-negative solutions of ODEs, Appl. Math.
Comput. 170, 556-569: what a step takes below zero counts as its error, and is projected away.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import Traced, all_finite, implicit_in, tiny
from .autodiff import linear_map
from .domain import Domain
from .projection import resting_rate
from .system import System


def as_mask(nonnegative: Any) -> PyTree | None:
    """The argument, with None for no component."""
    leaves = [np.asarray(x) if isinstance(x, bool) else x for x in jax.tree.leaves(nonnegative)]
    if not all(getattr(leaf, "dtype", None) == np.bool_ for leaf in leaves):
        raise TypeError(
            f"`nonnegative` must be True, False, or booleans shaped like `y0`, not {nonnegative!r}."
        )
    return None if nonnegative is False else nonnegative


def kept_nonnegative(
    system: System, mask: Array, t0: Array, direction: Array, y0: Array, is_stiff: bool
) -> System:
    """The system, continued below zero so that no stage sees what its field would do there.

    An explicit step gets f(y⁺). A stiff one gets 2 f(y⁺) − f(|y|), which is odd about zero, so that
    a fast rate has no kink there. Sums that the field conserves stay conserved, but with noise
    only those of the state that is hidden below zero.
    """
    if system.layout.complex_entries.size:
        raise ValueError("`nonnegative` needs a real state. Split complex leaves into their parts.")
    if system.has_mass:
        return dataclasses.replace(system, domain=Domain(mask))
    direction = direction.astype(y0.dtype)

    def clipped(field: Traced) -> Callable[..., Array]:
        return lambda t, y, *dx: _at_the_edge(field, t, jnp.where(mask & (y < 0), 0, y), *dx)

    def odd(field: Traced) -> Callable[[Array, Array], Array]:
        def evaluate(t: Array, y: Array) -> Array:
            is_below, at_zero = mask & (y < 0), clipped(field)(t, y)
            mirrored = _at_the_edge(field, t, jnp.where(is_below, -y, y))
            return jnp.where(jnp.any(is_below), 2 * at_zero - mirrored, at_zero)

        return evaluate

    def resting(field: Callable[[Array, Array], Array]) -> Traced:
        def evaluate(t: Array, y: Array) -> Array:
            slope = field(t, y)
            # Whatever sinks rests, or Newton could reach the negative root of a growing one.
            is_resting = mask & (y <= 0) & (direction * slope < 0) & jnp.isfinite(slope)
            # It sinks by next to nothing, so that it is projected, and its derivative with it.
            return jnp.where(is_resting, -direction * resting_rate(y), slope)

        return Traced(evaluate, t0, y0)

    def with_field(system: System, field: Traced) -> System:
        given = system.jacobian
        jacobian = given and Traced(lambda t, y: given(t, Domain(mask).clip(y)), t0, y0)
        return dataclasses.replace(system, field=field, jacobian=jacobian)

    explicit = resting(clipped(system.field))
    field = resting(odd(system.field)) if is_stiff else explicit
    if is_stiff and system.controls is not None:  # noise starts Newton below zero, across that jump
        field = Traced(odd(system.field), t0, y0)
    if is_stiff and system.terms:  # the explicit term takes up what stops a component at zero
        stiff = Traced(odd(system.implicit.field), t0, y0)
        fields = [Traced(lambda t, y: field(t, y) - stiff(t, y), t0, y0), stiff]
    else:
        fields = [resting(clipped(term.field)) for term in system.terms]
    terms = tuple(map(with_field, system.terms, fields))
    if (controls := system.controls) is not None:
        product = Traced(clipped(controls.product), t0, y0, controls.at_rest(y0))
        system = dataclasses.replace(
            system, controls=dataclasses.replace(controls, product=product)
        )
    return dataclasses.replace(
        with_field(system, field), terms=terms, domain=Domain(mask, explicit)
    )


def _at_the_edge(field: Traced, t: Array, y: Array, *dx: Array) -> Array:
    """Its value. If a root makes its derivative infinite at zero, zeros count as constants."""

    def tangent(point: tuple, _: Array, change: tuple) -> Array:
        (field, t, y, *dx), (d_field, d_t, d_y, *d_dx) = point, change
        frozen, at, state, *fixed = lax.stop_gradient(point)
        probe = linear_map(lambda y: frozen(at, y, *fixed), state)(jnp.ones_like(y))
        is_rough = (y == 0) & ~all_finite(probe)
        # Noise has the root of a product of amounts, which must not underflow.
        beside = jnp.where(is_rough, tiny(y, 0.25 if dx else 0.5), y)
        changes = d_field, d_t, jnp.where(is_rough, 0, d_y), *d_dx
        return jax.jvp(lambda field, *own: field(*own), (field, t, beside, *dx), changes)[1]

    return implicit_in(tangent, (field, t, y, *dx), field(t, y, *dx))
