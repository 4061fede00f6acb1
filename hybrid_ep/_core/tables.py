"""What a plan is asked for, and what it holds on any back end."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .layout import Banks, Layout
from .rounds import Round


class Request(NamedTuple):
    """A call to `plan`, less the routing's values, in integers that a compiled graph can hold."""

    tokens: int
    columns: int
    is_map: int
    pad_multiple: int
    rows: int = -1  # of a static plan
    expert_capacity: int = -1
    zero_unused: int = 0

    @property
    def is_static(self) -> bool:
        return self.rows >= 0

    @property
    def routing_shape(self) -> tuple[int, int]:
        return self.tokens, self.columns


class Counts(NamedTuple):
    """The tensors that a plan shows. No mover reads them, so their user can do them no harm."""

    tokens_per_expert: Tensor
    padded_tokens_per_expert: Tensor
    expert_offsets: Tensor
    overflowed: Tensor | None  # None for an exact plan


class Demand(NamedTuple):
    """What a routing asks for."""

    tokens: int
    top_k: int
    bad_rank: int  # the lowest rank with an expert id out of range, or -1
    bad_id: int


@dataclass(slots=True)
class Tables:
    """Each back end adds the index tables that its movers read."""

    request: Request
    layout: Layout
    num_rows: int
    split_sizes: list[int] = field(init=False)  # of an exact plan only
    rounds: list[Round] = field(init=False)  # among several nodes only

    @property
    def banks(self) -> Banks:
        assert self.layout.banks is not None
        return self.layout.banks
