"""Damped Newton's method on one mesh.

A step is taken if the next correction, by the same factors, is shorter. That test does not depend
on how the equations are scaled. Deuflhard, Newton Methods for Nonlinear Problems, section 3.3.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._plumbing import epsilon, row, while_loop
from .._plumbing.kernels import subroutine
from ..errors import causes
from .collocation import Collocation
from .elimination import Factors, factorise
from .nodes import blank, filled, fold, peaks, sweep

_MOST_ITERATIONS = 40
_LEAST_DAMPING = 1e-6
_CONVERGED = 0.1  # of the tolerance
# A component that is next to zero counts as this share of the others, or it would stop every step.
_LEAST_SHARE = 1e-3
# From this product of the condition number and the precision, a failure is put down to the matrix.
_SUSPECT = 1e-3


class Iterate(NamedTuple):
    values: Array
    damping: Array
    iterations: Array
    moved: Array  # a bound on how far each component is from where it began
    last_step: Array  # the size of each component's latest full correction
    is_going: Array
    cause: Array


class _Trial(NamedTuple):
    damping: Array
    correction: Array  # the next one, at the damped step
    is_going: Array
    is_taken: Array
    has_converged: Array


def minus(values: Array, correction: Array, count: Array) -> Array:
    """In place."""

    def rows(i, _, x):
        return (None, row(x, i) - row(correction, i))

    return sweep(count, rows, None, values, first=0)[1]


@subroutine
def _correction(
    system: Collocation, factors: Factors, values: Array, step: Array, damping: Array
) -> Array:
    """What Newton's method would subtract from `values - damping * step`."""
    count = system.mesh.intervals

    def rows(i):
        return row(values, i) - damping * row(step, i)

    trial = filled(blank(values, values.shape[1:], count), count, rows, first=0)
    return factors.solve(system.residuals(trial))


def newton(system: Collocation, values: Array, wanted: Array) -> Iterate:
    zero = jnp.zeros(values.shape[-1], values.dtype)
    start = Iterate(
        values, jnp.ones((), values.dtype), jnp.int32(0), zero, zero, wanted, jnp.int32(causes.NONE)
    )

    def step(last):
        return _iterate(system, last)

    return while_loop(lambda last: last.is_going, step, start, system.mesh.intervals)


def _iterate(system: Collocation, last: Iterate) -> Iterate:
    count, values = system.mesh.intervals, last.values
    factors = factorise(system, values)
    step = _correction(system, factors, values, values, jnp.zeros_like(last.damping))
    size = peaks(step, count)
    is_finite = jnp.all(jnp.isfinite(size))
    trial = _search(system, factors, last, step, size, is_finite & last.is_going)

    def advance(i: Array, _: None, x: Array) -> tuple[None, Array]:
        polish = jnp.where(trial.has_converged, row(trial.correction, i), 0)
        new = row(x, i) - trial.damping * row(step, i) - polish
        # What is left of a step to zero is rounding, which no relative test would ever pass.
        return None, jnp.where(trial.has_converged & (abs(new) <= epsilon(x) * size), 0, new)

    values = sweep(jnp.where(trial.is_taken, count, -1), advance, None, values, first=0)[1]
    iterations = last.iterations + 1
    is_going = trial.is_taken & ~trial.has_converged & (iterations < _MOST_ITERATIONS)
    # With no solution the iteration drifts to a singular matrix, so only the first counts.
    is_singular = (factors.condition * epsilon(values) > _SUSPECT) & (iterations == 1)
    is_singular |= last.cause == causes.BOUNDARY_SINGULAR
    cause = jnp.where(is_singular, causes.BOUNDARY_SINGULAR, causes.NO_BOUNDARY_SOLUTION)
    is_undefined = ~factors.is_finite | (~is_finite & ~is_singular)
    cause = jnp.where(is_undefined & (iterations == 1), causes.NONFINITE_AT_GUESS, cause)
    return Iterate(
        values,
        jnp.minimum(1, 4 * trial.damping),
        iterations,
        last.moved + trial.damping * size,
        size,
        is_going,
        jnp.where(trial.has_converged, causes.NONE, cause),
    )


def _search(
    system: Collocation, factors: Factors, last: Iterate, step: Array, size: Array, wanted: Array
) -> _Trial:
    """For the damping."""
    count, scales = system.mesh.intervals, factors.scales
    peak = jnp.maximum(scales.peak, size)
    unit = jnp.maximum(jnp.where(scales.peak > 0, scales.natural, 0), peak)
    tolerance = scales._replace(peak=peak).tolerance(system.problem)
    unit = jnp.maximum(unit, _LEAST_SHARE * jnp.minimum(jnp.max(peak), 1))
    unit = jnp.where(unit > 0, jnp.maximum(unit, scales.noise / _LEAST_SHARE), 1)
    # Rounding may keep a correction that is already this small from shrinking further.
    is_within = jnp.all(size <= tolerance + scales.noise)
    allowed = jnp.where(is_within, tolerance + scales.noise, _CONVERGED * tolerance)

    def attempt(trial: _Trial) -> _Trial:
        damping = trial.damping
        correction = _correction(system, factors, last.values, step, damping)

        def add(i: Array, sums: Array) -> Array:
            first, second = row(step, i) / unit, row(correction, i) / unit
            return sums + jnp.stack([first, second, second - (1 - damping) * first]) ** 2

        sums = fold(count, add, add(jnp.int32(0), jnp.zeros((3, *step.shape[1:]), step.dtype)))
        before, after, bend = jnp.sqrt(jnp.sum(sums, axis=(1, 2)))
        has_converged = (damping == 1) & jnp.all(peaks(correction, count) <= allowed)
        is_taken = has_converged | (after <= (1 - damping / 4) * before)
        best = jnp.nan_to_num(damping**2 * before / (2 * bend), posinf=0, neginf=0)
        damping = jnp.where(is_taken, damping, jnp.clip(best, damping / 10, damping / 2))
        is_going = ~is_taken & (damping >= _LEAST_DAMPING)
        return _Trial(damping, correction, is_going, is_taken, has_converged)

    no, damping = jnp.array(False), jnp.where(is_within, 1, last.damping)
    start = _Trial(damping, blank(step, step.shape[1:], count), wanted, no, no)
    return while_loop(lambda trial: trial.is_going, attempt, start, count)
