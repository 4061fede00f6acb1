"""The CUDA back end's parts, and the order of its operations across streams."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TypeVar

import torch
from torch import Tensor

from .. import _C
from .._core.config import Settings
from .._core.errors import HybridEPError
from .._core.status import Failure, Misrouting
from .._transport.windows import Windows
from . import interrupts
from .allocator import Allocators
from .barrier import CudaBarrier
from .movers import CudaMovers
from .planner import CudaPlanner
from .rail_movers import CudaRailMovers
from .rail_planner import CudaRailPlanner
from .structs import Guards
from .tables import CudaTables

_ALL_INTERRUPTS = 2**64 - 1

Handle = TypeVar("Handle")


class CudaBackend:
    def __init__(self, settings: Settings, windows: Windows) -> None:
        self._device, self._nodes = settings.device, settings.nodes
        self.windows = windows
        self.allocator = Allocators(settings).choose
        with _starting_on(self._device):
            # From torch's pool: freeing pinned memory ourselves would wait for the device.
            nbytes = ctypes.sizeof(Failure) + ctypes.sizeof(Misrouting)
            self._pinned = torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            # With peers a mover follows a barrier, and must hold no SM while that waits.
            early = settings.ranks == 1 and settings.num_sms is None
            self.queue = queue = _C.Queue(self._device.index, _choose_sms(settings), early)
            self.end = queue.end
            self.failure = Failure.from_address(self._pinned.data_ptr())
            self.misrouting = Misrouting.from_address(
                self._pinned.data_ptr() + ctypes.sizeof(Failure)
            )
            # The watchdog's threads hold the record, and may outlive the rest.
            self.failure.memory = self._pinned
            if settings.ranks > 1:
                self.failure.interrupts = interrupts.count_address()
            self._interruptible = bool(self.failure.interrupts)
            self.barrier = CudaBarrier(settings, queue, windows, self.failure)
            self.planner = CudaPlanner(settings, queue, windows, self.failure, self.misrouting)
            self.guards = Guards(settings, windows)
            self.movers = CudaMovers(settings, queue, windows, self.guards)
            self.rail_planner = CudaRailPlanner(settings, queue, self.planner)
            self.rail_movers = CudaRailMovers(settings, queue, windows, self.guards)

    @staticmethod
    def open_memory(device: torch.device) -> _C.Memory:
        with _starting_on(device):
            return _Memory(device.index)

    @torch.inference_mode(False)
    def view(self, address: int, nbytes: int) -> Tensor:
        array = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=self._device)

    def begin(self, tables: CudaTables | None, host_waits: bool = False) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if tables is None:
            self.planner.stream = stream
        elif tables.stream != stream:
            # The plan may be dropped while this stream's kernels are still queued.
            tables.record_stream(torch.cuda.current_stream(self._device))
        if self.queue.begin(stream) and (objection := self._object_to_capture(tables, host_waits)):
            self.queue.end()
            raise HybridEPError(objection)
        if self._interruptible:
            # A job that calls again has chosen to go on. Replaying a graph would not say so.
            seen = _ALL_INTERRUPTS if self.queue.was_captured else self.failure.count_interrupts()
            self.failure.interrupts_seen = seen

    def _object_to_capture(self, tables: CudaTables | None, host_waits: bool) -> str | None:
        if host_waits:
            return (
                "An exact plan makes the host wait for the counts, so it cannot be captured in a "
                "CUDA graph. Give plan() a capacity or an expert_capacity, or make the plan before "
                "the capture."
            )
        if tables is None:
            return None
        # NCCL registers a captured transfer's memory, and some versions take it for one allocation.
        grown = tables.layout.banks and tables.layout.nbytes > self.windows.first_nbytes
        if grown and _nccl_registers():
            return (
                "Between nodes, an exact plan made after the buffer has grown cannot be captured "
                "safely. Build the buffer with enough max_tokens and top_k, or start the job "
                "with NCCL_GRAPH_REGISTER=0."
            )
        return None

    def must_stay_mapped(self) -> bool:
        return self._nodes > 1 and self.queue.was_captured and _nccl_registers()

    def wait_idle(self, seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, 1e-5
        # Polling, so that Ctrl-C is heard.
        while not self.queue.idle() or self._replaying():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 1e-3)
        return True

    def _replaying(self) -> bool:
        """Between nodes, a graph's operation needs the watchdog until it has finished."""
        failure = self.failure
        return bool(failure.pulse and not (failure.kind or failure.abandon))

    def drain(self, whole_device: bool = False) -> None:
        self.wait_idle(math.inf)  # the barriers' own timeouts bound it
        if whole_device or self.queue.was_captured:
            # A graph's replays pass no event of ours.
            torch.cuda.synchronize(self._device)


def _nccl_registers() -> bool:
    return os.environ.get("NCCL_GRAPH_REGISTER") != "0"


def _choose_sms(settings: Settings) -> int:
    available: int = torch.cuda.get_device_properties(settings.device).multi_processor_count
    # A mover takes all of an SM's shared memory, and NCCL's kernels have to run beside it.
    return min(
        available, settings.num_sms or (available if settings.nodes == 1 else available // 2)
    )


@contextlib.contextmanager
def _starting_on(device: torch.device) -> Iterator[None]:
    try:
        with torch.cuda.device(device):
            yield
    except _C.CudaError as error:
        raise HybridEPError(
            f"hybrid-ep cannot start on {torch.cuda.get_device_name(device)} ({error}). It needs "
            "compute capability 8.0 or higher, an extension built for this card, and a driver as "
            "new as the nvcc that built it."
        ) from error


class _Memory(_C.Memory):
    def create(self, address: int, nbytes: int, shared: bool, /) -> int:
        return _making_room(super().create, address, nbytes, shared)

    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes:
        return _making_room(super().create_on_fabric, address, nbytes)


def _making_room(create: Callable[..., Handle], *arguments: int) -> Handle:
    try:
        return create(*arguments)
    except _C.CudaError:
        # Torch's cache may hold most of the card without using it.
        torch.cuda.empty_cache()
        return create(*arguments)
