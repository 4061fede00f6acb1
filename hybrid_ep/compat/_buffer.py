"""`deep_ep.Buffer`."""

from ._low_latency import LowLatencyMode
from ._normal import NormalMode


class Buffer(NormalMode, LowLatencyMode):
    """DeepEP's interface. Arguments that are never read tune kernels that we do not have."""
