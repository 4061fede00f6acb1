"""A buffer from construction to exit, and what goes wrong on the way."""
