"""The stepping loop and its phases."""
