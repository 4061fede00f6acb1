"""A plan's index tables, as tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.tables import RequiredSize
from .balance import Replica

_NOTHING = RequiredSize(0, 0, -1, 0)


class Arrivals(NamedTuple):
    """The routes from one rank of the node to this one, in the order that it published them."""

    tokens: Tensor
    columns: Tensor
    slots: Tensor  # at the sender; the same for all of a token's routes
    blocks: Tensor  # local expert * ranks + the token's own rank: the order of the rows
    rows: Tensor  # -1 if dropped

    def of_tokens(self, tokens: slice) -> Arrivals:
        ends = torch.searchsorted(self.tokens, self.tokens.new_tensor([tokens.start, tokens.stop]))
        return Arrivals(*(part[ends[0] : ends[1]] for part in self))

    def counted_from(self, token: int, slots_per_token: int) -> Arrivals:
        return self._replace(tokens=self.tokens - token, slots=self.slots - token * slots_per_token)

    def kept(self) -> Arrivals:
        kept = self.rows >= 0
        return self if kept.all() else Arrivals(*(part[kept] for part in self))


class Departures(NamedTuple):
    """This rank's tokens, padded with unrouted ones to [rounds, round_tokens]."""

    routing_indices: Tensor  # [..., top_k]
    nodes: Tensor  # [..., top_k]: each route's node, or -1
    goes_to: Tensor  # [..., nodes]: whether the token does


class Round(NamedTuple):
    """One of a plan's rounds, as dispatch sees it. Combine moves the same rows the other way."""

    number: int
    last: bool
    first_token: int  # of this rank
    tokens: int
    own: int  # tokens that this rank forwards to its own node; first in the receive buffer
    forwarded: int  # those and all that it receives
    sent: list[int]  # tokens to each node; none to its own
    received: list[int]
    pitch: int  # bytes from one token to the next


@dataclass(slots=True)
class CpuIndices:
    identity: int = 0
    own_required: RequiredSize = _NOTHING
    routing_indices: Tensor = field(init=False)  # [tokens, top_k], as in `Routes`
    arrivals: list[Arrivals] = field(default_factory=list)  # by local rank
    batch_sizes: list[int] = field(default_factory=list)  # the tokens that each has published
    idle_rows: Tensor = field(init=False)  # padding, and unused ones
    zero_rows: Tensor = field(init=False)
    slots_used: Tensor = field(init=False)  # by each published token
    replicas: list[Replica] = field(default_factory=list)  # the whole node's
    routed_rows: int | None = None  # of a balanced plan: for this rank's own experts
    departures: Departures = field(init=False)  # among several nodes
    metadata: tuple[Tensor, Tensor] = field(init=False)  # likewise; sent and received
    received: Tensor = field(init=False)  # likewise; [rounds, nodes]
