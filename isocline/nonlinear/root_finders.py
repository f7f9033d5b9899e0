"""Diffrax's root finders, as carriers of tolerances. The iteration is that of `newton.py`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx


class VeryChord(eqx.Module):
    """Tolerances for the Newton iteration of an implicit solver.

    `None` stands for the controller's own. The other arguments are accepted and change nothing.
    """

    rtol: Any
    atol: Any

    def __init__(
        self, rtol: Any, atol: Any, norm: Any = None, kappa: Any = 0.01, linear_solver: Any = None
    ):
        self.rtol, self.atol = _tolerance("rtol", rtol), _tolerance("atol", atol)


class FromController(eqx.Module):
    """Stands for a tolerance that was not given. Unlike None, `equinox.tree_at` can replace it."""


def given_tolerance(source: Any, name: str) -> Any:
    """The `rtol` or `atol` of a root finder or a controller, or None."""
    value = getattr(source, name, None)
    return None if isinstance(value, FromController) else value


def tolerances_of(root_finder: Any) -> VeryChord:
    """All that is kept of a root finder. Those of Optimistix hold functions, not only arrays."""
    if root_finder is None:
        return VeryChord(FromController(), FromController())
    if isinstance(root_finder, type) or not all(hasattr(root_finder, x) for x in ("rtol", "atol")):
        raise TypeError(
            "`root_finder` must have tolerances, as `VeryChord(rtol=..., atol=...)` has, but is "
            f"{root_finder!r}."
        )
    given = (_tolerance(name, getattr(root_finder, name)) for name in ("rtol", "atol"))
    return VeryChord(*(FromController() if x is None else x for x in given))


def _tolerance(name: str, value: Any) -> Any:
    if type(value).__module__.partition(".")[0] == "diffrax":
        return None  # the marker of its own `with_stepsize_controller_tols`
    if isinstance(value, int | float) and not 0 <= value < math.inf:
        raise ValueError(
            f"The `{name}` of a root finder must be a non-negative number, not {value}."
        )
    return value


def with_stepsize_controller_tols(cls: Callable) -> Callable:
    """The root finder `cls`, set to take its tolerances from the step size controller."""
    return functools.partial(cls, rtol=None, atol=None, norm=None)
