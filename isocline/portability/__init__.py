"""Whether a function compiles for hardware that is not at hand."""

from .check import check_backends
from .report import BackendCheck, BackendReport, Finding

__all__ = ["BackendCheck", "BackendReport", "Finding", "check_backends"]
