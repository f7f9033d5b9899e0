"""Many solves at once, over cores, devices and hosts."""

from .call import ensemble

__all__ = ["ensemble"]
