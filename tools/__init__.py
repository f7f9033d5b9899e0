"""Scripts for the manual and the release. They are not installed."""
