"""The error on each interval, as a multiple of the tolerance.

It is measured by the defect times the length, which bounds the error that the interval adds.
Kierzenka & Shampine (2008), A BVP solver that controls residual and error, JNAIAM 3, 27-41.
"""

import jax.numpy as jnp
from jax import Array

from .._plumbing import epsilon, row
from .collocation import Collocation
from .elimination import Factors
from .nodes import blank, filled
from .piecewise import piece_of
from .scales import ROUNDINGS, Scales


def defects_of(system: Collocation, values: Array) -> Array:
    count = system.mesh.intervals

    def rows(i):
        return system.defects(i, piece_of(values, i))

    return filled(blank(values, (3, values.shape[-1]), count), count, rows)


def error_of(defects: Array, size: Array, tolerance: Array, factors: Factors, i: Array) -> Array:
    """On interval `i`, where the components have this `size`. Infinite for NaN."""
    # A stiff field magnifies the rounding of its argument, and a finer mesh is no cure for that.
    noise = ROUNDINGS * epsilon(size) * (row(factors.condensed.coupling, i) @ size)
    error = jnp.max(jnp.where(defects == 0, 0, abs(defects) / (tolerance + noise)))
    return jnp.where(jnp.isnan(error), jnp.inf, error)


def errors_of(system: Collocation, values: Array, factors: Factors, scales: Scales) -> Array:
    def error(i: Array) -> Array:
        piece = piece_of(values, i)
        tolerance = scales.tolerance(system.problem, piece.size)
        return error_of(system.defects(i, piece), piece.size, tolerance, factors, i)

    return filled(blank(values, (), system.mesh.intervals), system.mesh.intervals, error)
