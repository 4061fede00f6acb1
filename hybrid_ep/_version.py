"""The version, and what was built."""

import importlib.util

__version__ = "0.1.0"


def describe_build() -> str:
    built = importlib.util.find_spec("hybrid_ep._C") is not None
    return "CUDA and CPU back ends" if built else "CPU back end only"
