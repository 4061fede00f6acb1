"""DeepEP's interface on top of hybrid-ep. Importing this changes nothing; `install()` does."""

from ._install import install

__all__ = ["install"]
