"""The CPU back end, call for call as the CUDA one. Every step has finished when it returns."""

import contextlib
import ctypes
import itertools
import weakref

import torch
from torch import Tensor

from .._core import torch_private
from .._core.config import Config
from .._core.errors import HybridEPError
from .._core.layout import Layout, WindowSizes
from .._core.payload import Payload, Reduction
from .._core.status import Misrouting, Status
from .._core.tables import Request, RequiredSize, Tables
from .._transport.windows import Windows
from . import internode_planner
from .barrier import LONGEST_PAUSE, CpuBarrier
from .layout import Handshake, Header, place
from .memory import SharedMemory, view
from .movers import CpuMovers
from .payload import has_scales, poison_results
from .planner import CpuPlanner
from .tables import CpuIndices


class CpuBackend:
    counters_offset, history_offset = Header.counters.offset, Header.history.offset
    aborted_offset, wait_resolution = Header.aborted.offset, LONGEST_PAUSE
    registers_transfers, registered_nbytes = False, 0

    def __init__(self, config: Config, windows: Windows) -> None:
        self.windows = windows
        self.status, self.misrouting = Status(), Misrouting()
        start = Header.handshakes.offset
        self.handshakes = range(start, start + 2 * config.nodes * ctypes.sizeof(Handshake))
        self.barrier = CpuBarrier(config, windows, self.status)
        self.movers = CpuMovers(config, windows, self.status)
        self._planner = CpuPlanner(config, windows, self.status, self.misrouting)
        self._config = config
        self._has_peers = config.ranks > 1
        self._packed: dict[int, Tables] = {}
        self._tickets = itertools.count()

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
        if self._has_peers:
            self.barrier.wait_done(signature)
        self.publish_routes(tables, routing)
        self._ready(signature, None)
        required = self.complete_plan(tables)
        self.barrier.done()
        return required

    def dispatch(self, signature: int, tables: Tables, payload: Payload) -> None:
        if self._has_peers:
            self.barrier.wait_done(signature)
        self.movers.stage(tables, payload)
        self._ready(signature, tables)
        self.movers.pull(tables, payload)
        self.barrier.done(signature, read_inputs=not has_scales(payload))
        if self.status.failure:
            poison_results(payload)

    def combine(self, signature: int, tables: Tables, reduction: Reduction) -> None:
        if self._has_peers:
            self.barrier.wait_done(signature)
        self.movers.push(tables, reduction)
        self._ready(signature, tables)
        self.movers.sum_slots(tables, reduction)
        self.barrier.done()

    def _ready(self, signature: int, tables: Tables | None) -> None:
        if self._has_peers:
            self.movers.announce("ready")
            self.barrier.ready(signature, tables)

    def leave(self, signature: int) -> None:
        self.barrier.leave(signature)

    def error(self) -> HybridEPError:
        return self.status.error(self._config)

    def steps(self, tables: Tables | None = None) -> contextlib.nullcontext[None]:
        """There are no streams to order."""
        return contextlib.nullcontext()

    def publish_routes(self, tables: Tables, routing: Tensor) -> None:
        self._planner.publish(tables, routing)

    def split_routes(self, tables: Tables, routing: Tensor) -> Tensor:
        return internode_planner.split(self._config, tables, routing)

    def join_routes(self, tables: Tables, sent: Tensor, received: Tensor) -> None:
        if self.status.failure:
            received.fill_(0xFF)  # no routes
        self._planner.post(tables, *internode_planner.join(self._config, tables, received))

    def complete_plan(self, tables: Tables) -> RequiredSize | None:
        required = self._planner.count(tables)
        if tables.request.static_rows >= 0:
            return None
        self.movers.announce("await_counts")
        return required

    def round_counts(self, tables: Tables) -> list[list[list[int]]]:
        indices: CpuIndices = tables.indices
        return torch.stack([indices.departures.goes_to.sum(1), indices.received], 1).tolist()

    @torch.inference_mode(False)
    def view(self, address: int, nbytes: int) -> Tensor:
        return view(address, torch.uint8, nbytes)

    def wait_idle(self, seconds: float) -> bool:
        return True

    def drain(self, whole_device: bool = False) -> None:
        """Nothing is ever queued."""
