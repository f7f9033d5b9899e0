"""What a solve saves and shows."""
