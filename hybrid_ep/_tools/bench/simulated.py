"""What the tools need from below the public interface: above all, a group played by one process.

The real planner and movers run, one rank after another, and wait for nobody. So each operation runs
twice, and the second reads what the first has written. It shows what the SMs can do with a group's
work, and nothing about the links between GPUs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import Buffer, Plan
from ..._arguments import integer
from ..._core.config import Config
from ..._core.layout import lay_out, round_up
from ..._core.limits import MAX_EXPERTS, MAX_LOCAL_RANKS, MAX_PAD_MULTIPLE
from ..._core.payload import Payload, Reduction, list_replications
from ..._core.signature import Operation
from ..._core.tables import Request, Tables
from ..._protocol.backend import Backend, find_backend
from ..._transport.windows import Windows
from .workload import Workload


class LocalWindows(Windows):
    def grow_alone(self, nbytes: int) -> None:
        """Backs every rank's window with this process's memory, once, to play a whole node."""
        self.nbytes = round_up(nbytes, self._memory.granularity)
        for local_rank in range(self._local_ranks):
            self._memory.create(self.address(local_rank), self.nbytes, False)
            self._memory.write(self.address(local_rank), self._header)
        self._extents.append(self.nbytes)


class SimulatedGroup:
    def __init__(self, config: Config, far: bool = False) -> None:
        """`config` is rank 0's. With `far`, the other ranks' windows are in host memory."""
        backend_type = find_backend(config.device)
        memory: Any = backend_type.open_memory(config.device)
        if far and config.device.type == "cuda":
            memory = _FarMemory(memory)
        self._windows = LocalWindows(memory, config.ranks)
        self.backends: list[Backend] = [
            backend_type(replace(config, rank=rank), self._windows) for rank in range(config.ranks)
        ]
        for backend in self.backends:
            backend.movers.simulate()
        self.layout = lay_out(config, config.max_tokens, config.top_k, self.backends[0].place)
        self._windows.grow_alone(self.layout.nbytes)
        for rank in range(config.ranks):
            # The first plans read the routes of ranks that have not yet published any.
            memory.write(self._windows.address(rank), bytes(self.layout.input_offset))

    @property
    def nbytes(self) -> int:
        """Of one rank."""
        return int(self._windows.nbytes)

    def plan(self, routings: Sequence[Tensor], pad_multiple: int, least: int = -1) -> list[Tables]:
        """`least` is `Request.min_replica_rows`. A balanced plan reads its peers' counts twice."""
        for _ in range(2 + (least >= 0)):
            plans = [self.plan_rank(n, ids, pad_multiple, least) for n, ids in enumerate(routings)]
        return plans

    def plan_rank(self, rank: int, routing: Tensor, pad_multiple: int, least: int = -1) -> Tables:
        backend, (tokens, columns) = self.backends[rank], routing.shape
        is_map = routing.dtype is torch.bool
        request = Request(tokens, columns, is_map, pad_multiple, min_replica_rows=least)
        tables = backend.new_tables(request, self.layout)
        required = backend.plan(Operation.PLAN, tables, routing.contiguous())
        if required and not self.layout.sizes.holds(required.tokens, required.top_k):
            raise ValueError(f"A simulated group cannot grow to meet {required}.")
        return tables

    def dispatch(
        self, plans: Sequence[Tables], xs: Sequence[Tensor], probs: Sequence[Tensor]
    ) -> list[Payload]:
        payloads = [
            Payload(x, x.new_empty(tables.num_rows, x.shape[1]), p, p.new_empty(tables.num_rows))
            for tables, x, p in zip(plans, xs, probs, strict=True)
        ]
        for rank in 2 * [*range(len(plans))]:
            self.dispatch_rank(rank, plans[rank], payloads[rank])
        return payloads

    def dispatch_rank(self, rank: int, tables: Tables, payload: Payload) -> None:
        self.backends[rank].dispatch(Operation.DISPATCH, tables, payload)

    def combine(self, plans: Sequence[Tables], rows: Sequence[Tensor]) -> list[Tensor]:
        """Every rank's tokens."""
        ys = [
            theirs.new_empty(tables.request.tokens, theirs.shape[1])
            for tables, theirs in zip(plans, rows, strict=True)
        ]
        for rank in 2 * [*range(len(plans))]:
            self.combine_rank(rank, plans[rank], rows[rank], ys[rank])
        return ys

    def combine_rank(self, rank: int, tables: Tables, rows: Tensor, y: Tensor) -> None:
        self.backends[rank].combine(Operation.COMBINE, tables, Reduction(rows, y))

    def replicate(
        self, rank: int, tables: Tables, whole: Tensor, own: int, returns: bool = False
    ) -> None:
        """`whole` has the rank's `own` experts, and then its slots."""
        operation = Operation.RETURN_GRADIENTS if returns else Operation.REPLICATE
        for moved in list_replications([whole[:own]], True, whole[own:], returns):
            self.backends[rank].replicate(
                operation, tables, moved, tables.layout.count_passes(moved.nbytes)
            )

    def close(self) -> None:
        for backend in self.backends:
            backend.drain()
        self._windows.release()


class _FarMemory:
    """Puts every allocation but the first in the host's memory."""

    def __init__(self, memory: Any) -> None:
        self._memory, self._is_first = memory, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)

    def create(self, address: int, nbytes: int, shared: bool) -> None:
        if self._is_first:
            self._memory.create(address, nbytes, shared)
        else:
            self._memory.create_on_host(address, nbytes, shared)
        self._is_first = False


def configure(workload: Workload, device: torch.device, least_tokens: int = 0) -> Config:
    """Rank 0's, in the group that the workload is a share of."""
    ranks = integer("--share-of", workload.share_of, 2, MAX_LOCAL_RANKS)
    experts = integer("--experts", workload.experts, 1, MAX_EXPERTS)
    most_spare = (MAX_EXPERTS - experts) // ranks
    return Config(
        rank=0,
        ranks=ranks,
        hidden_size=workload.hidden,
        num_experts=experts,
        top_k=workload.top_k,
        max_tokens=max(workload.tokens, least_tokens),
        dtype=workload.dtype,
        device=device,
        num_sms=workload.num_sms,
        spare_experts=integer("--spare-experts", workload.spare_experts, 0, most_spare),
    )


class Share:
    """Rank 0 of a simulated group that has run a workload once. Each step can then be repeated."""

    def __init__(self, workload: Workload, device: torch.device, far: bool = False) -> None:
        config = configure(workload, device)
        ranks = config.ranks
        self._pad_multiple = integer("--pad-multiple", workload.pad_multiple, 1, MAX_PAD_MULTIPLE)
        inputs = [workload.inputs(rank, device) for rank in range(ranks)]
        xs, routings, probs = zip(*inputs, strict=True)
        self._group = group = SimulatedGroup(config, far)
        # The barrier's kernel of a rank that is alone is the real one, with nobody to wait for.
        self._alone = SimulatedGroup(replace(config, ranks=1))
        plans = group.plan(routings, self._pad_multiple)
        self._routing, self._tables, self.nbytes = routings[0], plans[0], group.nbytes
        payloads = group.dispatch(plans, xs, probs)
        self._y = group.combine(plans, [payload.rows for payload in payloads])[0]
        self._backend, self._payload = group.backends[0], payloads[0]
        self._in_place = self._payload._replace(in_place=True)
        self._reduction = Reduction(self._payload.rows, self._y)
        self._push = Reduction(self._payload.rows, self._y[:0])
        self.results = self._payload.rows, self._payload.row_probs, self._y

    def plan(self) -> None:
        self._group.plan_rank(0, self._routing, self._pad_multiple)

    def dispatch(self) -> None:
        """Both launches, with peers that are never late."""
        self._meet()
        self._backend.dispatch(Operation.DISPATCH, self._tables, self._payload)

    def combine(self) -> None:
        self._meet()
        self._backend.combine(Operation.COMBINE, self._tables, self._reduction)

    def pull(self) -> None:
        """The mover of a dispatch from the zero-copy input, which stages only probs."""
        self._backend.dispatch(Operation.DISPATCH, self._tables, self._in_place)

    def push(self) -> None:
        """The mover of a combine, without its sums of slots."""
        self._backend.combine(Operation.COMBINE, self._tables, self._push)

    def _meet(self) -> None:
        self._alone.backends[0].meet(Operation.DISPATCH)

    def close(self) -> None:
        self._group.close()
        self._alone.close()


def count_rounds(plan: Plan) -> int:
    """Of a plan between nodes."""
    assert plan._tables
    return plan._tables.rounds


@contextmanager
def statistics_off(buffer: Buffer) -> Iterator[None]:
    """The movers of a CUDA buffer count nothing meanwhile."""
    backend: Any = buffer._exchange.backend
    backend.native.keep_statistics(False)
    yield
    backend.native.keep_statistics(True)
