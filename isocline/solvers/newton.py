"""The simplified Newton iteration of all implicit Runge-Kutta methods, and its tolerances.

Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.8.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import any_member, select, this_member, vary_like

# The iteration aims at this share of the tolerance, or at its root if that is less.
_LOOSEST_AIM = 0.03
_ROUNDING_ULPS = 4
# If an iteration leaves a share of a residual that lies between these, it is not removing it.
_HELD_SHARES = 1 / 3, 1.25
# Without an `atol`, a component counts as small below this share of the largest.
_SMALL_SHARE = 1e-3


class Correction(NamedTuple):
    """One iteration from given slopes k."""

    residual: Array  # h (f(Y) − k)
    change: Array  # of k
    move: Array  # of the stage values Y
    stages: Array  # Y, after it


class Convergence(NamedTuple):
    converged: Array
    iterations: Array
    rate: Array  # the last ratio of two corrections; 0 if there was only one


class _Iterate(NamedTuple):
    slopes: Array
    residual: Array
    size: Array
    is_going: Array
    outcome: Convergence


class Newton(eqx.Module):
    """The settings for one solve."""

    rtol: Array
    atol: Array | None
    most_iterations: int = eqx.field(static=True)
    # A fixed step cannot shrink, so it renews the Jacobian in each iteration and never gives up.
    is_persistent: bool = eqx.field(static=True)

    def solve(
        self,
        correct: Callable[[Array], Correction],
        guess: Array,
        y: Array,
        noise: Array,
        wanted: Array,
    ) -> tuple[Array, Convergence]:
        """The slopes of the stages from `y`, if `wanted`. `noise` is a residual's rounding."""
        limits = jnp.finfo(y.dtype)
        aim = jnp.clip(jnp.sqrt(jnp.max(self.rtol)), limits.eps**0.5, _LOOSEST_AIM)

        def iterate(last: _Iterate) -> _Iterate:
            step, count = correct(last.slopes), last.outcome.iterations + 1
            magnitude = jnp.maximum(jnp.abs(y), jnp.abs(step.stages))
            atol = self.rtol * _SMALL_SHARE * jnp.max(magnitude) if self.atol is None else self.atol
            scale = jnp.maximum(atol, limits.tiny) + self.rtol * magnitude
            beyond_rounding = jnp.abs(step.move) - _ROUNDING_ULPS * limits.eps * magnitude
            size = _rms(jnp.maximum(beyond_rounding, 0) / scale)
            rate = jnp.where((count > 1) & (size > 0), size / last.size, 0)

            # A Jacobian that is stiffer than the field makes corrections small but useless.
            is_large = jnp.abs(step.residual) > jnp.maximum(scale, noise)
            share = step.residual / last.residual
            is_held = (share > _HELD_SHARES[0]) & (share < _HELD_SHARES[1])
            is_near = (rate * size < aim * (1 - rate)) | (size < aim / 10)
            converged = jnp.where(
                count > 1, is_near & ~jnp.any(is_large & is_held), _rms(step.residual / scale) < aim
            )
            left = self.most_iterations - count
            may_converge = jnp.isfinite(size) & (left > 0)
            if not self.is_persistent:
                may_converge &= is_near | (rate ** (left + 1) * size < aim * (1 - rate))
            outcome = Convergence(converged, count, rate)
            new = _Iterate(
                last.slopes + step.change, step.residual, size, may_converge & ~converged, outcome
            )
            return select(this_member(last.is_going), new, last)

        zero = jnp.zeros((), y.dtype)
        start = _Iterate(
            guess,
            jnp.zeros_like(guess),
            zero,
            wanted,
            Convergence(jnp.array(False), jnp.int32(0), zero),
        )
        end = lax.while_loop(lambda it: any_member(it.is_going), iterate, vary_like(start, y))
        return end.slopes, end.outcome


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x * x))
