"""The stepping loop and all that surrounds it: control, saving and the public call."""
