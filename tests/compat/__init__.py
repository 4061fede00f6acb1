"""The DeepEP interface."""
