"""The equation as the steppers see it: one real vector, its Jacobian and its mass matrix."""
