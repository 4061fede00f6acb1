"""A buffer's settings, once the group has agreed on them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from .dtypes import FLOAT_TYPES


@dataclass(frozen=True)
class Settings:
    rank: int
    ranks: int
    hidden_size: int
    num_experts: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    device: torch.device
    num_sms: int | None = None
    ranks_per_node: int | None = None
    timeout: float = 600.0
    nodes: int = 1  # each is a run of `node_size` adjacent ranks
    row_types: tuple[torch.dtype, ...] = field(init=False)
    row_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        # Every call checks its rows against these, and a device's type is slow to read.
        object.__setattr__(self, "row_types", row_types(self.device))
        object.__setattr__(self, "row_bytes", self.hidden_size * self.dtype.itemsize)

    @property
    def node_size(self) -> int:
        return self.ranks // self.nodes

    @property
    def node(self) -> int:
        return self.rank // self.node_size

    @property
    def position(self) -> int:
        """In its node. The ranks with one position are a rail."""
        return self.rank % self.node_size

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.ranks


def row_types(device: torch.device) -> tuple[torch.dtype, ...]:
    return FLOAT_TYPES if device.type == "cpu" else FLOAT_TYPES[:3]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
