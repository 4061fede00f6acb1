"""Records and arithmetic that every layer shares. Nothing here does I/O."""
