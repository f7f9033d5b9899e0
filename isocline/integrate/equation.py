"""From a request to the system that the steppers see, and the state that it starts from."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..errors import causes
from ..solvers.base import AbstractSolver
from ..solvers.consistency import Fibre
from ..solvers.flattening import flatten_system, with_parts
from ..solvers.imex import AbstractIMEX
from ..solvers.system import System
from ..solvers.terms import MultiTerm, summed
from .controllers import AbstractAdaptiveStepSizeController
from .controllers.tolerance import spread_over_state
from .faults import Fault, fault_where
from .newton_settings import with_newton
from .nonnegative import kept_nonnegative
from .request import Request
from .time import Interval

_PROBE_SHARE = 1e-3  # of the interval


class Posed(NamedTuple):
    system: System
    solver: AbstractSolver
    y0: Array
    faults: list[Fault]  # of the initial state, by entry


def pose(request: Request, interval: Interval) -> Posed:
    term, t0 = request.term, request.t0.value
    system, y0 = flatten_system(summed(term), t0, request.y0, request.args)
    is_adaptive = isinstance(request.controller, AbstractAdaptiveStepSizeController)
    solver = request.solver.fitted(system, is_adaptive)
    if isinstance(solver, AbstractIMEX) and isinstance(term, MultiTerm):
        if len(term.terms) != 2:
            raise ValueError(
                f"`solver={type(solver).__name__}()` takes `MultiTerm(explicit, implicit)`, but "
                f"`terms` has {len(term.terms)}. Group them in two, with an inner `MultiTerm`."
            )
        system = with_parts(system, *map(summed, term.terms), t0, y0, request.args)

    faults = [fault_where(causes.NONFINITE_Y0, ~jnp.isfinite(y0), y0)]
    if request.nonnegative is not None:
        mask = spread_over_state(request.nonnegative, "nonnegative", system.layout, y0) != 0
        mask = jnp.broadcast_to(mask, y0.shape)
        system = kept_nonnegative(system, mask, t0, y0)
        faults.append(fault_where(causes.NEGATIVE_Y0, mask & (y0 < 0), y0))
    if system.mass is not None:
        is_broken = ~jnp.all(jnp.isfinite(system.mass.projector))
        faults.append(fault_where(causes.NONFINITE_MASS, is_broken, y0[0]))
        y0, cause = fibre(system, interval, t0, system.times_mass(y0)).solve(y0)
        faults.append(fault_where(cause, cause != causes.NONE, y0[0]))
    faults = [fault._replace(entry=system.layout.entry(fault.entry)) for fault in faults]
    return Posed(with_newton(system, solver, request.controller, y0), solver, y0, faults)


def fibre(system: System, interval: Interval, t: Array, differential: Array) -> Fibre:
    length = interval.length
    length = jnp.where(jnp.isfinite(length) & (length > 0), _PROBE_SHARE * length, 1)
    return Fibre(system, t, lax.stop_gradient(interval.direction * length), differential)
