"""Installing, the manual and the example."""
