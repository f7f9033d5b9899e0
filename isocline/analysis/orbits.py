"""Periodic orbits and their Floquet multipliers."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .. import linalg
from .._plumbing import as_flag
from ..errors import causes
from ..linalg.core.routes import Method
from ..linalg.core.scalars import magnitude
from ..solvers.auto import Auto
from ..solvers.base import AbstractSolver
from ..system.conservation_laws import ConservationLaws
from ..system.layout import Layout
from ..system.steady_state import SteadyStateEquations
from .flow import Stepping
from .model import Model, as_scalar, is_finite
from .modes import ranked
from .outcome import Outcome, analysed, first_cause, spoilt, verdict
from .shooting import CLOSED_TOLERANCES, Shooting, find

_DOUBLE_RTOL, _SINGLE_RTOL = 1e-11, 2e-6


class PeriodicOrbit(Outcome):
    """What `periodic_orbit` returns.

    Attributes:
        y: A state on the orbit; if it is forced, that at `t0`.
        period: Its period.
        multipliers: The eigenvalues of the monodromy matrix, largest first. One of an autonomous
            orbit's is 1, and so is one for each conserved sum. Their errors are absolute.
        stable: Whether all the others lie inside the unit circle.
        result: A member of `RESULTS`.
    """

    y: PyTree
    period: Array
    multipliers: Array
    stable: Array


def periodic_orbit(
    term: Any,
    y0: PyTree,
    period: ArrayLike,
    args: Any = None,
    *,
    forced: bool = False,
    t0: ArrayLike = 0.0,
    solver: AbstractSolver = Auto(),
    rtol: ArrayLike | None = None,
    max_steps: int = 100_000,
    method: Method = "auto",
    throw: bool = True,
) -> PeriodicOrbit:
    """The closed orbit near a guess, stable or not, by shooting.

    Args:
        term: An `ODETerm`, a `MultiTerm` or a function `f(t, y, args)`.
        y0: A guess at a state on the orbit. Conserved sums keep their values at it.
        period: A guess at the period; if the system is `forced`, the period itself.
        args: Passed on to the vector field.
        forced: Whether the field depends on the time, with that period.
        t0: The time at which a forced orbit starts.
        solver: For the solves along the orbit.
        rtol: Their tolerance: by default 1e-11 in float64 and 2e-6 in float32.
        max_steps: The most steps for each.
        method: As in `isocline.linalg`.
        throw: As in `diffeqsolve`. If false, the results are NaN where no orbit was found.
    """
    forced = as_flag(forced, "forced")
    model = Model(term, t0, y0, args, method, ("t0", "y0"))
    layout = Layout.of(model.y)
    stepping = Stepping.of(solver, rtol, (_DOUBLE_RTOL, _SINGLE_RTOL), max_steps, layout)
    return analysed(_orbit, throw, model, as_scalar(period, "period", layout), forced, stepping)


def _orbit(model: Model, period: Array, is_forced: bool, stepping: Stepping) -> PeriodicOrbit:
    system, t0, guess = model.flat()
    if not is_forced and not system.is_autonomous:
        raise ValueError(
            "The vector field reads the time. If it is periodic in it, pass `forced=True` with "
            "that `period`."
        )
    laws = ConservationLaws.of(
        system, t0 + period * jnp.asarray([0, 0.31, 0.73], period.dtype), guess
    )
    shooting = Shooting(
        SteadyStateEquations(system, t0, guess, laws), stepping, period, is_forced, model.method
    )
    cause = first_cause(
        (~is_finite(t0, guess, period), causes.NONFINITE_POINT), (period <= 0, causes.EMPTY_RANGE)
    )
    found = find(*lax.stop_gradient((shooting, guess)), cause == causes.NONE)
    closed = CLOSED_TOLERANCES * stepping.rtol
    cause = first_cause(
        (cause != causes.NONE, cause),
        (~jnp.isfinite(found.gap), causes.ORBIT_UNSOLVED),
        (found.is_still, causes.ORBIT_COLLAPSED),
        (found.gap >= closed, causes.ORBIT_OPEN),
    )

    multipliers = linalg.eigvals(found.monodromy, method=model.method, throw=False)
    held = shooting.conserved(found.monodromy, found.scale)[1]
    trivial = jnp.sum(held, dtype=jnp.int32) + (not is_forced)
    # A double multiplier is split by the root of the error.
    is_one = magnitude(multipliers - 1) < jnp.where(trivial > 0, jnp.sqrt(closed), closed)
    is_degenerate = (cause == causes.NONE) & (jnp.sum(is_one, dtype=jnp.int32) > trivial)
    cause = jnp.where(is_degenerate, causes.ORBIT_IN_A_FAMILY, cause)

    failed = cause != causes.NONE
    u, monodromy = shooting.with_implicit_derivative(found, failed)
    values = linalg.eigvals(monodromy, method=model.method, throw=False)
    values = ranked(values, magnitude(lax.stop_gradient(values)))[: model.rank]
    u, values = spoilt((u, values), failed, is_degenerate)
    is_inside = magnitude(multipliers) < 1 - closed
    return PeriodicOrbit(
        y=system.layout.unflatten(u[:-1]),
        period=u[-1],
        multipliers=values,
        stable=~failed & jnp.all(is_one | is_inside),
        **verdict(cause, value=jnp.where(cause == causes.EMPTY_RANGE, period, found.gap)),
    )
