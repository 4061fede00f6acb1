"""Importing this calls `install()`: for Ray workers, and trainers that import a list of modules."""

from ._install import install

install()
