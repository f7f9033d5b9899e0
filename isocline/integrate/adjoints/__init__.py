"""How the derivatives of a solve are computed."""

from .backsolve import BacksolveAdjoint, adjoint_rms_seminorm
from .base import AbstractAdjoint
from .discrete import DirectAdjoint, ForwardMode, RecursiveCheckpointAdjoint
from .implicit import ImplicitAdjoint
from .interpolating import InterpolatingAdjoint
from .sensitivity import ForwardSensitivity

__all__ = [
    "AbstractAdjoint",
    "BacksolveAdjoint",
    "DirectAdjoint",
    "ForwardMode",
    "ForwardSensitivity",
    "ImplicitAdjoint",
    "InterpolatingAdjoint",
    "RecursiveCheckpointAdjoint",
    "adjoint_rms_seminorm",
]
