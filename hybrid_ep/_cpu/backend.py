"""The CPU back end, call for call as the CUDA one. Every step has finished when it returns."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import torch_private
from .._core.config import Config
from .._core.errors import HybridEPError
from .._core.layout import Layout, WindowSizes
from .._core.payload import Payload, Reduction, Replication
from .._core.status import Misrouting, Status
from .._core.steps import Action, Program, Step
from .._core.tables import Request, RequiredSize, Tables
from .._transport.engines import GlooEngine
from .._transport.windows import Windows
from . import internode_planner
from .barrier import LONGEST_PAUSE, CpuBarrier
from .internode import CpuInternode
from .layout import Header, handshake_offsets, place
from .memory import SharedMemory, view
from .movers import CpuMovers
from .payload import poison_results
from .planner import CpuPlanner
from .rows import poison
from .tables import CpuIndices


class CpuBackend:
    counters_offset, history_offset = Header.counters.offset, Header.history.offset
    aborted_offset, wait_resolution = Header.aborted.offset, LONGEST_PAUSE
    registers_transfers, registered_nbytes = False, 0

    def __init__(self, config: Config, windows: Windows) -> None:
        self.windows = windows
        self.status, self.misrouting = Status(), Misrouting()
        self.handshakes = handshake_offsets(config)
        self.barrier = CpuBarrier(config, windows, self.status)
        self.movers = CpuMovers(config, windows, self.status, self.barrier)
        self._planner = CpuPlanner(config, windows, self.status, self.misrouting)
        self._internode = CpuInternode(config, windows, self.barrier, self.movers)
        self._config = config
        self._packed: dict[int, Tables] = {}
        self._tickets = itertools.count()

    @staticmethod
    def identify_gpu(device: torch.device) -> str | None:
        return None

    @staticmethod
    def open_memory(device: torch.device) -> SharedMemory:
        return SharedMemory()

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def place(self, sizes: WindowSizes) -> Layout:
        return place(self._config, sizes)

    def new_tables(self, request: Request, layout: Layout) -> Tables:
        return Tables(request, layout, max(0, request.static_rows), CpuIndices())

    def pack(self, tables: Tables) -> Tensor:
        """A ticket. The tables are kept for as long as its memory is."""
        ticket = next(self._tickets) % 2**31
        with torch_private.without_dispatch_modes():
            packed = torch.tensor([ticket], dtype=torch.int32, device="cpu")
        self._packed[ticket] = tables
        weakref.finalize(packed.untyped_storage(), self._packed.pop, ticket).atexit = False
        return packed

    def packed_length(self, request: Request, layout: Layout) -> int:
        return 1

    def unpack(self, packed: Tensor, request: Request, layout: Layout) -> Tables:
        with torch_private.without_dispatch_modes():
            tables = self._packed.get(int(packed))
        if tables is None:
            raise HybridEPError(
                "On the CPU, a compiled graph's plan does not survive being copied, as offloading "
                "saved tensors does. Make the plan outside the graph, and keep it."
            )
        return tables

    def plan(self, signature: int, tables: Tables, routing: Tensor) -> RequiredSize | None:
        self.movers.announce("plan")
        if self.movers.meets:
            self.barrier.meet(signature, None)
        self._planner.publish(tables, routing)
        if not self.status.failure:
            self.barrier.signal_chunk(0)
            self.barrier.await_chunk(signature, 0)
        return self._complete_plan(tables)

    def dispatch(self, signature: int, tables: Tables, payload: Payload) -> None:
        self._meet(signature, tables)
        self.movers.pull(signature, tables, payload)

    def combine(self, signature: int, tables: Tables, reduction: Reduction) -> None:
        self._meet(signature, tables)
        self.movers.push_and_sum(signature, tables, reduction)

    def replicate(self, signature: int, tables: Tables, moved: Replication, passes: int) -> None:
        for number in range(passes):
            self._meet(signature, tables)
            self.movers.replicate(signature, tables, moved, number)

    def _meet(self, signature: int, tables: Tables) -> None:
        if self.movers.meets:
            self.movers.announce("meet")
            self.barrier.meet(signature, tables)

    def leave(self, signature: int) -> None:
        self.barrier.leave(signature)

    def error(self) -> HybridEPError:
        return self.status.error(self._config)

    def meet(self, signature: int) -> None:
        self.barrier.meet(signature, None)

    def acquire_input(self, signature: int, is_shared: bool) -> None:
        if is_shared:
            self.barrier.acquire_input(signature)

    def open_engine(self, store: dist.Store, shared_store: dist.Store) -> GlooEngine:
        self._internode.engine = GlooEngine(store, shared_store, self._config, self.status)
        return self._internode.engine

    def admit(self, tables: Tables) -> None:
        """Nothing is ever captured."""

    def plan_between(
        self, program: Program, signature: int, tables: Tables, routing: Tensor
    ) -> RequiredSize | None:
        config, indices, required = self._config, tables.indices, None

        def move(step: Step) -> None:
            nonlocal required
            if step.action is Action.SPLIT_ROUTES:
                sent = internode_planner.split(config, tables, routing)
                indices.metadata = sent, sent.clone()
            elif step.action is Action.JOIN_ROUTES:
                _, received = indices.metadata
                del indices.metadata
                if self.status.failure or self.status.abort:
                    received.fill_(0xFF)  # no routes
                self._planner.post(tables, *internode_planner.join(config, tables, received))
                if step.meets:
                    self.barrier.meet(signature, None)
            elif step.action is Action.COMPLETE_PLAN:
                required = self._complete_plan(tables)

        def start(_: int) -> tuple[object, int]:
            return self._internode.engine.start(*indices.metadata), 0

        self._internode.run(program, signature, None, start, move)
        return required

    def dispatch_between(
        self, program: Program, signature: int, tables: Tables, payload: Payload, pitch: int
    ) -> None:
        movers = {Action.STAGE: self.movers.stage, Action.PULL: self.movers.pull}
        self._move_rounds(program, signature, tables, payload, pitch, movers)

    def combine_between(
        self, program: Program, signature: int, tables: Tables, reduction: Reduction, pitch: int
    ) -> None:
        movers = {
            Action.PUSH_AND_SUM: self.movers.push_and_sum,
            Action.SUM_NODES: self.movers.sum_nodes,
        }
        self._move_rounds(program, signature, tables, reduction, pitch, movers)

    def replicate_between(
        self, program: Program, signature: int, tables: Tables, moved: Replication
    ) -> None:
        def move(step: Step) -> None:
            if step.action is Action.REPLICATE:
                self.movers.replicate(signature, tables, moved, step.round)
            elif self.status.failure:
                poison(moved.result)

        self._internode.run(program, signature, tables, None, move)

    def list_parts(self, tables: Tables, number: int, pitch: int) -> list[Sequence[Tensor]]:
        if not pitch:
            return [each.unbind() for each in tables.indices.metadata]
        this = self._internode.round_of(tables, number, tables.rounds, pitch)
        return [whole.split(split) for whole, split in self._internode.buffers(tables, this)]

    def _move_rounds(
        self,
        program: Program,
        signature: int,
        tables: Tables,
        moved: Payload | Reduction,
        pitch: int,
        movers: Mapping[Action, Any],
    ) -> None:
        internode, count = self._internode, program.rounds
        rounds = [internode.round_of(tables, number, count, pitch) for number in range(count)]

        def move(step: Step) -> None:
            if step.action is not Action.CLOSE:
                movers[step.action](signature, tables, moved, rounds[step.round])
            elif self.status.failure and isinstance(moved, Payload):
                poison_results(moved)
            elif self.status.failure and isinstance(moved, Reduction):
                poison(moved.y, moved.probs)

        def start(number: int) -> tuple[object, int]:
            return internode.start(tables, rounds[number], outward=isinstance(moved, Payload))

        internode.run(program, signature, tables, start, move)

    def _complete_plan(self, tables: Tables) -> RequiredSize | None:
        required = self._planner.count(tables)
        if tables.request.static_rows >= 0:
            return None
        self.movers.announce("await_counts")
        return required

    @torch.inference_mode(False)
    def view(self, address: int, nbytes: int) -> Tensor:
        return view(address, torch.uint8, nbytes)

    def wait_idle(self, seconds: float) -> bool:
        return True

    def drain(self, whole_device: bool = False) -> None:
        """Nothing is ever queued."""
