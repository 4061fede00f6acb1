"""Planning with torch operations: each rank publishes its expert ids, and reads its node's.

Among several nodes a rank publishes its whole rail's, and the experts are numbered anew: by rank
in the node, then by the token's node, then by local expert. That is all that changes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._backend import Demand, Tables
from .._failure import Failure
from .._layout import Layout, round_up
from .._settings import Settings
from .._window import Windows
from .barrier import CpuBarrier
from .memory import view
from .routes import merge, read_routes, visits

if TYPE_CHECKING:
    from .rail_planner import Departures

_SUMMARY_WORDS = 6  # a `Demand`, and the shape of what is published


@dataclass(slots=True)
class Arrivals:
    """The routes from one rank of the node to this one, in the order that it published them."""

    tokens: Tensor
    columns: Tensor
    slots: Tensor  # at the source; the same for all of a token's routes
    blocks: Tensor  # local expert * ranks + the token's own rank: the order of the rows
    rows: Tensor

    def between(self, first: int, end: int, slots_per_token: int) -> Arrivals:
        """Those of these tokens, which are then counted from the first."""
        part = slice(*torch.searchsorted(self.tokens, self.tokens.new_tensor([first, end])))
        tokens, slots = self.tokens[part] - first, self.slots[part] - first * slots_per_token
        return Arrivals(tokens, self.columns[part], slots, self.blocks[part], self.rows[part])


@dataclass(slots=True)
class CpuTables(Tables):
    cells: Tensor  # [tokens, width]: each route's element of the routing, or -1
    targets: Tensor  # what this rank published
    identity: int = 0
    demand: Demand = field(default=Demand(0, 0, -1, 0))
    arrivals: list[Arrivals] = field(default_factory=list)  # by position in the node
    padding: Tensor = field(init=False)  # rows
    slots_used: Tensor = field(init=False)  # by each published token
    departures: Departures = field(init=False)  # among several nodes
    received: Tensor = field(init=False)  # likewise; [rounds, nodes]


class CpuPlanner:
    def __init__(
        self, settings: Settings, windows: Windows, barrier: CpuBarrier, failure: Failure
    ) -> None:
        self._settings = settings
        self._windows = windows
        self._barrier = barrier
        self._failure = failure
        self._experts_of_rank = settings.nodes * settings.local_experts

    def region_bytes(self, routes: int, rounds: int) -> int:
        return 8 * _SUMMARY_WORDS + 2 * routes

    def publish(self, routing: Tensor, layout: Layout) -> CpuTables:
        targets, cells, demand = read_routes(routing, self._settings)
        fits = layout.holds(demand.tokens, demand.top_k)
        return self.post(targets if fits else targets[:0], demand, layout, routing.shape, cells)

    def post(
        self, targets: Tensor, demand: Demand, layout: Layout, shape: torch.Size, cells: Tensor
    ) -> CpuTables:
        if not self._failure.kind:
            position, summary = self._settings.position, [*demand, *targets.shape]
            self._summary(position, layout).copy_(torch.tensor(summary, device="cpu"))
            self._targets(position, layout, *targets.shape).copy_(targets)
        counts = torch.zeros(self._settings.local_experts, dtype=torch.int64, device="cpu")
        return CpuTables(layout, shape, counts, counts, counts, [], 0, cells, targets)

    def count(self, tables: CpuTables, pad_multiple: int) -> None:
        if self._failure.kind:
            return
        node, layout = range(self._settings.node_size), tables.layout
        summaries = [self._summary(source, layout).tolist() for source in node]
        tables.demand = merge([Demand(*summary[:4]) for summary in summaries])
        tables.identity = self._barrier.epoch
        tables.arrivals = [
            self._arrivals(source, layout, *summaries[source][4:]) for source in node
        ]

        experts = (
            torch.cat([arrivals.blocks for arrivals in tables.arrivals]) // self._settings.ranks
        )
        real = experts.bincount(minlength=self._settings.local_experts)
        tables.split_sizes = [round_up(count, pad_multiple) for count in real.tolist()]
        tables.num_rows = sum(tables.split_sizes)
        tables.tokens_per_expert = real
        tables.padded_tokens_per_expert = real.new_tensor(tables.split_sizes)
        tables.expert_offsets = tables.padded_tokens_per_expert.cumsum(0).int()

    def demand(self, tables: CpuTables) -> Demand:
        return tables.demand

    def fill(self, tables: CpuTables) -> None:
        blocks = torch.cat([arrivals.blocks for arrivals in tables.arrivals])
        padding = tables.padded_tokens_per_expert - tables.tokens_per_expert
        unpadded_rows = blocks.argsort(stable=True).argsort()
        rows = unpadded_rows + (padding.cumsum(0) - padding)[blocks // self._settings.ranks]
        parts = rows.split([len(arrivals.blocks) for arrivals in tables.arrivals])
        for arrivals, part in zip(tables.arrivals, parts, strict=True):
            arrivals.rows = part
        unused = rows.new_ones(tables.num_rows, dtype=torch.bool).index_fill_(0, rows, False)
        tables.padding = unused.nonzero()[:, 0]
        tables.slots_used = self._remote_visits(tables.targets, self._settings.position).sum(1)

    def _arrivals(self, source: int, layout: Layout, tokens: int, width: int) -> Arrivals:
        settings = self._settings
        targets = self._targets(source, layout, tokens, width).long()
        token, column = (targets // self._experts_of_rank == settings.position).nonzero(
            as_tuple=True
        )
        # A token's slots go to the other ranks that it visits, in their order.
        slot = self._remote_visits(targets, source)[:, : settings.position].sum(1)[token]
        experts = targets[token, column] % self._experts_of_rank
        home = experts // settings.local_experts * settings.node_size + source
        blocks = experts % settings.local_experts * settings.ranks + home
        return Arrivals(token, column, token * layout.slots_per_token + slot, blocks, token[:0])

    def _remote_visits(self, targets: Tensor, source: int) -> Tensor:
        """[tokens, ranks of the node]: whether the token goes there, the source itself aside."""
        result = visits(targets // self._experts_of_rank, self._settings.node_size)
        result[:, source] = False
        return result

    def _summary(self, position: int, layout: Layout) -> Tensor:
        address = self._windows.address(position, layout.planning_offset)
        return view(address, torch.int64, _SUMMARY_WORDS)

    def _targets(self, position: int, layout: Layout, *shape: int) -> Tensor:
        address = self._windows.address(position, layout.planning_offset + 8 * _SUMMARY_WORDS)
        return view(address, torch.int16, *shape)
