"""From a request to the system that the steppers see, and the state that it starts from."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..errors import causes
from ..solvers.base import AbstractSolver
from ..solvers.consistency import Fibre
from ..solvers.flattening import flatten_system, trace_term
from ..solvers.imex import AbstractIMEX
from ..solvers.layout import Layout
from ..solvers.multi_term import MultiTerm, summed
from ..solvers.structuring import require_room, structured
from ..solvers.system import Parts, System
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
    system, solver, y0 = _system(request)
    t0 = request.t0.value
    faults = [fault_where(causes.NONFINITE_Y0, ~jnp.isfinite(y0), y0)]
    if request.nonnegative is not None:
        if system.mass is not None and not _is_adaptive(request):
            raise ValueError(
                "With a `mass_matrix`, `nonnegative` works by shortening steps, so it needs a "
                "`PIDController`."
            )
        mask = spread_over_state(request.nonnegative, "nonnegative", system.layout, y0) != 0
        mask = jnp.broadcast_to(mask, y0.shape)
        system = kept_nonnegative(system, mask, interval, y0, solver.uses_jacobian)
        faults.append(fault_where(causes.NEGATIVE_Y0, mask & (y0 < 0), y0))
    system = with_newton(system, solver, request.controller, y0)
    if system.mass is not None:
        is_broken = ~jnp.all(jnp.isfinite(jax.tree.leaves(system.mass.projector)[0]))
        faults.append(fault_where(causes.NONFINITE_MASS, is_broken, y0[0]))
        y0, cause = fibre(system, interval, t0, system.times_mass(y0)).solve(y0)
        faults.append(fault_where(cause, cause != causes.NONE, y0[0]))
    faults = [fault._replace(entry=system.layout.entry(fault.entry)) for fault in faults]
    return Posed(system, solver, y0, faults)


def _is_adaptive(request: Request) -> bool:
    return isinstance(request.controller, AbstractAdaptiveStepSizeController)


def _system(request: Request) -> tuple[System, AbstractSolver, Array]:
    t0, args, solver = request.t0.value, request.args, request.solver
    entries, gmres = Layout.of(request.y0).entries, getattr(solver, "linear_solver", None)
    term = summed(request.term, entries)
    system, y0 = flatten_system(term, t0, request.y0, args)
    if request.cascade is None:
        system = structured(system, term, gmres, t0, y0, args)
    else:
        system = dataclasses.replace(system, algebra=request.cascade)
    solver = solver.fitted(system, _is_adaptive(request))

    if isinstance(solver, AbstractIMEX) and isinstance(request.term, MultiTerm):
        if len(request.term.terms) != 2:
            raise ValueError(
                f"`solver={type(solver).__name__}()` takes `MultiTerm(explicit, implicit)`, but "
                f"`terms` has {len(request.term.terms)}. Group them in two, with an inner "
                "`MultiTerm`."
            )
        terms = [summed(part, entries) for part in request.term.terms]
        explicit, implicit = (trace_term(part, system.layout, t0, y0, args) for part in terms)
        implicit = structured(implicit, terms[1], gmres, t0, y0, args)
        system = dataclasses.replace(system, parts=Parts(explicit.field, implicit))
    if gmres is not None:  # the system has it now, traced
        solver = eqx.tree_at(lambda own: own.linear_solver, solver, None)
    if solver.uses_jacobian:
        require_room(system.implicit)
    return system, solver, y0


def fibre(system: System, interval: Interval, t: Array, differential: Array) -> Fibre:
    length = interval.length
    length = jnp.where(jnp.isfinite(length) & (length > 0), _PROBE_SHARE * length, 1)
    return Fibre(system, t, lax.stop_gradient(interval.direction * length), differential)
