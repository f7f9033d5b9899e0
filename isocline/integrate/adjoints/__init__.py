"""How the derivatives of a solve are computed."""

from .backward import BacksolveAdjoint, InterpolatingAdjoint, adjoint_rms_seminorm
from .base import AbstractAdjoint
from .discrete import DirectAdjoint, ForwardMode, RecursiveCheckpointAdjoint
from .sensitivity import ForwardSensitivity

__all__ = [
    "AbstractAdjoint",
    "BacksolveAdjoint",
    "DirectAdjoint",
    "ForwardMode",
    "ForwardSensitivity",
    "InterpolatingAdjoint",
    "RecursiveCheckpointAdjoint",
    "adjoint_rms_seminorm",
]
