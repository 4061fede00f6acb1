"""Balanced plans, and the replicas that they need."""
