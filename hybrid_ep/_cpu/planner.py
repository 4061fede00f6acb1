"""Planning with torch operations: each rank publishes its expert ids, and reads its node's.

Among several nodes a rank publishes its whole rail's, and the experts are numbered anew: by rank
in the node, then by the token's node, then by local expert. That is all that changes.
"""

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import Layout
from .._core.status import Misrouting, Status
from .._core.tables import Counts, RequiredSize, Tables
from .._transport.windows import Windows
from .balance import balance, list_experts
from .layout import SUMMARY_WORDS, Header
from .memory import view
from .routes import destinations, merge, read_routes
from .tables import Arrivals, CpuIndices


class CpuPlanner:
    def __init__(
        self, config: Config, windows: Windows, status: Status, misrouting: Misrouting
    ) -> None:
        self._config = config
        self._windows = windows
        self._header = Header.from_address(windows.address(config.local_rank))
        self._status = status
        self._misrouting = misrouting

    def publish(self, tables: Tables, routing: Tensor) -> None:
        """Puts this rank's routes in its window or, if they do not fit, only their size."""
        sizes, indices = tables.layout.sizes, tables.indices
        targets, indices.routing_indices, required = read_routes(routing, self._config, sizes.top_k)
        indices.own_required = required
        self.post(tables, targets if sizes.holds(*targets.shape) else targets[:0], required)

    def post(self, tables: Tables, targets: Tensor, required: RequiredSize) -> None:
        own, layout = self._config.local_rank, tables.layout
        if not self._status.failure:
            self._summary(own, layout).copy_(
                torch.tensor([*required, *targets.shape], device="cpu")
            )
            self._targets(own, layout, *targets.shape).copy_(targets)

    def count(self, tables: Tables) -> RequiredSize:
        """Reads what the node has published, and lays out this rank's rows."""
        config, layout, indices = self._config, tables.layout, tables.indices
        request, blocks = tables.request, tables.request.count_blocks(config)
        if self._status.failure:
            none = torch.zeros(blocks, dtype=torch.int64, device="cpu")
            ids = list_experts(config, []) if request.is_balanced() else None
            tables.counts = Counts(none, none.clone(), none.int(), none.any(), ids)
            return RequiredSize(0, 0, -1, 0)
        self._header.count_call()
        indices.identity = self._header.epoch
        summaries = [self._summary(sender, layout).tolist() for sender in range(config.local_ranks)]
        indices.batch_sizes = [summary[4] for summary in summaries]
        published = [self._targets(n, layout, *each[4:]).long() for n, each in enumerate(summaries)]
        if request.is_balanced():
            balanced = balance(config, published, request.min_replica_rows)
            published, indices.replicas, indices.routed_rows = balanced
        own = config.local_rank
        indices.slots_used = self._remote_destinations(published[own], own, blocks).sum(1)
        arrivals = [self._arrivals(n, layout, each, blocks) for n, each in enumerate(published)]
        tables.counts = self._lay_out_rows(tables, indices, arrivals)
        if request.is_balanced():
            ids = list_experts(config, indices.replicas)
            tables.counts = tables.counts._replace(expert_ids=ids)
        return merge([RequiredSize(*summary[:4]) for summary in summaries])

    def _lay_out_rows(
        self, tables: Tables, indices: CpuIndices, arrivals: list[Arrivals]
    ) -> Counts:
        request, blocks = tables.request, torch.cat([part.blocks for part in arrivals])
        is_static = request.static_rows >= 0
        experts = blocks // self._config.ranks
        wanted = experts.bincount(minlength=request.count_blocks(self._config))
        padded = wanted + -wanted % request.pad_multiple
        if request.expert_capacity >= 0:
            starts = torch.arange(len(wanted), device="cpu") * request.expert_capacity
            ends = starts + request.expert_capacity
        else:
            ends = padded.cumsum(0).clamp(max=request.static_rows if is_static else 2**62)
            starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        real, padded = wanted.minimum(ends - starts), padded.minimum(ends - starts)
        tables.split_sizes, tables.num_rows = (
            padded.tolist(),
            max(request.static_rows, int(ends[-1])),
        )

        places = blocks.argsort(stable=True).argsort() - (wanted.cumsum(0) - wanted)[experts]
        rows = (starts[experts] + places).where(places < real[experts], -1)
        parts = rows.split([len(part.blocks) for part in arrivals])
        indices.arrivals = [part._replace(rows=r) for part, r in zip(arrivals, parts, strict=True)]
        idle = rows.new_ones(tables.num_rows, dtype=torch.bool).index_fill_(
            0, rows[rows >= 0], False
        )
        indices.idle_rows = indices.zero_rows = idle.nonzero()[:, 0]
        if not is_static:
            return Counts(real, padded, ends.int(), None)
        self._header.counters.rows_dropped += int((wanted - real).sum())
        if not request.zero_unused:
            owners = torch.searchsorted(ends[:-1], indices.idle_rows, right=True)
            indices.zero_rows = indices.idle_rows[indices.idle_rows < (starts + padded)[owners]]
        return Counts(real, padded, ends.int(), (real < wanted).any() | self._misrouted(tables))

    def _misrouted(self, tables: Tables) -> bool:
        own: RequiredSize = tables.indices.own_required
        if own.bad_rank >= 0:
            self._misrouting.bad_id = own.bad_id
        if own.top_k > tables.layout.sizes.top_k:
            self._misrouting.top_k = own.top_k
        return own.bad_rank >= 0 or own.top_k > tables.layout.sizes.top_k

    def _arrivals(self, sender: int, layout: Layout, targets: Tensor, blocks: int) -> Arrivals:
        config, of_rank = self._config, self._config.nodes * blocks
        token, column = (targets // of_rank == config.local_rank).nonzero(as_tuple=True)
        # A token's slots go to the other ranks that it goes to, in their order.
        earlier = self._remote_destinations(targets, sender, blocks)[:, : config.local_rank]
        slots = token * layout.sizes.slots_per_token + earlier.sum(1)[token]
        experts = targets[token, column] % of_rank
        home = experts // blocks * config.local_ranks + sender
        return Arrivals(token, column, slots, experts % blocks * config.ranks + home, token[:0])

    def _remote_destinations(self, targets: Tensor, sender: int, blocks: int) -> Tensor:
        """[tokens, ranks of the node]: whether the token goes there, the sender itself aside."""
        result = destinations(targets // (self._config.nodes * blocks), self._config.local_ranks)
        result[:, sender] = False
        return result

    def _summary(self, local_rank: int, layout: Layout) -> Tensor:
        address = self._windows.address(local_rank, layout.offsets.planning)
        return view(address, torch.int64, SUMMARY_WORDS)

    def _targets(self, local_rank: int, layout: Layout, *shape: int) -> Tensor:
        address = self._windows.address(local_rank, layout.offsets.planning + 8 * SUMMARY_WORDS)
        return view(address, torch.int16, *shape)
