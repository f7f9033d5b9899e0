"""The warning that adaptive steps may pass over an input that switches with time."""

from ..._plumbing.arguments import warn_user
from ...system.switches import may_hide_a_pulse
from .integrator import Integrator

_MESSAGE = (
    "The vector field switches with time: it compares `t`, rounds it or looks it up in a table. An "
    "adaptive step can pass over a whole pulse unseen. Give the times of the switches as "
    "`jump_ts`, those of kinks or samples as `step_ts`, or a `dtmax` below the shortest pulse. If "
    "there is nothing to miss, pass `jump_ts=[]`. A `ControlTerm` steps to its samples by "
    "itself, unless `to_ode` has hidden them."
)


def warn_of_switches(integrator: Integrator) -> None:
    """As the solve is traced, so that its program needs no callback."""
    options = integrator.options
    is_handled = (
        options.given_tstops.are_declared
        or getattr(options.controller, "dtmax", None) is not None
        or not integrator.problem.controller.is_adaptive
    )
    if not is_handled and may_hide_a_pulse(integrator.system):
        warn_user(_MESSAGE)
