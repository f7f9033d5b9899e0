"""Delay equations: the past that a step reads, and the breaking points that it must land on."""
