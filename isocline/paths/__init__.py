"""Functions of time that drive an equation: paths through measured data, and Brownian ones."""

from .base import AbstractGlobalInterpolation, AbstractPath
from .brownian import AbstractBrownianPath, UnsafeBrownianPath
from .cubic import CubicInterpolation, backward_hermite_coefficients
from .levy import (
    AbstractBrownianIncrement,
    AbstractSpaceTimeLevyArea,
    AbstractSpaceTimeTimeLevyArea,
    BrownianIncrement,
    SpaceTimeLevyArea,
    SpaceTimeTimeLevyArea,
)
from .linear import LinearInterpolation, linear_interpolation, rectilinear_interpolation
from .tree import VirtualBrownianTree

__all__ = [
    "AbstractBrownianIncrement",
    "AbstractBrownianPath",
    "AbstractGlobalInterpolation",
    "AbstractPath",
    "AbstractSpaceTimeLevyArea",
    "AbstractSpaceTimeTimeLevyArea",
    "BrownianIncrement",
    "CubicInterpolation",
    "LinearInterpolation",
    "SpaceTimeLevyArea",
    "SpaceTimeTimeLevyArea",
    "UnsafeBrownianPath",
    "VirtualBrownianTree",
    "backward_hermite_coefficients",
    "linear_interpolation",
    "rectilinear_interpolation",
]
