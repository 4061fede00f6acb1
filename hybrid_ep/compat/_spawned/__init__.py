"""`install()` puts this folder on `sys.path`, which is all that a spawned process inherits."""

import sys

from .._install import install


def install_in_place_of(name: str) -> None:
    """An import gives whatever is in `sys.modules` once the module has run."""
    del sys.modules[name]
    install()
