"""Methods that take noise apart from the drift."""
