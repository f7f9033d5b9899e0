"""Step size controllers."""

from .base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from .fixed import ConstantStepSize, StepTo
from .pid import PIDController

__all__ = [
    "AbstractAdaptiveStepSizeController",
    "AbstractStepSizeController",
    "ConstantStepSize",
    "PIDController",
    "StepTo",
]
