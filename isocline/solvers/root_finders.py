"""Diffrax's root finders, as carriers of tolerances. The iteration is that of `newton.py`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx


class VeryChord(eqx.Module):
    """Tolerances for the Newton iteration of an implicit solver, in place of the controller's.

    `None` stands for the controller's own. The other arguments are accepted and change nothing.
    """

    rtol: Any
    atol: Any
    norm: Callable | None = None
    kappa: Any = 0.01
    linear_solver: Any = None


def with_stepsize_controller_tols(cls: Callable) -> Callable:
    """The root finder `cls`, set to take its tolerances from the step size controller."""
    return functools.partial(cls, rtol=None, atol=None, norm=None)
