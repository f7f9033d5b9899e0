"""Events: finding where conditions are met, and acting there."""

from .builtin import doses, steady_state_event
from .event import Event

__all__ = ["Event", "doses", "steady_state_event"]
