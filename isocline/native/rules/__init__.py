"""Importing these fills the table of rules."""

from . import (
    complex_numbers,
    control,
    convolutions,
    dense_systems,
    elementwise,
    indexing,
    matrices,
    random_bits,
    reductions,
    shapes,
)

__all__ = [
    "complex_numbers",
    "control",
    "convolutions",
    "dense_systems",
    "elementwise",
    "indexing",
    "matrices",
    "random_bits",
    "reductions",
    "shapes",
]
