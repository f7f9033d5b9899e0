"""Gives the tolerances to a solver that reads them, for its Newton iteration above all."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..nonlinear.newton import Newton
from ..system.dtypes import spread_over_state
from ..system.system import System
from .base import AbstractSolver

_ADAPTIVE_ITERATIONS, _FIXED_ITERATIONS = 7, 50


def with_newton(system: System, solver: AbstractSolver, controller: Any, y0: Array) -> System:
    """Each tolerance is the tighter of the root finder's and the controller's, or near rounding.

    With fixed steps, `controller` is None.
    """
    solver = solver.innermost
    if not solver.reads_tolerances:
        return system
    root_finder = getattr(solver, "root_finder", None)

    def tolerance(name: str) -> Array | None:
        given = (getattr(source, name, None) for source in (root_finder, controller))
        flat = [spread_over_state(x, name, system.layout, y0) for x in given if x is not None]
        return functools.reduce(jnp.minimum, flat) if flat else None

    is_fixed, rtol = controller is None, tolerance("rtol")
    newton = Newton(
        rtol=jnp.asarray(jnp.finfo(y0.dtype).eps ** 0.6, y0.dtype) if rtol is None else rtol,
        atol=tolerance("atol"),
        typical=jnp.max(jnp.abs(y0)),
        most_iterations=getattr(solver, "root_find_max_steps", None)
        or (_FIXED_ITERATIONS if is_fixed else _ADAPTIVE_ITERATIONS),
        full_newton=is_fixed,
    )
    newton, parts = lax.stop_gradient(newton), system.parts
    if parts is not None:
        parts = parts._replace(implicit=dataclasses.replace(parts.implicit, newton=newton))
    return dataclasses.replace(system, newton=newton, parts=parts)
