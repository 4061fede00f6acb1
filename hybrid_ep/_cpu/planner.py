"""Planning with torch operations: each rank publishes its expert ids, and reads everyone's."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._backend import Demand, Tables
from .._failure import Failure
from .._layout import Layout, round_up
from .._settings import Settings
from .._window import Windows
from .barrier import CpuBarrier
from .memory import view

# Tokens and routes a token that the rank wants, the same as published, a bad id's flag and value.
_SUMMARY_WORDS = 6


@dataclass(slots=True)
class Arrivals:
    """The routes from one source to this rank, in the source's order."""

    routes: Tensor  # token * width + column, at the source
    tokens: Tensor
    slots: Tensor  # at the source; the same for all of a token's routes
    experts: Tensor  # local
    rows: Tensor = field(init=False)


@dataclass(slots=True)
class CpuTables(Tables):
    cells: Tensor  # for each route, its element of the routing, or -1
    targets: Tensor  # [tokens, width]: each route's expert, or -1
    identity: int = 0
    arrivals: list[Arrivals] = field(default_factory=list)  # by source
    slots_used: Tensor = field(init=False)  # by each token
    demand: Demand = field(default=Demand(0, 0, -1, 0))


class CpuPlanner:
    def __init__(
        self, settings: Settings, windows: Windows, barrier: CpuBarrier, failure: Failure
    ) -> None:
        self._settings = settings
        self._windows = windows
        self._barrier = barrier
        self._failure = failure

    def region_bytes(self, routes: int) -> int:
        return 8 * _SUMMARY_WORDS + 2 * routes

    def publish(self, routing: Tensor, layout: Layout) -> CpuTables:
        tokens, columns = routing.shape
        cells = torch.arange(routing.numel(), device="cpu").view(tokens, columns)
        if routing.dtype is torch.bool:
            width = int(routing.sum(1).max()) if tokens else 0
            chosen = (~routing).to(torch.uint8).argsort(dim=1, stable=True)[:, :width]
            targets, cells = chosen.where(routing.gather(1, chosen), -1), cells.gather(1, chosen)
        else:
            width, targets = columns, routing.long()
        wrong = (targets < -1) | (targets >= self._settings.num_experts)
        bad_ids = targets[wrong][:1].tolist()
        targets = targets.masked_fill(wrong, -1)
        if not self._failure.kind:
            fits = layout.holds(tokens, width)
            shape = (tokens, width) if fits else (0, 0)
            summary = [tokens, width, *shape, len(bad_ids), sum(bad_ids)]
            self._summary(self._settings.rank, layout).copy_(torch.tensor(summary, device="cpu"))
            if fits:
                self._targets(self._settings.rank, layout, *shape).copy_(targets)
        counts = torch.zeros(self._settings.local_experts, dtype=torch.int64, device="cpu")
        cells = cells.where(targets >= 0, -1).reshape(-1)
        return CpuTables(layout, routing.shape, counts, counts, counts, [], 0, cells, targets)

    def count(self, tables: CpuTables, pad_multiple: int) -> None:
        if self._failure.kind:
            return
        ranks, layout = range(self._settings.ranks), tables.layout
        summaries = [self._summary(rank, layout).tolist() for rank in ranks]
        bad = [(rank, summary[5]) for rank, summary in enumerate(summaries) if summary[4]]
        tokens, top_k = (max(summary[word] for summary in summaries) for word in (0, 1))
        tables.demand = Demand(tokens, top_k, *(bad[0] if bad else (-1, 0)))
        tables.identity = self._barrier.epoch
        tables.arrivals = [self._arrivals(rank, layout, *summaries[rank][2:4]) for rank in ranks]

        experts = torch.cat([arrivals.experts for arrivals in tables.arrivals])
        real = experts.bincount(minlength=self._settings.local_experts)
        tables.split_sizes = [round_up(count, pad_multiple) for count in real.tolist()]
        tables.num_rows = sum(tables.split_sizes)
        tables.tokens_per_expert = real
        tables.padded_tokens_per_expert = real.new_tensor(tables.split_sizes)
        tables.expert_offsets = tables.padded_tokens_per_expert.cumsum(0).int()

    def demand(self, tables: CpuTables) -> Demand:
        return tables.demand

    def fill(self, tables: CpuTables) -> None:
        experts = torch.cat([arrivals.experts for arrivals in tables.arrivals])
        padding = tables.padded_tokens_per_expert - tables.tokens_per_expert
        unpadded_rows = experts.argsort(stable=True).argsort()
        rows = unpadded_rows + (padding.cumsum(0) - padding)[experts]
        parts = rows.split([len(arrivals.experts) for arrivals in tables.arrivals])
        for arrivals, part in zip(tables.arrivals, parts, strict=True):
            arrivals.rows = part
        tables.slots_used = self._remote_visits(tables.targets, self._settings.rank).sum(1)

    def _arrivals(self, source: int, layout: Layout, tokens: int, width: int) -> Arrivals:
        rank, local_experts = self._settings.rank, self._settings.local_experts
        targets = self._targets(source, layout, tokens, width).long()
        token, column = (targets // local_experts == rank).nonzero(as_tuple=True)
        # A token's slots go to the other ranks that it visits, in their order.
        slot = self._remote_visits(targets, source)[:, :rank].sum(1)[token]
        slots = token * layout.slots_per_token + slot
        experts = targets[token, column] - rank * local_experts
        return Arrivals(token * width + column, token, slots, experts)

    def _remote_visits(self, targets: Tensor, source: int) -> Tensor:
        """[tokens, ranks]: whether the token goes to that rank, the source itself aside."""
        visits = targets.new_zeros((len(targets), 1 + self._settings.ranks), dtype=torch.bool)
        visits = visits.scatter_(1, 1 + targets // self._settings.local_experts, True)[:, 1:]
        visits[:, source] = False
        return visits

    def _summary(self, rank: int, layout: Layout) -> Tensor:
        address = self._windows.address(rank, layout.planning_offset)
        return view(address, torch.int64, _SUMMARY_WORDS)

    def _targets(self, rank: int, layout: Layout, tokens: int, width: int) -> Tensor:
        address = self._windows.address(rank, layout.planning_offset + 8 * _SUMMARY_WORDS)
        return view(address, torch.int16, tokens, width)
