"""Where an eigenvalue crosses the imaginary axis, between two points of a curve.

In order of their real parts, the one that crosses has a fixed place, and its real part is a
continuous function of the arclength. Folds and Hopf points are both zeros of that function.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import implicit_in, row, vary_like
from ..linalg.core.routes import Method
from ..nonlinear.bracketing import Bracket, illinois
from .curve import Curve, Point


class Crossing(NamedTuple):
    u: Array
    frequency: Array  # angular; zero for a real eigenvalue
    is_fold: Array


def locate(curve: Curve, before: Point, after: Point, wanted: Array, method: Method) -> Crossing:
    index, chord = jnp.minimum(before.unstable, after.unstable), after.u - before.u
    normal = before.normal / jnp.where(wanted, jnp.sum(before.normal * chord), 1)
    # Along the side branch of a pitchfork, the eigenvalue only touches the axis.
    turns_back, only_touches = before.heading != after.heading, before.unstable == after.unstable
    slopes = [
        x.tangent / jnp.where(wanted, jnp.sum(normal * x.tangent), 1) for x in (before, after)
    ]

    def cubic(share: Array) -> Array:
        bend = (1 - share) * (slopes[0] - chord) - share * (slopes[1] - chord)
        return before.u + share * chord + share * (1 - share) * bend

    def eigenvalue(curve: Curve, u: Array, index: Array) -> tuple[Array, Array]:
        modes = curve.modes(u, method)
        return row(modes.values.real, index), row(modes.frequencies, index)

    def probe(share: Array) -> Array:
        """The function whose zero is sought, and then the point."""
        frozen = lax.stop_gradient(curve)
        (guess, slope) = jax.jvp(cubic, (share,), (1 + 0 * share,))
        u, has_converged = frozen.corrected(guess, normal, before.scale)
        u = jnp.where(has_converged & ~only_touches, u, guess)  # another branch may cross here
        return jnp.append(jnp.where(only_touches, slope[-1], eigenvalue(frozen, u, index)[0]), u)

    u = _zero_of(probe, before.u, wanted)[1:]
    is_real = only_touches | (eigenvalue(lax.stop_gradient(curve), u, index)[1] == 0)
    is_fold = is_real & turns_back & ~only_touches

    def tangent(inputs: tuple, u: Array, change: tuple) -> Array:
        """Along the curve as far as it takes to keep the real part at zero."""
        own, normal, index = inputs
        zero, no = jnp.zeros_like(u[0]), jnp.array(False)

        def at(curve: Curve, level: Array) -> tuple[Array, Array]:
            moved = curve.with_implicit_derivative(u, normal, level, no)
            return moved, eigenvalue(curve, moved, index)[0]

        along, rate = jax.jvp(lambda level: at(own, level), (zero,), (zero + 1,))[1]
        across, drift = jax.jvp(lambda curve: at(curve, zero), (own,), (change[0],))[1]
        return across - drift / rate * along

    # Where two branches cross, a change of the model may pull them apart.
    u = implicit_in(tangent, (curve, normal, index), u, ~wanted | (is_real & ~is_fold))
    return Crossing(u, jnp.where(is_real, 0, eigenvalue(curve, u, index)[1]), is_fold)


def _zero_of(probe: Callable[[Array], Array], like: Array, wanted: Array) -> Array:
    """`probe(share)`, where its first entry is nearest to zero."""
    shares = vary_like(jnp.arange(2, dtype=like.dtype), like)
    ends = lax.map(probe, shares)

    def crosses(before: Array, after: Array) -> Array:
        return (jnp.arange(len(before)) == 0) & ~(jnp.sign(before[0]) * after[0] > 0)

    low = jnp.where(wanted & crosses(*ends)[0], 0, shares[1])  # or else the bracket is closed
    _, _, before, after = illinois(probe, crosses, Bracket(low, shares[1], *ends))
    return jnp.where(jnp.abs(after[0]) < jnp.abs(before[0]), after, before)
