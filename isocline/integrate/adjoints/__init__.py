"""How the derivatives of a solve are computed."""

from .base import AbstractAdjoint
from .discrete import DirectAdjoint, ForwardMode, RecursiveCheckpointAdjoint

__all__ = ["AbstractAdjoint", "DirectAdjoint", "ForwardMode", "RecursiveCheckpointAdjoint"]
