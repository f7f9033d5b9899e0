"""Newton's iteration and the other solvers of nonlinear equations."""
