"""Eigenproblems, and the reductions that lead to them."""
