"""Functions of a matrix."""
