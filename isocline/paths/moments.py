"""The moments of a path over an interval, and how those of its parts add up.

Moment j is the integral of P_j dW, where P_j is Legendre's polynomial on the interval. The first
three are W, −2H and 12K. For Brownian motion they are independent, with variances h / (2j + 1).
An array of moments has a row for each j, and a column for each entry of the path.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

PER_AREA = 1, -2, 12  # moments for one unit of W, H and K


def _restriction(share: Any, centre: Any, count: int) -> list[list[Any]]:
    """Row j is P_j of an interval in the polynomials of a part, whose centre is in [−1, 1]."""
    constant = (3 * centre * centre + share * share - 1) / 2
    return [[1], [centre, share], [constant, 3 * share * centre, share * share]][:count]


def _dot(weights: Sequence[Any], rows: Any) -> Array:
    return functools.reduce(operator.add, (w * own for w, own in zip(weights, rows)))


def lifted(part: Array, share: Any, centre: Any) -> Array:
    """What a part that is this `share` of an interval adds to the interval's moments."""
    return jnp.stack([_dot(row, part) for row in _restriction(share, centre, len(part))])


def joined(early: Array, late: Array) -> Array:
    """The moments of an interval, from those of its halves."""
    return lifted(early, 0.5, -0.5) + lifted(late, 0.5, 0.5)


def oriented(moments: Array, is_forward: Array) -> Array:
    """Those of the same interval from its other end, unless it `is_forward`."""
    return jnp.stack([x if j % 2 else jnp.where(is_forward, x, -x) for j, x in enumerate(moments)])


def unconditioned(noise: Array) -> Array:
    """The moments of an interval, from normal `noise` whose variance is its length."""
    return jnp.stack([x * (2 * j + 1) ** -0.5 for j, x in enumerate(noise)])


def first_part(whole: Array, share: Array, noise: Array) -> Array:
    """The moments of the first `share` of an interval of length 1, given those of the `whole`.

    Both parts are drawn freely, from twice as many rows of `noise`. Then the regression on the
    whole's moments corrects them, which gives a normal vector its conditional law.
    """
    count, rest = len(whole), 1 - share
    early = jnp.sqrt(share) * unconditioned(noise[:count])
    late = jnp.sqrt(rest) * unconditioned(noise[count:])
    miss = whole - lifted(early, share, -rest) - lifted(late, rest, share)
    rows = _restriction(share, -rest, count)
    return early + share * jnp.stack(
        [
            _dot([rows[j][i] * ((2 * j + 1) / (2 * i + 1)) for j in range(i, count)], miss[i:])
            for i in range(count)
        ]
    )


def half(whole: Array, is_late: Array, noise: Array) -> Array:
    """As `first_part` for either half, from as many rows of `noise` with the whole's variance."""
    early, late = (own.astype(whole.dtype) for own in _halving(len(whole)))

    def weights(j: int) -> list:
        return [x if x == y else jnp.where(is_late, y, x) for x, y in zip(early[j], late[j])]

    return jnp.stack([_dot(weights(j), [*whole, *noise]) for j in range(len(whole))])


@functools.cache
def _halving(count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each half, the matrix that gives its moments from the whole's and the noise."""
    early, late = (
        np.array([row + [0] * (count - len(row)) for row in _restriction(0.5, centre, count)])
        for centre in (-0.5, 0.5)
    )
    variances = 1 / (2 * np.arange(count) + 1)
    regression = variances[:, None] / 2 * early.T / variances
    covariance = (np.eye(count) - regression @ early) * variances / 2
    first = np.hstack([regression, np.linalg.cholesky(covariance)])
    return first, np.linalg.solve(late, np.eye(count, 2 * count) - early @ first)
