"""Linear systems that are too large to store whole: banded, sparse and matrix-free."""
