"""A plan's index tables, as tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.tables import RequiredSize

_NOTHING = RequiredSize(0, 0, -1, 0)


class Arrivals(NamedTuple):
    """The routes from one rank of the node to this one, in the order that it published them."""

    tokens: Tensor
    columns: Tensor
    slots: Tensor  # at the sender; the same for all of a token's routes
    blocks: Tensor  # local expert * ranks + the token's own rank: the order of the rows
    rows: Tensor  # -1 if dropped

    def between(self, first: int, end: int, slots_per_token: int) -> Arrivals:
        """Those of these tokens, which are then counted from the first."""
        part = slice(*torch.searchsorted(self.tokens, self.tokens.new_tensor([first, end])))
        tokens, slots = self.tokens[part] - first, self.slots[part] - first * slots_per_token
        return Arrivals(tokens, self.columns[part], slots, self.blocks[part], self.rows[part])

    def kept(self) -> Arrivals:
        kept = self.rows >= 0
        return self if kept.all() else Arrivals(*(part[kept] for part in self))


class Departures(NamedTuple):
    """This rank's tokens, padded with unrouted ones to [rounds, round_tokens]."""

    routing_indices: Tensor  # [..., top_k]
    nodes: Tensor  # [..., top_k]: each route's node, or -1
    goes_to: Tensor  # [..., nodes]: whether the token does


@dataclass(slots=True)
class CpuIndices:
    identity: int = 0
    own_required: RequiredSize = _NOTHING
    routing_indices: Tensor = field(init=False)  # [tokens, top_k], as in `Routes`
    targets: Tensor = field(init=False)  # what this rank published
    arrivals: list[Arrivals] = field(default_factory=list)  # by local rank
    idle_rows: Tensor = field(init=False)  # padding, and unused ones
    zero_rows: Tensor = field(init=False)
    slots_used: Tensor = field(init=False)  # by each published token
    departures: Departures = field(init=False)  # among several nodes
    received: Tensor = field(init=False)  # likewise; [rounds, nodes]
