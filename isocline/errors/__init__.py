"""Result codes, their explanations, and checks that are safe on every backend."""

from .raising import SolverError, error_if
from .results import RESULTS, is_event, is_okay, is_successful

__all__ = ["RESULTS", "SolverError", "error_if", "is_event", "is_okay", "is_successful"]
