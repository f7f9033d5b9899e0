"""Components that must not become negative.

After Shampine, Thompson, Kierzenka & Byrne (2005), Non-negative solutions of ODEs, Appl. Math.
Comput. 170, 556-569: what a step takes below zero counts as its error, and is then cut off.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import Traced
from ..solvers.system import Parts, System


def as_mask(nonnegative: Any) -> PyTree | None:
    """The argument, with None for no component."""
    leaves = [np.asarray(x) if isinstance(x, bool) else x for x in jax.tree.leaves(nonnegative)]
    if not all(getattr(leaf, "dtype", None) == np.bool_ for leaf in leaves):
        raise TypeError(
            f"`nonnegative` must be True, False, or booleans shaped like `y0`, not {nonnegative!r}."
        )
    return None if nonnegative is False else nonnegative


def kept_nonnegative(system: System, mask: Array, t0: Array, y0: Array) -> System:
    """The system, continued below zero so that no stage sees what its field would do there.

    The continuation 2 f(y⁺) − f(|y|) is odd about zero. So a stiff rate stays as stiff, where
    clipping would give it a kink, and sums that the field conserves stay conserved.
    """
    if system.mass is not None:
        raise ValueError(
            "`nonnegative` cannot be combined with a `mass_matrix`: cutting a component off at "
            "zero would break the other equations. Lower `atol` instead."
        )
    if system.layout.complex_entries.size:
        raise ValueError("`nonnegative` needs a real state. Split complex leaves into their parts.")

    def continued(field: Traced) -> Traced:
        def evaluate(t: Array, y: Array) -> Array:
            at_zero, mirrored = (field(t, jnp.where(mask & (y < 0), x, y)) for x in (0, -y))
            return jnp.where(jnp.any(mask & (y < 0)), 2 * at_zero - mirrored, at_zero)

        return Traced(evaluate, t0, y0)

    def clipped(jacobian: Traced | None) -> Traced | None:
        return jacobian and Traced(lambda t, y: jacobian(t, at_least_zero(y, mask)), t0, y0)

    whole = continued(system.field)

    def field(t: Array, y: Array) -> Array:
        slope = whole(t, y)
        return jnp.where(mask & (y <= 0) & (slope < 0) & jnp.isfinite(slope), 0, slope)

    parts = system.parts
    if parts is not None:
        stiff = continued(parts.implicit.field)
        parts = Parts(
            Traced(lambda t, y: field(t, y) - stiff(t, y), t0, y0),
            System(stiff, clipped(parts.implicit.jacobian), system.layout),
        )
    return dataclasses.replace(
        system,
        field=Traced(field, t0, y0),
        jacobian=clipped(system.jacobian),
        parts=parts,
        nonnegative=mask,
    )


def at_least_zero(y: Array, mask: Array | None) -> Array:
    """Overflow is left as it is, to be reported."""
    return y if mask is None else jnp.where(mask & (y < 0) & jnp.isfinite(y), 0, y)
