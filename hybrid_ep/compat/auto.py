"""Importing this calls `install()`, for frameworks whose workers import modules by name."""

from . import install

install()
