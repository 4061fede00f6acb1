"""What a plan is asked for, and what it holds on any back end."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .config import Config
from .layout import Layout


class Request(NamedTuple):
    """A call to `plan`, less the routing's values, in integers that a compiled graph can hold."""

    tokens: int
    columns: int
    is_map: int
    pad_multiple: int
    static_rows: int = -1  # -1 for an exact plan
    expert_capacity: int = -1
    zero_unused: int = 0
    reservation: int = 0  # which of the buffer's static layouts a static plan keeps to
    min_replica_rows: int = -1  # -1 unless the plan is balanced

    def is_balanced(self) -> bool:
        """No property, which torch 2.6 cannot trace on a tuple that holds symbols."""
        return self.min_replica_rows >= 0

    def count_blocks(self, config: Config) -> int:
        """Of a rank's rows: one for each of its experts and, if balanced, each spare slot."""
        return config.local_experts + (config.spare_experts if self.is_balanced() else 0)


class Counts(NamedTuple):
    """The tensors that a plan shows. No mover reads them, so their user can do them no harm."""

    tokens_per_expert: Tensor
    padded_tokens_per_expert: Tensor
    expert_offsets: Tensor
    overflowed: Tensor | None  # None for an exact plan
    expert_ids: Tensor | None = None  # only of a balanced plan


class RequiredSize(NamedTuple):
    """What a routing asks of the window, and whether it is valid."""

    tokens: int
    top_k: int
    bad_rank: int  # the lowest rank with an expert id out of range, or -1
    bad_id: int


@dataclass(slots=True)
class Tables:
    """A plan, as the protocol and the back ends see it."""

    request: Request
    layout: Layout
    num_rows: int
    indices: Any  # the back end's index tables, which its movers read
    counts: Counts = field(init=False)  # not of a plan that was unpacked
    split_sizes: list[int] = field(init=False)  # of an exact plan only
    rounds: int = field(init=False)  # between nodes; an exact plan may need fewer than its layout

    def __post_init__(self) -> None:
        self.rounds = self.layout.sizes.rounds.most
