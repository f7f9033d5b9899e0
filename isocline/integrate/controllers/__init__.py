"""Step size controllers."""

from .base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from .clip import ClipStepSizeController
from .fixed import ConstantStepSize, StepTo
from .pid import PIDController

__all__ = [
    "AbstractAdaptiveStepSizeController",
    "AbstractStepSizeController",
    "ClipStepSizeController",
    "ConstantStepSize",
    "PIDController",
    "StepTo",
]
