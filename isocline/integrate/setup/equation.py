"""From the arguments to the system that the steppers see, and the state that it starts from."""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing.kernels import by_route
from ...errors import causes
from ...native import Unsupported
from ...solvers.setup import assemble, with_newton
from ...solvers.stepper import Stepper
from ...system.compiled import for_compiled_route
from ...system.consistent_init import consistent
from ...system.dtypes import spread_over_state
from ...system.nonnegative import kept_nonnegative
from ...system.system import System
from ...terms.base import AbstractTerm
from ..common.input_checks import Fault, fault_where
from ..common.time import Interval
from ..controllers import AbstractAdaptiveStepSizeController
from .arguments import SolveArguments
from .controlled import with_check_of_rates, with_error_estimate


def build_system(
    arguments: SolveArguments, term: AbstractTerm, interval: Interval, t0: Array
) -> tuple[System, Stepper, Array, Array, list[Fault]]:
    """The system, its stepper, the flat `y0` as given and on any constraints, and its faults.

    `t0` is the first time that the field sees.
    """
    controller = arguments.options.controller
    is_adaptive = isinstance(controller, AbstractAdaptiveStepSizeController)
    start = (t0, arguments.y0, arguments.args)
    forms = (arguments.block_form, arguments.mass_pattern)
    system, solver, given = assemble(term, arguments.solver, *start, is_adaptive, *forms)
    if is_adaptive:
        system = with_check_of_rates(system, term, t0, given, arguments.args)
    if is_adaptive and system.controls is not None:
        solver = with_error_estimate(solver, system.controls)
    faults = [fault_where(causes.NONFINITE_Y0, ~jnp.isfinite(given), given)]
    if arguments.nonnegative is not None:
        if system.has_mass and not is_adaptive:
            raise ValueError(
                "With a `mass_matrix`, `nonnegative` works by shortening steps, so it needs a "
                "`PIDController`."
            )
        mask = spread_over_state(arguments.nonnegative, "nonnegative", system.layout, given) != 0
        mask = jnp.broadcast_to(mask, given.shape)
        start, direction = interval.start.value, interval.direction
        system = kept_nonnegative(
            system, mask, start, direction, given, solver.traits.uses_jacobian
        )
        faults.append(fault_where(causes.NEGATIVE_Y0, mask & (given < 0), given))
    system = with_newton(system, solver, controller if is_adaptive else None, given)
    y0, cause = _consistent((system, t0, interval.probe, given), arguments.may_be_compiled)
    if system.has_mass:
        is_broken = ~jnp.all(jnp.isfinite(jax.tree.leaves(system.mass.matrix)[0]))
        faults.append(fault_where(causes.NONFINITE_MASS, is_broken, given[0]))
        faults.append(fault_where(cause, cause != causes.NONE, y0[0]))
    faults = [fault._replace(entry=system.layout.entry(fault.entry)) for fault in faults]
    return system, solver, given, y0, faults


def _consistent(point: tuple[System, Array, Array, Array], may_be_compiled: bool) -> tuple:
    def compiled(with_derivatives: bool, point: tuple) -> tuple[Array, Array]:
        return consistent(for_compiled_route(point[0], True, with_derivatives), *point[1:])

    def on_xla(point: tuple) -> tuple[Array, Array]:
        return consistent(point[0].for_xla() if point[0].has_mass else point[0], *point[1:])

    if may_be_compiled and point[0].has_mass:
        plain, differentiated = (functools.partial(compiled, own) for own in (False, True))
        with contextlib.suppress(Unsupported):  # the solve meets it too, and reports it
            return by_route(plain, on_xla, point, differentiated)
    return on_xla(point)
