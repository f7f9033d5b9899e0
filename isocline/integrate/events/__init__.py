"""Events: finding where conditions are met, and acting there."""

from .event import Event
from .ready_made import doses, steady_state_event

__all__ = ["Event", "doses", "steady_state_event"]
