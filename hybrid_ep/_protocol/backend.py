"""The two back ends, which have the same calls.

Each runs a whole plan, dispatch or combine in one of them. Within a node, the ranks meet, and then
one mover makes all the writes and reads, chunk by chunk. Between nodes, it takes a list of steps
from _core/steps.py.

A failure is recorded, not raised. After one, a back end does nothing but fill the caller's results
with NaN, and its counts with zeros.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import torch

from .._core.errors import HybridEPError
from .._cpu.backend import CpuBackend

if TYPE_CHECKING:
    from .._cuda.backend import CudaBackend

Backend: TypeAlias = "CudaBackend | CpuBackend"


def find_backend(device: torch.device) -> type[Backend]:
    if device.type == "cpu":
        return CpuBackend
    try:
        from .._cuda.backend import CudaBackend
    except ImportError as error:
        raise HybridEPError(
            f"The hybrid-ep in {Path(__file__).parents[1]} has no CUDA extension ({error}). Put "
            "CUDA's nvcc on PATH or set CUDA_HOME, then run `pip install .` in the source "
            "folder, with -e if you run Python there. For the CPU back end, pass device='cpu'."
        ) from error
    if torch.cuda.is_current_stream_capturing():
        raise HybridEPError("Build the buffer before capturing a CUDA graph, not during.")
    return CudaBackend
