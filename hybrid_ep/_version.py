"""The version, and what was built."""

import importlib.util

__version__ = "0.1.0"


def has_extension() -> bool:
    return importlib.util.find_spec("hybrid_ep._C") is not None


def describe_build() -> str:
    return "CUDA and CPU back ends" if has_extension() else "CPU back end only"
