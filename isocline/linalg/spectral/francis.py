"""Francis's double-shift QR iteration on a Hessenberg matrix, real or complex.

Golub & Van Loan, Matrix Computations, section 7.5. The deflation test is that of Ahues & Tisseur,
A new deflation criterion for the QR algorithm, 1997; the exceptional shifts and the late start of
a sweep follow Martin, Peters & Wilkinson, The QR algorithm for real Hessenberg matrices, 1970.

Every array has a last axis of batch members. They sweep in step, and a member whose own window does
not hold the bulge gets the identity for its reflection.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import in_lanes, repeat, while_loop
from ..core.matrices import entry, indices, shifted
from ..core.scalars import (
    cast,
    epsilon,
    larger_part,
    over,
    power_of_two,
    scaled,
    size,
    squared,
    tiny,
    where,
)
from ..orthogonal.householder import coefficients
from .blocks import Blocks

# All of these count the sweeps since the last deflation.
_EXCEPTIONAL_EVERY = 10
_NORMWISE_AFTER = 25  # then a small eigenvalue gives up its relative accuracy to get on
SWEEPS_PER_ROW = 30


class _Bands(NamedTuple):
    """Entry i of each is in the 2 by 2 block that starts at H[i, i]."""

    main: Array
    above: Array
    below: Array


class _State(NamedTuple):
    work: Array  # [H | Zᴴ], so that one update of three rows serves both; H has a spare border
    first: Array  # the window that the last sweep worked on
    last: Array
    stalled: Array


@in_lanes
def quasi_triangular(h: Array, zh: Array) -> tuple[Array, Array, Array]:
    """Reduces a scaled `h` to diagonal blocks of size 1 or 2, and applies the same to `zh`.

    `zh` is the adjoint of the basis, or has no columns. The third result is whether it converged.
    """
    n, _, lanes = h.shape
    if n < 2 or lanes == 0:
        return h, zh, jnp.ones(lanes, bool)
    limit, places = SWEEPS_PER_ROW * max(n, 10), indices(n)[:, None]

    def is_going(state: _State) -> Array:
        return (state.last > 0) & (state.stalled <= limit)

    def sweep(state: _State) -> _State:
        is_in_window = (state.first <= places) & (places < state.last)
        work, bands = _deflate(state.work, n, is_in_window & (state.stalled >= _NORMWISE_AFTER))
        first, last = _window(bands.below != 0)
        stalled = jnp.where((first == state.first) & (last == state.last), state.stalled + 1, 0)
        state = _State(work, first, last, stalled)
        if n > 2:
            start, bulge = _start(bands, *_shifts(bands, state), state)
            work = _chase(work, bulge, start, jnp.where(is_going(state), last, 0))
        return state._replace(work=work)

    work = jnp.concatenate([h, jnp.zeros_like(h[:, :1]), zh], axis=1)
    work = jnp.concatenate([work, jnp.zeros_like(work[:1])])
    zeros = jnp.zeros(lanes, jnp.int32)
    state = _State(work, zeros, zeros + n, zeros)
    state = while_loop(lambda state: jnp.any(is_going(state)), sweep, state, work)
    return state.work[:n, :n], state.work[:n, n + 1 :], state.last == 0


def _deflate(work: Array, n: int, normwise: Array) -> tuple[Array, _Bands]:
    """Sets each negligible entry of the subdiagonal to zero."""
    places = indices(n)
    bands = _Bands(work[places, places], work[places, places + 1], work[places + 1, places])
    eps, floor = epsilon(work), tiny(work) / epsilon(work)
    above, below = size(bands.above), size(bands.below)
    following = shifted(bands.main, 1)
    nearby = size(bands.main) + size(following)
    nearby = jnp.where(nearby == 0, shifted(below, -1) + shifted(below, 1), nearby)
    # Dropping it must also leave the eigenvalue of the 2 by 2 block its relative accuracy.
    corner, gap = size(following), size(bands.main - following)
    largest = jnp.maximum(corner, gap) + jnp.maximum(above, below)
    coupling = jnp.minimum(above, below) * over(jnp.maximum(above, below), largest)
    separation = jnp.minimum(corner, gap) * over(jnp.maximum(corner, gap), largest)
    negligible = (below <= eps * nearby) & (coupling <= jnp.maximum(floor, eps * separation))
    negligible |= below <= jnp.where(normwise, eps * jnp.maximum(nearby, 1), floor)

    rows, columns = (lax.broadcasted_iota(jnp.int32, work.shape, axis) for axis in (0, 1))
    by_row = jnp.concatenate([jnp.zeros_like(negligible[:1]), negligible])[:, None]
    work = where((rows == columns + 1) & by_row, 0, work)
    return work, bands._replace(below=where(negligible, 0, bands.below))


def _window(coupled: Array) -> tuple[Array, Array]:
    """The first and last row of the lowest unreduced block of size 3 or more; zeros if none."""
    places = indices(len(coupled))[:, None]
    last = jnp.max(jnp.where(coupled & shifted(coupled, 1), places + 2, 0), axis=0)
    return jnp.max(jnp.where(~coupled & (places < last), places + 1, 0), axis=0), last


def _shifts(bands: _Bands, state: _State) -> tuple[Array, Array]:
    """`centre` and `offset` of the two shifts, centre ± i offset."""
    is_exceptional = (state.stalled % _EXCEPTIONAL_EVERY == 0) & (state.stalled > 0)
    from_top = is_exceptional & (state.stalled % (2 * _EXCEPTIONAL_EVERY) != 0)
    main, above, below = bands
    spread = cast(size(below) + size(shifted(below, -1)), main.dtype)
    blocks = jnp.stack([main, above, below, shifted(main, 1), spread], axis=1)
    a, b, c, d, spread = entry(blocks, jnp.where(from_top, state.first + 1, state.last - 1))
    centre, offset = Blocks(a, b, c, d).shifts()
    return (
        where(is_exceptional, d + scaled(spread, 0.75), centre),
        where(is_exceptional, scaled(spread, 0.4375**0.5), offset),
    )


def _start(bands: _Bands, centre: Array, offset: Array, state: _State) -> tuple[Array, Array]:
    """The row at which a sweep starts, and there the first column of (H - centre)² + offset².

    It starts as low as it can: small subdiagonal entries above would blur the shifts.
    """
    main, above, below = bands
    here, following = main - centre, shifted(main, 1) - centre
    scale = size(here) + size(offset) + size(below)
    step = over(below, scale)
    column = jnp.stack(
        [
            step * above + here * over(here, scale) + offset * over(offset[None], scale),
            step * (here + following),
            step * shifted(below, 1),
        ],
        axis=1,
    )
    x, y, z = jnp.unstack(size(column), axis=1)
    nearby = size(shifted(main, -1)) + size(main) + size(shifted(main, 1))
    total = x + y + z
    dropped = size(shifted(below, -1)) * over(y + z, total)
    may_start = dropped <= epsilon(main) * over(x, total) * nearby
    places = indices(len(main))[:, None]
    start = jnp.max(jnp.where(may_start & (places < state.last - 1), places, state.first), axis=0)
    return jnp.maximum(start, state.first), entry(column, jnp.maximum(start, state.first))


def _chase(work: Array, bulge: Array, start: Array, last: Array) -> Array:
    """Makes a bulge at row `start`, and chases it off at row `last`."""
    height, width, lanes = work.shape
    zero = jnp.int32(0)

    def cut(at: tuple[Array, Array], shape: tuple[int, int], work: Array) -> Array:
        return lax.dynamic_slice(work, (*at, zero), (*shape, lanes), allow_negative_indices=False)

    def paste(at: tuple[Array, Array], part: Array, work: Array) -> Array:
        return lax.dynamic_update_slice(work, part, (*at, zero), allow_negative_indices=False)

    def step(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The bulge is carried: if it were read here, XLA would copy all of `work` at each step.
        work, x = carry
        is_inside = (start <= k) & (k < last)
        v, tau = _reflection(where(is_inside, where(k == start, bulge, x), 0))

        rows = cut((k, zero), (3, width), work)
        rows -= v[:, None] * (
            tau.conj() * (rows[0] + v[1].conj() * rows[1] + v[2].conj() * rows[2])
        )
        is_bulge = (indices(3)[:, None, None] > 0) & (indices(width)[:, None] == k - 1) & is_inside
        work = paste((k, zero), where(is_bulge, 0, rows), work)

        columns = cut((zero, k), (height, 3), work)
        along = tau * (columns[:, 0] + v[1] * columns[:, 1] + v[2] * columns[:, 2])
        work = paste((zero, k), columns - along[:, None] * v.conj(), work)
        return work, cut((k + 1, k), (3, 1), work)[:, 0]

    earliest = jnp.min(jnp.where(last > 0, start, height))
    return repeat(earliest, jnp.max(last), step, (work, bulge), work)[0]


def _reflection(x: Array) -> tuple[Array, Array]:
    peak = jnp.maximum(larger_part(x[1]), larger_part(x[2]))
    x = scaled(x, 1 / power_of_two(jnp.maximum(larger_part(x[0]), peak)))
    factor, tau, _ = coefficients(x[0], squared(x[1]) + squared(x[2]), peak == 0)
    return where(indices(3)[:, None] == 0, 1, x * factor), tau
