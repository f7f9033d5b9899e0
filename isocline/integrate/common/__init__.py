"""Times, and bad values in the input: what all parts of a solve speak of."""
