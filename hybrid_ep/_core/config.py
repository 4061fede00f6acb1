"""A buffer's configuration, once the group has agreed on it."""

from dataclasses import dataclass, field

import torch

from .dtypes import row_types
from .members import Members

# What can carry rows between nodes, on each kind of device. The first is the default.
TRANSPORTS = {"cuda": ("nccl", "gin"), "cpu": ("gloo",)}


def choose_transport(transport: object, device: torch.device) -> str:
    """Any is accepted on any device, since one node uses none."""
    if transport is None:
        return TRANSPORTS[device.type][0]
    if not isinstance(transport, str):
        raise TypeError(f"transport must be a string or None, not {transport!r}.")
    if not any(transport in names for names in TRANSPORTS.values()):
        raise ValueError(f'transport must be None, "nccl", "gin" or "gloo", not "{transport}".')
    return transport


@dataclass(frozen=True)
class Config:
    """`top_k` and `max_tokens` are the constructor's; a `Layout` has the present ones."""

    rank: int
    ranks: int
    hidden_size: int
    num_experts: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    device: torch.device
    num_sms: int | None = None
    ranks_per_node: int | None = None  # as asked for
    timeout: float = 600.0
    transport: str = ""  # between nodes
    spare_experts: int = 0
    nodes: int = 1  # each is a run of `local_ranks` adjacent ranks
    ranks_on_gpu: int = 1  # more than this one only in tests, and in the benchmark
    members: Members = field(default_factory=Members)
    row_types: tuple[torch.dtype, ...] = field(init=False)
    row_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        # Every call checks its rows against these, and a device's type is slow to read.
        object.__setattr__(self, "row_types", row_types(self.device))
        object.__setattr__(self, "row_bytes", self.hidden_size * self.dtype.itemsize)

    @property
    def name(self) -> str:
        """This rank, in a message."""
        return self.members.name(self.rank)

    @property
    def local_ranks(self) -> int:
        """The ranks in a node, as found."""
        return self.ranks // self.nodes

    @property
    def node(self) -> int:
        return self.rank // self.local_ranks

    @property
    def local_rank(self) -> int:
        """The ranks that have the same local rank form a rail."""
        return self.rank % self.local_ranks

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.ranks
