"""Layers that share a process group share a buffer."""

from __future__ import annotations

import itertools
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

import hybrid_ep


class _Entry(NamedTuple):
    purpose: tuple[torch.device, int, int | None]
    row_bytes: int
    buffer: hybrid_ep.Buffer
    number: int


# A buffer lives as long as its group, not its layers. Ranks collect garbage at different times, so
# one could otherwise find a buffer that another has to build again, and building is collective.
_BY_GROUP: WeakKeyDictionary[dist.ProcessGroup, list[_Entry]] = WeakKeyDictionary()
_NUMBERS = itertools.count()


def shared_buffer(
    group: dist.ProcessGroup, tokens: Tensor, num_experts: int, top_k: int, num_sms: int | None
) -> hybrid_ep.Buffer:
    """The group's buffer that can carry these tokens. Collective, if it has to be built."""
    purpose = (tokens.device, num_experts, num_sms)
    row_bytes = tokens.shape[1] * tokens.itemsize
    entries = _BY_GROUP.setdefault(group, [])
    for entry in entries:
        if entry.purpose == purpose and entry.row_bytes >= row_bytes:
            return entry.buffer
    buffer = hybrid_ep.Buffer(
        group,
        hidden_size=tokens.shape[1],
        num_experts=num_experts,
        top_k=top_k,
        max_tokens=len(tokens),
        dtype=tokens.dtype,
        device=tokens.device,
        num_sms=num_sms,
    )
    entries.append(_Entry(purpose, row_bytes, buffer, next(_NUMBERS)))
    return buffer


def every_buffer() -> list[tuple[dist.ProcessGroup, hybrid_ep.Buffer]]:
    """In the order of their building, which was collective too."""
    entries = [(entry, group) for group, entries in _BY_GROUP.items() for entry in entries]
    return [(group, entry.buffer) for entry, group in sorted(entries, key=lambda e: e[0].number)]


def suspend() -> None:
    """Gives back the memory of every MoE layer's buffer. Every rank of the model calls it."""
    for _, buffer in every_buffer():
        buffer.suspend()


def resume() -> None:
    """Takes it again, before the model's next forward or backward pass."""
    for _, buffer in every_buffer():
        buffer.resume()
