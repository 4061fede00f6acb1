"""Between nodes: transfers along a rail, and what happens when one does not finish."""

from .rail import Rail

__all__ = ["Rail"]
