"""Planning with torch operations: each rank publishes its expert ids, and reads its node's.

Among several nodes a rank publishes its whole rail's, and the experts are numbered anew: by rank
in the node, then by the token's node, then by local expert. That is all that changes.
"""

from __future__ import annotations

import itertools
import weakref

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.errors import HybridEPError
from .._core.layout import Layout
from .._core.status import Failure, Misrouting
from .._core.tables import Counts, Demand, Request
from .._transport.windows import Windows
from .barrier import CpuBarrier
from .counters import Metered
from .memory import view
from .routes import merge, read_routes, visits
from .tables import Arrivals, CpuTables

_SUMMARY_WORDS = 6  # a `Demand`, and the shape of what is published


class CpuPlanner(Metered):
    def __init__(
        self,
        settings: Settings,
        windows: Windows,
        barrier: CpuBarrier,
        failure: Failure,
        misrouting: Misrouting,
    ) -> None:
        super().__init__(settings, windows)
        self._settings = settings
        self._windows = windows
        self._barrier = barrier
        self._failure = failure
        self._misrouting = misrouting
        self._packed: dict[int, CpuTables] = {}
        self._tickets = itertools.count()
        self._experts_of_rank = settings.nodes * settings.local_experts

    def region_bytes(self, routes: int, rounds: int) -> int:
        return 8 * _SUMMARY_WORDS + 2 * routes

    def new_tables(self, request: Request, layout: Layout) -> CpuTables:
        return CpuTables(request, layout, max(0, request.rows))

    def publish(self, tables: CpuTables, routing: Tensor) -> None:
        layout = tables.layout
        targets, tables.cells, demand = read_routes(routing, self._settings, layout.top_k)
        tables.own_demand = demand
        self.post(tables, targets if layout.holds(*targets.shape) else targets[:0], demand)

    def post(self, tables: CpuTables, targets: Tensor, demand: Demand) -> None:
        tables.targets = targets
        if not self._failure.kind:
            position, summary = self._settings.position, [*demand, *targets.shape]
            self._summary(position, tables.layout).copy_(torch.tensor(summary, device="cpu"))
            self._targets(position, tables.layout, *targets.shape).copy_(targets)

    def count(self, tables: CpuTables) -> Counts:
        settings, layout = self._settings, tables.layout
        if self._failure.kind:
            none = torch.zeros(settings.local_experts, dtype=torch.int64, device="cpu")
            return Counts(none, none.clone(), none.int(), none.any())
        self._counters.calls += 1
        node = range(settings.node_size)
        summaries = [self._summary(source, layout).tolist() for source in node]
        tables.demand = merge([Demand(*summary[:4]) for summary in summaries])
        tables.identity = self._barrier.epoch
        tables.slots_used = self._remote_visits(tables.targets, settings.position).sum(1)
        arrivals = [self._arrivals(source, layout, *summaries[source][4:]) for source in node]
        return self._lay_out_rows(tables, arrivals)

    def demand(self, tables: CpuTables) -> Demand:
        return tables.demand

    def fill(self, tables: CpuTables) -> None:
        """`count` has."""

    def pack(self, tables: CpuTables) -> Tensor:
        """A ticket. The tables are kept for as long as its memory is."""
        ticket = next(self._tickets) % 2**31
        packed = torch.tensor([ticket], dtype=torch.int32, device="cpu")
        self._packed[ticket] = tables
        weakref.finalize(packed.untyped_storage(), self._packed.pop, ticket).atexit = False
        return packed

    def packed_length(self, request: Request, layout: Layout) -> int:
        return 1

    def unpack(self, packed: Tensor, request: Request, layout: Layout) -> CpuTables:
        with torch._C._DisableTorchDispatch():
            tables = self._packed.get(int(packed))
        if tables is None:
            raise HybridEPError(
                "On the CPU, a compiled graph's plan does not survive being copied, as offloading "
                "saved tensors does. Make the plan outside the graph, and keep it."
            )
        return tables

    def _lay_out_rows(self, tables: CpuTables, arrivals: list[Arrivals]) -> Counts:
        request, blocks = tables.request, torch.cat([part.blocks for part in arrivals])
        experts = blocks // self._settings.ranks
        wanted = experts.bincount(minlength=self._settings.local_experts)
        padded = wanted + -wanted % request.pad_multiple
        if request.expert_capacity >= 0:
            starts = torch.arange(len(wanted), device="cpu") * request.expert_capacity
            ends = starts + request.expert_capacity
        else:
            ends = padded.cumsum(0).clamp(max=request.rows if request.is_static else 2**62)
            starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        real, padded = wanted.minimum(ends - starts), padded.minimum(ends - starts)
        tables.split_sizes, tables.num_rows = padded.tolist(), max(request.rows, int(ends[-1]))

        places = blocks.argsort(stable=True).argsort() - (wanted.cumsum(0) - wanted)[experts]
        rows = (starts[experts] + places).where(places < real[experts], -1)
        parts = rows.split([len(part.blocks) for part in arrivals])
        tables.arrivals = [part._replace(rows=r) for part, r in zip(arrivals, parts, strict=True)]
        idle = rows.new_ones(tables.num_rows, dtype=torch.bool).index_fill_(
            0, rows[rows >= 0], False
        )
        tables.idle_rows = tables.zero_rows = idle.nonzero()[:, 0]
        if not request.is_static:
            return Counts(real, padded, ends.int(), None)
        if not request.zero_unused:
            owners = torch.searchsorted(ends[:-1], tables.idle_rows, right=True)
            tables.zero_rows = tables.idle_rows[tables.idle_rows < (starts + padded)[owners]]
        return Counts(real, padded, ends.int(), (real < wanted).any() | self._misrouted(tables))

    def _misrouted(self, tables: CpuTables) -> bool:
        own = tables.own_demand
        if own.bad_rank >= 0:
            self._misrouting.bad_id = own.bad_id
        if own.top_k > tables.layout.top_k:
            self._misrouting.width = own.top_k
        return own.bad_rank >= 0 or own.top_k > tables.layout.top_k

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
