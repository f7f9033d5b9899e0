"""Models in the Systems Biology Markup Language. `load` needs the `sbml` extra."""

from .model import Model, load
from .refusals import InvalidSBML, UnsupportedSBML

__all__ = ["InvalidSBML", "Model", "UnsupportedSBML", "load"]
