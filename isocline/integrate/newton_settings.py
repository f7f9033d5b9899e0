"""Gives an implicit solver's Newton iteration its tolerances."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from ..solvers.base import AbstractSolver
from ..solvers.implicit import AbstractImplicitSolver
from ..solvers.newton import Newton
from ..solvers.system import System
from .controllers.base import AbstractStepSizeController
from .controllers.pid import PIDController
from .controllers.tolerance import flatten_tolerance

_ADAPTIVE_ITERATIONS, _FIXED_ITERATIONS = 7, 50


def with_newton(
    system: System, solver: AbstractSolver, controller: AbstractStepSizeController, y0: Array
) -> System:
    """Each tolerance is the tighter of the root finder's and the controller's, or near rounding."""
    if not isinstance(solver, AbstractImplicitSolver):
        return system

    def tolerance(name: str) -> Array | None:
        given = (getattr(source, name, None) for source in (solver.root_finder, controller))
        flat = [flatten_tolerance(x, name, system.layout, y0) for x in given if x is not None]
        return functools.reduce(jnp.minimum, flat) if flat else None

    is_fixed, rtol = not isinstance(controller, PIDController), tolerance("rtol")
    newton = Newton(
        rtol=jnp.asarray(jnp.finfo(y0.dtype).eps ** 0.6, y0.dtype) if rtol is None else rtol,
        atol=tolerance("atol"),
        typical=jnp.max(jnp.abs(y0)),
        most_iterations=solver.root_find_max_steps
        or (_FIXED_ITERATIONS if is_fixed else _ADAPTIVE_ITERATIONS),
        is_persistent=is_fixed,
    )
    return dataclasses.replace(system, newton=lax.stop_gradient(newton))
