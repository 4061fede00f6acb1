"""Dispatch and combine for mixture-of-experts training, fused with permute and padding."""

from ._buffer import Buffer, buffers
from ._core.errors import HybridEPError, PeerTimeout, RankMismatch, RoutingError
from ._functions import combine, combine_with_probs, dispatch, dispatch_quantized
from ._plan import Plan
from ._replicas import replicate, return_gradients
from ._stats import Report, Stats
from ._version import __version__

# isort: split
from . import compat  # last, because it imports the names above

__all__ = [
    "Buffer",
    "HybridEPError",
    "PeerTimeout",
    "Plan",
    "RankMismatch",
    "Report",
    "RoutingError",
    "Stats",
    "__version__",
    "buffers",
    "combine",
    "combine_with_probs",
    "compat",
    "dispatch",
    "dispatch_quantized",
    "replicate",
    "return_gradients",
]
