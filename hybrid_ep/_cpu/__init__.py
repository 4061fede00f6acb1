"""The CPU back end: the same protocol over shared memory, for tests and debugging."""
