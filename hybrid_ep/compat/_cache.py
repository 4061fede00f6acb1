"""Our buffers behind one of DeepEP's, which learns its sizes only from the calls that it gets."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._buffer import Buffer
from .._core.config import is_capturing
from .._core.errors import HybridEPError
from .._functions import dispatch_quantized
from .._plan import Plan

_NODE_SIZE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"


class Room(NamedTuple):
    row_bytes: int
    tokens: int
    top_k: int

    def holds(self, other: Room) -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Member:
    """A buffer, with what its group agreed on."""

    def __init__(self, buffer: Buffer) -> None:
        settings = buffer._exchange.settings
        self.buffer = buffer
        self.room = Room(settings.row_bytes, settings.max_tokens, settings.top_k)
        self.ranks, self.node_size = settings.ranks, settings.node_size
        self._device = settings.device

    @functools.cached_property
    def _everyone(self) -> Plan:
        # A token for each rank. One token for all of them would grow the buffer's top_k.
        return self.buffer.plan(torch.arange(self.ranks, device=self._device)[:, None])

    def gather(self, values: Tensor) -> Tensor:
        """A row of int32 from each rank, where each is one expert. Only the first call waits."""
        copies = values.repeat(self.ranks, 1)
        # As scales, which may be of any width.
        return dispatch_quantized(copies[:, :1], self._everyone, scales=copies)[1]


class Pool:
    """Building is collective, so every choice here rests on sizes that DeepEP has ranks share.

    A buffer that is replaced lives on for as long as a handle or a graph may need it.
    """

    def __init__(self, group: dist.ProcessGroup | None, ranks_per_node: int | None = None) -> None:
        self._group = group
        self._ranks_per_node = _node_size_from_environment() or ranks_per_node
        self._exact: dict[tuple[torch.device, int], Member] = {}
        self._static: dict[tuple[torch.device, int], Member] = {}
        self._captured: set[Member] = set()
        self._closed = False

    def exact(self, device: torch.device, experts: int, need: Room, num_sms: int | None) -> Member:
        """Exact plans grow it in all but its rows."""
        member = self._exact.get((device, experts))
        if member is None or member.room.row_bytes < need.row_bytes:
            member = self._exact[device, experts] = self._build(device, experts, need, num_sms)
        return member

    def static(
        self,
        device: torch.device,
        experts: int,
        need: Room,
        num_sms: int | None,
        ample: Room | None = None,
    ) -> Member:
        """If one has to be built, it has at least `ample` room.

        It is not the exact plans', so that all ranks build the first together, however few tokens
        some have, and so that its `top_k` does not slow those.
        """
        key, capturing = (device, experts), is_capturing(device)
        member = self._static.get(key)
        if member is None and capturing:
            member = self._exact.get(key)
        if member is None or not member.room.holds(need):
            rooms = [need, ample or need]
            if member is not None:
                old = member.room
                # With room to spare, so that counts which creep upwards do not build one each step.
                spare = old.tokens // 8 if need.tokens > old.tokens else 0
                rooms.append(old._replace(tokens=old.tokens + spare))
            member = self._build(device, experts, Room(*map(max, *rooms)), num_sms)
        self._static[key] = member
        if capturing:
            self._captured.add(member)
        return member

    def close(self) -> None:
        self._closed = True
        for member in {*self._exact.values(), *self._static.values(), *self._captured}:
            member.buffer.close()
        self._exact, self._static, self._captured = {}, {}, set()

    def _build(self, device: torch.device, experts: int, room: Room, num_sms: int | None) -> Member:
        if self._closed:
            raise HybridEPError("This buffer has been destroyed.")
        if is_capturing(device):
            raise HybridEPError(
                "This call has to allocate a buffer, which cannot be done while a CUDA graph is "
                "being captured. Make the same call once before the capture, on every rank."
            )
        buffer = Buffer(
            self._group,
            hidden_size=max(2, -(-room.row_bytes // 2)),
            num_experts=experts,
            top_k=max(1, room.top_k),
            max_tokens=max(1, room.tokens),
            dtype=torch.bfloat16,
            device=device,
            num_sms=num_sms,
            ranks_per_node=self._ranks_per_node,
        )
        return Member(buffer)


def row_bytes(x: Tensor) -> int:
    """Quantised tokens come back as bf16."""
    return x.shape[1] * max(2, x.itemsize)


def likely_device(group: dist.ProcessGroup | None) -> torch.device:
    """For a buffer that is built before it has seen a tensor. A wrong guess costs only memory."""
    if torch.cuda.is_initialized() or (group is not None and dist.get_backend(group) == "nccl"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _node_size_from_environment() -> int | None:
    if not (text := os.environ.get(_NODE_SIZE)):
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{_NODE_SIZE} must be a positive integer, not {text!r}.")
    return int(text)
