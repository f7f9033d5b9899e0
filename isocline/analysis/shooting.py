"""Newton's method for a closed orbit: Seydel, Practical Bifurcation and Stability Analysis, ch. 7.

The unknowns are u = (y, period). Each correction of an autonomous orbit is normal to the flow.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import linalg
from .._plumbing import implicit_in, masked_loop, row, select
from ..errors import is_successful
from ..integrate.output.saveat import SaveAt
from ..linalg.core.matrices import product
from ..linalg.core.routes import Method
from ..linalg.systems.stepping import matvec
from ..system.consistent_init import slope_at
from ..system.steady_state import SteadyStateEquations, solver_of
from .flow import Stepping, linearised_term, plain_term, scale_of

_MOST_ITERATIONS, _LEAST_DAMPING = 40, 1 / 64
_LONGEST_MOVE, _LONGEST_PERIOD_MOVE = 1.0, 0.25  # relative to the state, and to the period
_MOST_DOUBT = 0.1
# An orbit is closed within this many tolerances. Singular values below that are noise too.
CLOSED_TOLERANCES = 100
# Where to look for the nearest return, in periods; and how many to wait for a second search.
_RETURNS = np.linspace(0, 1.5, 193)
_EARLIEST_RETURN, _SETTLING_PERIODS = 0.6, 30


class Shot(NamedTuple):
    """In units of the state's scale, and of the period."""

    residual: Array
    matrix: Array
    monodromy: Array
    speed: Array  # of the state, over a period
    has_succeeded: Array


class Shooting(eqx.Module):
    rest: SteadyStateEquations  # its laws, and the time at which orbits start
    stepping: Stepping
    period: Array  # the guess; if the system is forced, the period itself
    is_forced: bool = eqx.field(static=True)
    method: Method = eqx.field(static=True)

    def shot(self, u: Array, scale: Array) -> Shot:
        (system, t0, origin, _), y, period = self.rest, u[:-1], u[-1]
        term, nothing = linearised_term(system, 1), jnp.zeros(0, y.dtype)

        def column(vector: Array) -> tuple[Array, Array, Array]:
            state, sizes = (y, vector[None], nothing), (scale, scale[None], nothing)
            solution = self.stepping.solve(term, t0, t0 + period, state, system, sizes)
            return solution.ys[0][0], solution.ys[1][0, 0], is_successful(solution.result)

        ends, columns, have_succeeded = jax.vmap(column)(jnp.diag(scale))
        monodromy, identity = (columns / scale[None]).T, jnp.eye(y.size, dtype=y.dtype)
        slope = period * slope_at(system, t0, lax.stop_gradient(period), y) / scale
        sums, holds = self.conserved(monodromy, scale)
        miss = (ends[0] - y) / scale
        holds &= jnp.abs(matvec(sums, miss)) < CLOSED_TOLERANCES * self.stepping.rtol
        gap = jnp.where(holds, matvec(sums, (y - origin) / scale), miss)
        rows = jnp.where(holds[:, None], sums, monodromy - identity)
        speed = lax.stop_gradient(jnp.max(jnp.abs(slope)))
        if self.is_forced:
            in_period, phase = jnp.zeros_like(y), jnp.zeros_like(u).at[-1].set(1)
        else:
            # The flow carries the slope to the end, and damps the noise of a stiff one on the way.
            in_period = jnp.where(holds, 0, matvec(monodromy, slope))
            phase = lax.stop_gradient(jnp.append(slope, 0) / jnp.where(speed > 0, speed, 1))
        matrix = jnp.vstack([jnp.hstack([rows, in_period[:, None]]), phase[None]])
        return Shot(jnp.append(gap, 0), matrix, monodromy, speed, jnp.all(have_succeeded))

    def conserved(self, monodromy: Array, scale: Array) -> tuple[Array, Array]:
        """The laws in units of `scale`, and which held over the whole period."""
        sums, replaces = self.rest.sums * scale[None], self.rest.laws.replaces
        sums /= lax.stop_gradient(jnp.where(replaces, jnp.max(jnp.abs(sums), axis=1), 1))[:, None]
        leaks = jnp.max(jnp.abs(product(sums, monodromy) - sums), axis=1)
        noise = CLOSED_TOLERANCES * self.stepping.rtol * jnp.max(jnp.abs(monodromy))
        return sums, replaces & (leaks < noise)

    def with_implicit_derivative(self, found: "Found", failed: Array) -> tuple[Array, Array]:
        """The orbit's `u` and its monodromy matrix, with their derivatives."""

        def of_orbit(inputs: tuple, u: Array, change: tuple) -> Array:
            own, scale = inputs

            def residual(moved: Shooting) -> tuple[Array, Array]:
                point = u.at[-1].set(moved.period) if moved.is_forced else u
                shot = moved.shot(point, scale)
                return shot.residual.at[-1].set(1 - point[-1] / u[-1]), shot.matrix

            _, moved, matrix = jax.jvp(residual, (own,), (change[0],), has_aux=True)
            return -jnp.append(scale, u[-1]) * solver_of(matrix)(moved)

        def of_monodromy(inputs: tuple, _: Array, change: tuple) -> Array:
            def monodromy(own: Shooting, u: Array) -> Array:
                return own.shot(u, inputs[2]).monodromy

            return jax.jvp(monodromy, inputs[:2], change[:2])[1]

        u = implicit_in(of_orbit, (self, found.scale), found.u, failed)
        return u, implicit_in(of_monodromy, (self, u, found.scale), found.monodromy, failed)


class Found(NamedTuple):
    u: Array
    scale: Array
    gap: Array  # by which it misses its start; inf if it could not be solved
    is_still: Array
    monodromy: Array


def find(shooting: Shooting, guess: Array, wanted: Array) -> Found:
    """From the guess; and if that fails, from where the flow takes it."""
    closed = CLOSED_TOLERANCES * shooting.stepping.rtol

    def attempt(carry: tuple[Found, Array, Array], is_going: Array) -> tuple[Found, Array, Array]:
        earlier, number, _ = carry
        u, scale = _nearest_return(shooting, guess, _SETTLING_PERIODS * number, is_going)
        u, gap, speed, monodromy, *_ = _newton(shooting, u, scale, is_going)
        is_still = speed * jnp.max(scale) < closed**0.5 * jnp.max(
            jnp.maximum(scale, jnp.abs(guess))
        )
        found = Found(u, scale, gap, is_still & (not shooting.is_forced), monodromy)
        found = select(is_going & (jnp.isfinite(gap) | (number == 0)), found, earlier)
        is_closed = (found.gap < closed) & ~found.is_still
        return found, number + 1, is_going & ~is_closed & (number == 0)

    infinite = jnp.full((), jnp.inf, guess.dtype)
    nothing = Found(
        jnp.append(guess, shooting.period),
        jnp.ones_like(guess),
        infinite,
        jnp.array(False),
        jnp.diag(guess),
    )
    return masked_loop(lambda carry: carry[2], attempt, (nothing, jnp.int32(0), wanted), guess)[0]


def _nearest_return(
    shooting: Shooting, guess: Array, wait: Array, wanted: Array
) -> tuple[Array, Array]:
    """The state after `wait` periods with the time of its nearest return, and the orbit's scale."""
    (system, t0, *_), shares = shooting.rest, jnp.asarray(_RETURNS, guess.dtype)
    period = jnp.where(wanted, shooting.period, 0)
    ts = t0 + period * (wait.astype(guess.dtype) + shares)
    states = shooting.stepping.solve(
        plain_term(system), t0, ts[-1], guess, system, scale_of(guess[None]), saveat=SaveAt(ts=ts)
    ).ys
    scale = scale_of(states)
    distances = jnp.max(jnp.abs(states - states[:1]) / scale[None], axis=1)
    is_open = (shares >= _EARLIEST_RETURN) & jnp.isfinite(distances)
    share = row(shares, jnp.argmin(jnp.where(is_open, distances, jnp.inf)))
    share = jnp.where(jnp.any(is_open) & (not shooting.is_forced), share, 1)
    return jnp.append(states[0], share * shooting.period), scale


class _Iterate(NamedTuple):
    u: Array  # the best so far
    gap: Array
    speed: Array
    monodromy: Array
    change: Array  # Newton's from there, in its units
    damping: Array
    turns: Array
    is_going: Array


def _newton(shooting: Shooting, start: Array, scale: Array, wanted: Array) -> _Iterate:
    rtol = shooting.stepping.rtol

    def iterate(last: _Iterate, is_going: Array) -> _Iterate:
        u = last.u + last.damping * last.change * jnp.append(scale, last.u[-1])
        shot = shooting.shot(u.at[-1].set(jnp.where(is_going, u[-1], 0)), scale)
        gap = jnp.where(shot.has_succeeded, jnp.max(jnp.abs(shot.residual)), jnp.inf)
        # Leaving out what the gap does not determine closes in on a member of a family of orbits,
        # where Newton's method would shrink it to a point.
        doubt = 0 if shooting.is_forced else jnp.minimum(gap / 2, _MOST_DOUBT)
        floor = jnp.maximum(CLOSED_TOLERANCES * rtol, doubt)
        change = -_least_squares(shot.matrix, shot.residual, floor, shooting.method)
        excess = jnp.maximum(
            jnp.max(jnp.abs(change)) / _LONGEST_MOVE, jnp.abs(change[-1]) / _LONGEST_PERIOD_MOVE
        )
        is_better = (gap < last.gap) & jnp.all(jnp.isfinite(change))
        better = last._replace(
            u=u,
            gap=gap,
            speed=shot.speed,
            monodromy=shot.monodromy,
            change=change / jnp.maximum(excess, 1),
            damping=jnp.ones_like(gap),
        )
        new = select(is_better, better, last._replace(damping=last.damping / 2))
        # Below the noise of the solves, a step that does not help ends the search.
        is_done = (new.gap < CLOSED_TOLERANCES * rtol) & (~is_better | (excess < rtol))
        goes_on = ~is_done & jnp.isfinite(new.gap) & (new.damping >= _LEAST_DAMPING)
        new = new._replace(turns=last.turns + 1, is_going=goes_on & (last.turns < _MOST_ITERATIONS))
        return select(is_going, new, last)

    one = jnp.ones((), start.dtype)
    first = _Iterate(
        start, jnp.inf * one, one, jnp.diag(scale), jnp.zeros_like(start), one, jnp.int32(0), wanted
    )
    return masked_loop(lambda x: x.is_going, iterate, first, start)


def _least_squares(matrix: Array, right: Array, floor: Array, method: Method) -> Array:
    """The shortest solution, with singular values below `floor` taken for zero."""
    left, values, rows = linalg.svd(matrix, method=method, throw=False)
    return matvec(rows.T, jnp.where(values > floor, matvec(left.T, right) / values, 0))
