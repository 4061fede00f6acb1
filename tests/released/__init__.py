"""Programs that were written for a release, and must run unchanged on every later one."""
