"""What the tools need from below the public interface: above all, a group played by one process.

The real planner and movers run, a step at a time for all ranks, so no barrier is needed. It shows
what the SMs can do with a group's work, and nothing about the links between GPUs.
"""

from collections.abc import Callable, Iterator, Sequence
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
from ..._core.payload import Payload, Reduction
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
        self.layout = lay_out(config, config.max_tokens, config.top_k, self.backends[0].place)
        self._windows.grow_alone(self.layout.nbytes)

    @property
    def nbytes(self) -> int:
        """Of one rank."""
        return int(self._windows.nbytes)

    @contextmanager
    def rank(self, rank: int, tables: Tables | None) -> Iterator[Backend]:
        backend = self.backends[rank]
        with backend.steps(tables):
            yield backend

    def plan(self, routings: Sequence[Tensor], pad_multiple: int) -> list[Tables]:
        plans = [self.publish(rank, routing, pad_multiple) for rank, routing in enumerate(routings)]
        for rank, tables in enumerate(plans):
            self.complete(rank, tables)
        return plans

    def publish(self, rank: int, routing: Tensor, pad_multiple: int) -> Tables:
        tokens, columns = routing.shape
        request = Request(tokens, columns, routing.dtype is torch.bool, pad_multiple)
        with self.rank(rank, None) as backend:
            tables = backend.new_tables(request, self.layout)
            backend.publish_routes(tables, routing.contiguous())
        return tables

    def complete(self, rank: int, tables: Tables) -> None:
        with self.rank(rank, None) as backend:
            required = backend.complete_plan(tables)
        if required and not self.layout.sizes.holds(required.tokens, required.top_k):
            raise ValueError(f"A simulated group cannot grow to meet {required}.")

    def dispatch(
        self, plans: Sequence[Tables], xs: Sequence[Tensor], probs: Sequence[Tensor]
    ) -> list[Payload]:
        payloads = []
        for rank, (tables, x) in enumerate(zip(plans, xs, strict=True)):
            rows = x.new_empty(tables.num_rows, x.shape[1])
            payloads.append(Payload(x, rows, probs[rank], probs[rank].new_empty(tables.num_rows)))
            with self.rank(rank, tables) as backend:
                backend.movers.stage(tables, payloads[rank])
        for rank, tables in enumerate(plans):
            with self.rank(rank, tables) as backend:
                backend.movers.pull(tables, payloads[rank])
        return payloads

    def combine(self, plans: Sequence[Tables], rows: Sequence[Tensor]) -> list[Tensor]:
        """Every rank's tokens."""
        reductions = [
            Reduction(theirs, theirs.new_empty(tables.request.tokens, theirs.shape[1]))
            for tables, theirs in zip(plans, rows, strict=True)
        ]
        for rank, tables in enumerate(plans):
            with self.rank(rank, tables) as backend:
                backend.movers.push(tables, reductions[rank])
        for rank, tables in enumerate(plans):
            with self.rank(rank, tables) as backend:
                backend.movers.sum_slots(tables, reductions[rank])
        return [reduction.y for reduction in reductions]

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
            self._memory.create_on_host(address, nbytes)
        self._is_first = False


class Share:
    """Rank 0 of a simulated group that has run a workload once. Each step can then be repeated."""

    def __init__(self, workload: Workload, device: torch.device, far: bool = False) -> None:
        ranks = integer("--share-of", workload.share_of, 2, MAX_LOCAL_RANKS)
        self._pad_multiple = integer("--pad-multiple", workload.pad_multiple, 1, MAX_PAD_MULTIPLE)
        config = Config(
            rank=0,
            ranks=ranks,
            hidden_size=workload.hidden,
            num_experts=integer("--experts", workload.experts, 1, MAX_EXPERTS),
            top_k=workload.top_k,
            max_tokens=workload.tokens,
            dtype=workload.dtype,
            device=device,
            num_sms=workload.num_sms,
        )
        inputs = [workload.inputs(rank, device) for rank in range(ranks)]
        xs, routings, probs = zip(*inputs, strict=True)
        self._group = group = SimulatedGroup(config, far)
        # The barrier's kernels of a rank that is alone are the real ones, with nobody to wait for.
        self._alone = SimulatedGroup(replace(config, ranks=1))
        plans = group.plan(routings, self._pad_multiple)
        self._routing, self._tables, self.nbytes = routings[0], plans[0], group.nbytes
        payloads = group.dispatch(plans, xs, probs)
        self._y = group.combine(plans, [payload.rows for payload in payloads])[0]
        self._payload = payloads[0]
        self._in_place = self._payload._replace(in_place=True)
        self._reduction = Reduction(self._payload.rows, self._y)
        self.results = self._payload.rows, self._payload.row_probs, self._y

    def plan(self) -> None:
        self._group.complete(0, self._group.publish(0, self._routing, self._pad_multiple))

    def stage(self) -> None:
        with self._group.rank(0, self._tables) as backend:
            backend.movers.stage(self._tables, self._payload)

    def stage_in_place(self) -> None:
        with self._group.rank(0, self._tables) as backend:
            backend.movers.stage(self._tables, self._in_place)

    def pull(self) -> None:
        with self._group.rank(0, self._tables) as backend:
            backend.movers.pull(self._tables, self._payload)

    def push(self) -> None:
        with self._group.rank(0, self._tables) as backend:
            backend.movers.push(self._tables, self._reduction)

    def sum_slots(self) -> None:
        with self._group.rank(0, self._tables) as backend:
            backend.movers.sum_slots(self._tables, self._reduction)

    def dispatch(self) -> None:
        """Every launch of a dispatch whose peers are never late."""
        with self._group.rank(0, self._tables) as backend, self._alone.rank(0, None) as alone:
            alone.barrier.wait_done(Operation.DISPATCH)
            backend.movers.stage(self._tables, self._payload)
            alone.barrier.ready(Operation.DISPATCH, None)
            backend.movers.pull(self._tables, self._payload)
            alone.barrier.done()

    def close(self) -> None:
        self._group.close()
        self._alone.close()


def count_rounds(plan: Plan) -> int:
    """Of a plan between nodes."""
    assert plan._tables
    return len(plan._tables.rounds)


@contextmanager
def statistics_off(buffer: Buffer) -> Iterator[None]:
    """The movers of a CUDA buffer count nothing meanwhile."""
    backend: Any = buffer._exchange.backend
    backend.native.keep_statistics(False)
    yield
    backend.native.keep_statistics(True)


def delay_movers(buffer: Buffer, delay: Callable[[], None]) -> None:
    """Inside each operation, where a fast peer could overwrite a window or read it too soon."""
    buffer._exchange.backend.movers.before_step = lambda _: delay()
