"""Paths through measured data, for vector fields that are driven by it."""

from .base import AbstractGlobalInterpolation, AbstractPath
from .cubic import CubicInterpolation, backward_hermite_coefficients
from .linear import LinearInterpolation, linear_interpolation, rectilinear_interpolation

__all__ = [
    "AbstractGlobalInterpolation",
    "AbstractPath",
    "CubicInterpolation",
    "LinearInterpolation",
    "backward_hermite_coefficients",
    "linear_interpolation",
    "rectilinear_interpolation",
]
