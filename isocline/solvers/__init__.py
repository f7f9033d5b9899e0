"""Terms and steppers: what is solved, and how one step is taken."""
