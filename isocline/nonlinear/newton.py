"""The simplified Newton iteration of all implicit methods, and its tolerances.

Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.8.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._plumbing import batch_any, batch_mask, select, standard_promotion, vary_like
from ..errors import causes
from ..system.mass import ConstraintRoundoff

# The iteration aims at this share of the tolerance, or at its root if that is less.
_LOOSEST_NEWTON_TOL = 0.03
_ROUNDING_ULPS = 3
_FIELD_ULPS = 30
_PROGRESS = 0.9  # a residual that falls below this share is still being removed
# If an iteration leaves a share of a residual that lies between these, it is not removing it.
_STALLED_SHARES = 1 / 3, 1.25
# Without an `atol`, a component counts as small below this share of the largest.
_SMALL_SHARE = 1e-3
_CONSTRAINT_ROUNDINGS = 8


class Correction(NamedTuple):
    """One iteration from given slopes k."""

    residual: Array  # h (f(Y) − P k)
    change: Array  # of k
    move: Array  # of the stage values Y
    stages: Array  # Y, after it
    known: Array  # the part of Y that does not depend on k, which may be far larger
    for_move: Callable[[Array], Array]  # the change of k that gives a move of Y
    failure: ArrayLike  # the divisor's
    linear_iterations: ArrayLike = 0


class Convergence(NamedTuple):
    converged: Array
    iterations: Array
    rate: Array  # the last ratio of two corrections; 0 if there was only one
    failure: Array  # why a finite residual gave no correction, if one did not
    linear_iterations: Array

    @classmethod
    def untried(cls, dtype: np.dtype) -> "Convergence":
        zero = jnp.int32(0)
        return cls(jnp.array(True), zero, jnp.zeros((), dtype), jnp.asarray(causes.NONE), zero)


class _Iterate(NamedTuple):
    slopes: Array
    change: Array  # that led to them
    residual: Array  # before that change
    size: Array  # of that change, in units of the tolerance
    is_suspect: Array  # the residuals that have yet to show that they respond
    is_going: Array
    outcome: Convergence


class Newton(eqx.Module):
    """The settings for one solve."""

    rtol: Array
    atol: Array | None
    typical: Array  # the size of the first state
    most_iterations: int = eqx.field(static=True)
    # A fixed step cannot shrink, so it renews the Jacobian in each iteration and never gives up.
    full_newton: bool = eqx.field(static=True)

    @property
    def newton_tol(self) -> Array:
        """The share of the tolerance that may be left."""
        least = jnp.finfo(self.rtol.dtype).eps ** 0.5
        return jnp.clip(jnp.sqrt(jnp.max(self.rtol)), least, _LOOSEST_NEWTON_TOL)

    def scale(self, magnitude: Array) -> Array:
        """The tolerance of components of this size."""
        atol = self.rtol * _SMALL_SHARE * jnp.max(magnitude) if self.atol is None else self.atol
        return jnp.maximum(atol, jnp.finfo(magnitude.dtype).tiny) + self.rtol * magnitude

    def solve(
        self,
        correct: Callable[[Array], Correction],
        guess: Array,
        y: Array,
        wanted: Array,
        constraints: ConstraintRoundoff | None = None,
    ) -> tuple[Array, Convergence]:
        """The slopes of the stages from `y`, if `wanted`."""
        limits, newton_tol = jnp.finfo(y.dtype), self.newton_tol

        def iterate(last: _Iterate) -> _Iterate:
            step, count = correct(last.slopes), last.outcome.iterations + 1
            # Not the stage after the move alone: a wild one would loosen its own tolerance.
            smaller = jnp.minimum(jnp.abs(step.stages), jnp.abs(step.stages - step.move))
            magnitude = jnp.maximum(jnp.abs(y), smaller)
            scale = self.scale(magnitude)
            rounding = _ROUNDING_ULPS * limits.eps * jnp.maximum(magnitude, jnp.abs(step.known))
            residual_tol, is_algebraic = scale, jnp.array(False)
            if constraints is not None:
                scale, rounding = scale + constraints.roundoff, rounding + constraints.roundoff / 4
                is_algebraic = constraints.mass.is_algebraic
                own = _algebraic_residual_tol(constraints, last, step, newton_tol * scale, rounding)
                residual_tol = jnp.where(is_algebraic, own, residual_tol)
            size = _rms(jnp.maximum(jnp.abs(step.move) - 2 * rounding, 0) / scale)
            rate = jnp.where((count > 1) & (size > 0), size / last.size, 0)
            is_near = (count > 1) & (
                (rate * size < newton_tol * (1 - rate)) | (size < newton_tol / 10)
            )
            is_near &= size < 1  # after one wild correction any rate looks good
            is_near |= (_rms(step.residual / residual_tol) < newton_tol) & (size < newton_tol)

            has_failed = ~jnp.isfinite(size) & jnp.all(jnp.isfinite(step.residual))
            failure = jnp.where(has_failed, step.failure, causes.NONE)
            new = _Iterate(
                last.slopes + step.change,
                step.change,
                step.residual,
                size,
                last.is_suspect,
                count < self.most_iterations,
                Convergence(
                    is_near,
                    count,
                    rate,
                    failure,
                    last.outcome.linear_iterations + step.linear_iterations,
                ),
            )
            if self.full_newton:
                new = _damped(last, new, step, magnitude, self.typical)
            else:
                is_hopeful = rate ** (self.most_iterations - count + 1) * size < newton_tol * (
                    1 - rate
                )
                new = new._replace(is_going=new.is_going & (is_near | is_hopeful))
                new = _require_residual_decrease(
                    last, new, step, residual_tol, rounding, is_algebraic
                )
            new = new._replace(is_going=new.is_going & ~new.outcome.converged)
            return select(batch_mask(last.is_going), new, last)

        zero, zeros = jnp.zeros((), y.dtype), jnp.zeros_like(guess)
        outcome = Convergence.untried(y.dtype)._replace(converged=jnp.array(False))
        start = vary_like(_Iterate(guess, zeros, zeros, zero, zeros == 0, wanted, outcome), y)
        with standard_promotion():  # several stages share one `y`
            end = lax.while_loop(lambda iterate: batch_any(iterate.is_going), iterate, start)
        return end.slopes, end.outcome


def _algebraic_residual_tol(
    constraints: ConstraintRoundoff,
    last: _Iterate,
    step: Correction,
    newton_tol: Array,
    rounding: Array,
) -> Array:
    """For algebraic equations, whose residuals have no tolerance of their own.

    If a correction removed a small share of one, the rest takes that many more corrections. It is
    bearable if those stay within the `newton_tol`, or if it is rounding.
    """
    limits = jnp.finfo(newton_tol.dtype)
    removed = jnp.maximum(jnp.abs(1 - step.residual / last.residual), limits.eps)
    is_near = (last.outcome.iterations > 1) & (_rms(step.move / newton_tol) < removed)
    roundoff = constraints.response(jnp.atleast_2d(rounding).max(axis=0))
    return jnp.where(is_near, jnp.inf, _CONSTRAINT_ROUNDINGS * roundoff + limits.tiny)


def _require_residual_decrease(
    last: _Iterate,
    new: _Iterate,
    step: Correction,
    residual_tol: Array,
    rounding: Array,
    is_algebraic: Array,
) -> _Iterate:
    """Withholds convergence while a residual above the tolerance is not being removed.

    A Jacobian that is stiffer than the field makes corrections small but useless, and hides errors
    from the estimates too. The first correction says little, since other modes dominate it.
    """
    is_large, share = jnp.abs(step.residual) > residual_tol, step.residual / last.residual
    is_stalled = (new.outcome.iterations == 2) | (
        (share > _STALLED_SHARES[0]) & (share < _STALLED_SHARES[1])
    )
    is_near = new.outcome.converged
    is_suspect = ~is_near | (last.is_suspect & is_large & is_stalled)
    converged = ~jnp.any(is_suspect)

    # Where rounding would drop the correction, the stages are nudged along the residual instead.
    # A field that really is stiff answers that.
    is_nudged = is_near & is_suspect & ~is_algebraic & (jnp.abs(step.move) < rounding)
    nudge = step.for_move(jnp.where(is_nudged, jnp.sign(step.residual) * rounding, 0))
    change = step.change + jnp.where(jnp.any(is_nudged), nudge, 0)
    outcome = new.outcome._replace(converged=converged)
    return new._replace(slopes=last.slopes + change, is_suspect=is_suspect, outcome=outcome)


def _damped(
    last: _Iterate, new: _Iterate, step: Correction, magnitude: Array, typical: Array
) -> _Iterate:
    """Takes back half of the last change if it made the residual larger, or not finite."""
    eps, count = jnp.finfo(magnitude.dtype).eps, new.outcome.iterations
    # Once full Newton steps are this small and no longer help, they are the field's own rounding.
    roundoff = jnp.maximum(
        eps**0.5 * magnitude, _FIELD_ULPS * eps * jnp.maximum(typical, jnp.max(magnitude))
    )
    is_small = jnp.all(jnp.abs(step.move) < roundoff)
    is_falling = (count == 1) | (jnp.abs(step.residual) < _PROGRESS * jnp.abs(last.residual))
    new = new._replace(is_suspect=~is_small | (last.is_suspect & is_falling))
    has_stalled = ~jnp.any(new.is_suspect)
    outcome = new.outcome._replace(converged=new.outcome.converged | has_stalled)

    before, now = (jnp.max(jnp.abs(iterate.residual)) for iterate in (last, new))
    is_worse = (
        (count > 1) & (outcome.failure != causes.WRONG_PATTERN) & ~(now <= before) & ~is_small
    )
    back = last._replace(slopes=last.slopes - last.change / 2, change=last.change / 2)
    new = select(is_worse & ~outcome.converged, back._replace(is_going=new.is_going), new)
    return new._replace(is_going=new.is_going & jnp.all(jnp.isfinite(new.slopes)), outcome=outcome)


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x * x))
