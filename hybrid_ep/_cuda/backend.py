"""The CUDA back end. It allocates with torch, and csrc/host/backend.cpp does the rest."""

import contextlib
import errno
import functools
import math
import os
import platform
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from io import FileIO
from types import SimpleNamespace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import deterministic

from .. import _C
from .._core.config import Config
from .._core.errors import CaptureError, HybridEPError
from .._core.layout import Layout, WindowSizes
from .._core.payload import Payload, Reduction, Replication
from .._core.status import Misrouting, Status
from .._core.steps import Program
from .._core.tables import Counts, Request, RequiredSize, Tables
from .._core.torch_private import current_gpu, current_stream_handle, empty_on_current_gpu
from .._transport.windows import Windows
from .engines import GinEngine, NcclEngine, load_nccl
from .tables import CudaIndices, TableSpace, static_space, table_words

_Handle = TypeVar("_Handle")


class CudaBackend:
    def __init__(self, config: Config, windows: Windows) -> None:
        self.windows = windows
        self._config = config
        self._device_index = config.device.index
        # The quick way to allocate keeps the GIL, which the watchdog between nodes needs if an
        # allocation waits for the device.
        self._quick_on = self._device_index if config.nodes == 1 else -1
        # Now, so that if one rank cannot have it, no other is left waiting within NCCL.
        self._nccl = load_nccl(config.transport) if config.nodes > 1 and config.transport else None
        self._captured_nbytes = 0  # the end of what graphs have sent from the window
        self._last_space = self._likely_space = TableSpace(0, 0)  # of exact plans
        self._round_counts = torch.empty(0, device="cpu")  # pinned, once an exact plan needs it
        with _starting_on(config.device):
            # From torch's pool: freeing pinned memory ourselves would wait for the device.
            pinned = _pinned(_C.pinned_bytes(config), torch.uint8)
            self.status = Status.from_address(pinned.data_ptr() + _C.STATUS_OFFSET)
            self.native = native = _C.Backend(
                config,
                device=self._device_index,
                windows=windows.base,
                pinned=pinned,
                interrupts=_interrupt_count() if config.ranks > 1 else None,
                sms=_choose_sms(config),
                # Entering Python also raises what is pending, such as Ctrl-C.
                on_wait=self.status.raise_if_abort_is_unanswered,
            )
        self.movers = native
        self.counters_offset, self.history_offset = _C.COUNTERS_OFFSET, _C.HISTORY_OFFSET
        self.aborted_offset, self.wait_resolution = _C.ABORTED_OFFSET, 0.0
        handshakes_nbytes = 2 * config.nodes * _C.HANDSHAKE_BYTES
        self.handshakes = range(_C.HANDSHAKES_OFFSET, _C.HANDSHAKES_OFFSET + handshakes_nbytes)
        self.misrouting = Misrouting.from_address(pinned.data_ptr() + _C.MISROUTING_OFFSET)
        self.status.memory = pinned  # the watchdog's threads hold the status, and may outlive us

    @staticmethod
    def identify_gpu(device: torch.device) -> str | None:
        return str(torch.cuda.get_device_properties(device).uuid)

    @staticmethod
    def open_memory(device: torch.device) -> _C.Memory:
        with _starting_on(device):
            return _Memory(device.index)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """A new contiguous tensor of up to two dimensions."""
        if current_gpu() != self._quick_on:
            return torch.empty(shape, dtype=dtype, device=self._config.device)
        strides = (shape[1] or 1, 1) if len(shape) == 2 else (1,) * len(shape)
        result = empty_on_current_gpu(shape, strides, dtype)
        if torch.are_deterministic_algorithms_enabled() and deterministic.fill_uninitialized_memory:  # type: ignore[attr-defined]
            result.flatten().view(torch.uint8).fill_(0xFF)  # NaN, as torch's dispatcher would have
        return result

    def place(self, sizes: WindowSizes) -> Layout:
        offsets = _C.WindowLayout(self._config, sizes)
        transfers = range(*offsets.transfers)
        words, pitch = offsets.table_words, offsets.replica_pitch
        return Layout(sizes, offsets.nbytes, offsets.staged, transfers, words, pitch, offsets)

    def new_tables(self, request: Request, layout: Layout) -> Tables:
        stream, overflowed = current_stream_handle(self._device_index), None
        if request.static_rows >= 0:
            space = static_space(self._config, request, layout.sizes)
            overflowed = self.empty(torch.bool)
        elif self.native.is_capturing(stream):
            raise CaptureError(
                "An exact plan makes the host wait for the counts, so it cannot be captured in a "
                "CUDA graph. Give plan() a capacity or an expert_capacity, or make the plan before "
                "the capture."
            )
        else:
            # Whatever the host does after its wait leaves the device idle. So the tables are
            # filled meanwhile, at about the size of recent plans, and again if that is too small.
            space = self._likely_space = self._likely_space.after(self._last_space)
        memory = self.empty(torch.int32, table_words(request, layout, space))
        tables = Tables(request, layout, request.static_rows, CudaIndices([memory], space, stream))
        empty, blocks = self.empty, request.count_blocks(self._config)
        real, padded = empty(torch.int64, blocks), empty(torch.int64, blocks)
        ids = empty(torch.int64, blocks) if request.is_balanced() else None
        tables.counts = Counts(real, padded, empty(torch.int32, blocks), overflowed, ids)
        if self._config.nodes > 1:  # within a node, `plan` does it and saves a call
            self._place_tables(tables)
        return tables

    def pack(self, tables: Tables) -> Tensor:
        """A static plan's tables as one tensor, for a compiled graph to pass on."""
        memory: Tensor = tables.indices.memories[0]
        return memory

    def packed_length(self, request: Request, layout: Layout) -> int:
        """The compiler traces this, with symbols for sizes."""
        return table_words(request, layout, static_space(self._config, request, layout.sizes))

    def unpack(self, packed: Tensor, request: Request, layout: Layout) -> Tables:
        indices = CudaIndices([packed], static_space(self._config, request, layout.sizes), None)
        tables = Tables(request, layout, request.static_rows, indices)
        self._place_tables(tables)
        return tables

    # The operations within a node.

    def plan(self, signature: int, tables: Tables, routing: Tensor) -> RequiredSize | None:
        """Returns what the group's routings need; a static plan learns nothing, and gives None."""
        indices, is_static = tables.indices, tables.request.static_rows >= 0
        indices.native = self.native.plan(
            indices.stream,
            signature,
            tables.layout.offsets,
            tables.request,
            routing,
            indices.memories[0],
            indices.space,
            tables.counts,
            None if is_static else indices.allocate,
        )
        return None if is_static else self._read_counts(tables)

    def dispatch(self, signature: int, tables: Tables, payload: Payload) -> None:
        self.native.dispatch(self._stream_for(tables), signature, tables.indices.native, payload)

    def combine(self, signature: int, tables: Tables, reduction: Reduction) -> None:
        self.native.combine(self._stream_for(tables), signature, tables.indices.native, reduction)

    def replicate(self, signature: int, tables: Tables, moved: Replication, passes: int) -> None:
        stream = self._stream_for(tables)
        self.native.replicate(stream, signature, tables.indices.native, moved, passes)

    def leave(self, signature: int) -> None:
        """Tells the node that this rank has broken off an operation."""
        self.native.leave(self._stream_for(None), signature)

    def error(self) -> HybridEPError:
        return self.status.error(self._config)

    def meet(self, signature: int) -> None:
        """The barrier alone, for the benchmark."""
        self.native.meet(self._stream_for(None), signature)

    def acquire_input(self, signature: int, is_shared: bool) -> None:
        """Waits until nobody is reading the zero-copy input. The caller fills it even if this
        fails, and then the peers are told that it is invalid."""
        self.native.acquire_input(self._stream_for(None), signature, is_shared)

    # The operations between nodes. `pitch` is the bytes of a token on the network.

    def open_engine(self, store: dist.Store, shared_store: dist.Store) -> NcclEngine:
        assert self._nccl is not None
        arguments = self._nccl, self.native, self._config, (store, shared_store)
        if self._config.transport == "gin":
            return GinEngine(*arguments, self.windows, self.status)
        return NcclEngine(*arguments)

    def admit(self, tables: Tables) -> int:
        """Refuses a capture that would be unsafe. Returns the stream."""
        stream = self._stream_for(tables)
        if self._config.transport == "nccl" and self.native.is_capturing(stream):
            self._admit_to_graph(tables.layout.transfers)
        return stream

    def plan_between(
        self, program: Program, signature: int, tables: Tables, routing: Tensor
    ) -> RequiredSize | None:
        stream, indices, sizes = self.admit(tables), tables.indices, tables.layout.sizes
        is_static = tables.request.static_rows >= 0
        if sizes.rounds.most > len(self._round_counts) and not is_static:
            # The host has read the last exact plan's, so no kernel is writing the old ones.
            self._round_counts = _pinned((sizes.rounds.most, 2, self._config.nodes), torch.int32)
        self.native.plan_between(
            stream,
            signature,
            _native(program),
            indices.native,
            routing,
            self.empty(torch.int16, sizes.routes // sizes.top_k, sizes.top_k),
            None if is_static else self._round_counts,
            tables.counts,
            None if is_static else indices.allocate,
        )
        return None if is_static else self._read_counts(tables)

    def dispatch_between(
        self, program: Program, signature: int, tables: Tables, payload: Payload, pitch: int
    ) -> None:
        self.native.dispatch_between(
            self.admit(tables), signature, _native(program), tables.indices.native, payload, pitch
        )

    def combine_between(
        self, program: Program, signature: int, tables: Tables, reduction: Reduction, pitch: int
    ) -> None:
        self.native.combine_between(
            self.admit(tables), signature, _native(program), tables.indices.native, reduction, pitch
        )

    def replicate_between(
        self, program: Program, signature: int, tables: Tables, moved: Replication
    ) -> None:
        self.native.replicate_between(
            self.admit(tables), signature, _native(program), tables.indices.native, moved
        )

    def list_parts(self, tables: Tables, number: int, pitch: int) -> list[Sequence[Tensor]]:
        """For a test that plays the network itself: what a round sends to each node, and what it
        receives. With no pitch, they are the routing metadata."""
        window = self.view(self.windows.address(self._config.local_rank), self.windows.nbytes)
        sides = self.native.list_parts(tables.indices.native, number, pitch)
        return [[window[offset : offset + nbytes] for offset, nbytes in side] for side in sides]

    # Memory, and waiting for the device.

    @torch.inference_mode(False)
    def view(self, address: int, nbytes: int) -> Tensor:
        """Mapped memory as bytes. It outlasts the caller's inference mode."""
        array = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=array)
        return torch.as_tensor(memory, device=self._config.device)

    @property
    def registers_transfers(self) -> bool:
        return self._config.transport == "nccl" and os.environ.get("NCCL_GRAPH_REGISTER") != "0"

    @property
    def registered_nbytes(self) -> int:
        """How much of the window, from its start, NCCL may hold on to."""
        return self._captured_nbytes if self.registers_transfers else 0

    def wait_idle(self, seconds: float) -> bool:
        """Waits for the operations launched outside graphs. False if the time ran out first."""
        deadline, pause, status = time.monotonic() + seconds, 1e-5, self.status
        # Polling, so that Ctrl-C is heard. Between nodes, a graph's operation needs the watchdog
        # until its heartbeat stops.
        while not self.native.idle() or (status.heartbeat and not (status.failure or status.abort)):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 1e-3)
        return True

    def drain(self, whole_device: bool = False) -> None:
        """Waits for every operation so far, or for everyone's work."""
        self.wait_idle(math.inf)  # the barriers' own timeouts bound it
        if whole_device or self.native.was_captured:
            # A graph's replays pass no event of ours.
            torch.cuda.synchronize(self._config.device)

    def _stream_for(self, tables: Tables | None) -> int:
        stream = current_stream_handle(self._device_index)
        if tables is not None and tables.indices.stream != stream:
            # The plan may be dropped while this stream's kernels are still queued.
            for memory in tables.indices.memories:
                memory.record_stream(torch.cuda.current_stream(self._config.device))
        return stream

    def _place_tables(self, tables: Tables) -> None:
        indices: CudaIndices = tables.indices
        indices.native = _C.PlanTables(
            tables.layout.offsets, tables.request, indices.memories[0], indices.space
        )

    def _read_counts(self, tables: Tables) -> RequiredSize:
        native: _C.PlanTables = tables.indices.native
        tables.num_rows, tables.split_sizes = native.num_rows, native.split_sizes
        if native.is_filled:
            # Only now: a size that found no memory must not become the next guess.
            self._last_space = TableSpace(tables.num_rows, native.tokens_received)
        required = native.required
        return RequiredSize(required.tokens, required.top_k, required.bad_rank, required.bad_id)

    def _admit_to_graph(self, transfers: range) -> None:
        """NCCL registers a captured transfer's memory; some versions take it for one allocation."""
        if self.registers_transfers and not self.windows.is_one_allocation(transfers):
            raise CaptureError(
                "Between nodes, an exact plan made after the buffer has grown cannot be captured "
                "safely. Build the buffer with enough max_tokens and top_k, reserve() them, or "
                "start the job with NCCL_GRAPH_REGISTER=0."
            )
        self._captured_nbytes = max(self._captured_nbytes, self.handshakes.stop, transfers.stop)


@functools.cache
def _native(program: Program) -> _C.Program:
    return _C.Program(program.steps, program.rounds)


def _choose_sms(config: Config) -> int:
    available: int = torch.cuda.get_device_properties(config.device).multi_processor_count
    if config.ranks == 1:
        return min(available, config.num_sms or available)
    # A mover holds its SMs while it waits for a peer's. That one has to find an SM beside NCCL,
    # another buffer's mover and the ranks that share its GPU. The scale model justifies a third.
    most = available // max(2, config.ranks_on_gpu) if config.local_ranks > 1 else available
    return max(1, min(most, config.num_sms or available // 3))


def _pinned(shape: int | tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


def _interrupt_count() -> Tensor | None:
    """The process's count of Ctrl-C; csrc/host/interrupts.h says why. None if the program has a
    handler of its own, which may mean it to go on."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return _process_interrupts() if is_default else None


@functools.cache
def _process_interrupts() -> Tensor:
    return _pinned(1, torch.int64)


@contextlib.contextmanager
def _starting_on(device: torch.device) -> Iterator[None]:
    try:
        with torch.cuda.device(device):
            yield
    except _C.CudaError as error:
        raise HybridEPError(
            f"hybrid-ep cannot start on {torch.cuda.get_device_name(device)} ({error}). It needs "
            "compute capability 8.0 or higher, an extension built for this GPU, and a driver as "
            "new as the nvcc that built it."
        ) from error


class _Memory(_C.Memory):
    def create(self, address: int, nbytes: int, shared: bool, /) -> FileIO | None:
        return _making_room(super().create, address, nbytes, shared)

    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes:
        try:
            return _making_room(super().create_on_fabric, address, nbytes)
        except _C.CudaError as error:
            # The driver refuses alike where IMEX has failed and where no fabric was ever built.
            # NVLink joins hosts only on Arm machines, such as NVL72.
            if platform.machine() == "aarch64":
                raise
            raise OSError(errno.ENOTSUP, str(error)) from error


def _making_room(create: Callable[..., _Handle], *arguments: int) -> _Handle:
    try:
        return create(*arguments)
    except _C.CudaError as error:
        if "out of memory" not in str(error):
            raise
        # Torch's cache may hold most of the GPU without using it.
        torch.cuda.empty_cache()
        return create(*arguments)
