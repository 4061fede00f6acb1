"""Building a buffer: agreeing on its settings, finding its nodes, and starting its back end."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._core.config import Settings
from .._core.errors import HybridEPError, PeerTimeout, disagreement
from .._cpu import CpuBackend
from .._transport.rendezvous import Rendezvous
from .._transport.topology import Nodes, find_nodes
from .._transport.windows import Windows
from .exchange import Exchange


def construct(group: dist.ProcessGroup | None, settings: Settings) -> tuple[Exchange, Nodes]:
    backend_type = find_backend(settings.device)
    rendezvous = Rendezvous(group, settings.timeout)
    try:
        settings = _agree(settings, rendezvous)
        memory = rendezvous.build(lambda: backend_type.open_memory(settings.device))
        nodes = find_nodes(memory, rendezvous, settings.ranks_per_node)
        settings = replace(settings, nodes=settings.ranks // nodes.size)
        backend = rendezvous.build(
            lambda: backend_type(settings, Windows(memory, nodes.size, fabric=nodes.fabric)),
            undo=lambda backend: backend.windows.release(),
        )
        exchange = Exchange(settings, rendezvous, backend)
    except (ValueError, HybridEPError) as error:
        if not isinstance(error, PeerTimeout):
            rendezvous.linger()
        raise
    rendezvous.linger()
    if nodes.is_slow and settings.rank == 0:
        warnings.warn(f"hybrid-ep will be slow. {nodes.finding}", RuntimeWarning, stacklevel=3)
    return exchange, nodes


def find_backend(device: torch.device) -> Any:
    """The class of the back end for a device."""
    if device.type == "cpu":
        return CpuBackend
    try:
        from .._cuda import CudaBackend
    except ImportError as error:
        raise HybridEPError(
            f"The hybrid-ep in {Path(__file__).parents[1]} has no CUDA extension ({error}). Put "
            "CUDA's nvcc on PATH or set CUDA_HOME, then run `pip install .` in the source "
            "folder, with -e if you run Python there. For the CPU back end, pass device='cpu'."
        ) from error
    if torch.cuda.is_current_stream_capturing():
        raise HybridEPError("Build the buffer before capturing a CUDA graph, not during.")
    return CudaBackend


def _agree(settings: Settings, rendezvous: Rendezvous) -> Settings:
    """Collective. Raises on every rank or on none."""
    equal = {
        "hidden_size": settings.hidden_size,
        "num_experts": settings.num_experts,
        "dtype": str(settings.dtype),
        "device": settings.device.type,
        "ranks_per_node": settings.ranks_per_node,
    }
    largest = {"top_k": settings.top_k, "max_tokens": settings.max_tokens}
    group = rendezvous.gather(equal | largest, "Buffer()")
    for name in equal:
        if found := disagreement(theirs[name] for theirs in group):
            raise ValueError(f"{name} must be the same on every rank, but is {found}.")
    if settings.num_experts % settings.ranks:
        raise ValueError(
            f"num_experts ({settings.num_experts}) must be a multiple of the group's size "
            f"({settings.ranks})."
        )
    return replace(settings, **{name: max(theirs[name] for theirs in group) for name in largest})
