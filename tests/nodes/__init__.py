"""Groups of several nodes."""
