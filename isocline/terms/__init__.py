"""Terms: the right-hand side of an equation, as the user writes it."""
