"""How fast a dispatch crosses each kind of link."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import torch

from ..._buffer import Buffer
from ..._functions import dispatch

_REPEATS = 10


def measure_links(buffer: Buffer) -> Iterator[str]:
    """Collective. Every rank sends a full batch to one other, all at once."""
    settings = buffer._exchange.settings
    if settings.ranks == 1:
        yield _measure(buffer, "within the device", settings.rank)
    if settings.node_size > 1:
        position = (settings.position + 1) % settings.node_size
        yield _measure(buffer, "within a node", settings.node * settings.node_size + position)
    if settings.nodes > 1:
        yield _measure(
            buffer, "between nodes", (settings.rank + settings.node_size) % settings.ranks
        )


def _measure(buffer: Buffer, link: str, target: int) -> str:
    settings = buffer._exchange.settings
    x = torch.randn(
        settings.max_tokens, settings.hidden_size, dtype=settings.dtype, device=settings.device
    )
    plan = buffer.plan(torch.full((len(x), 1), target * settings.local_experts, device=x.device))
    dispatch(x, plan)
    buffer.reset_stats()
    for _ in range(_REPEATS):
        dispatch(x, plan)
    # Without the waiting, which would make every rank look as slow as the slowest.
    seconds = buffer.stats().transfer_seconds
    buffer.check()
    speed = _REPEATS * x.nbytes / 1e9 / max(seconds, 1e-9)
    speeds = buffer._exchange.rendezvous.gather(speed, "measuring the links")
    return (
        f"{link}: median {statistics.median(speeds):,.2f} GB/s a rank, staging included; the "
        f"slowest is rank {speeds.index(min(speeds))}, at {min(speeds):,.2f}"
    )
