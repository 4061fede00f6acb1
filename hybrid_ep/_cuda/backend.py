"""The CUDA back end's parts, and the order of its operations across streams."""

from __future__ import annotations

import ctypes
import math
import time

import torch

from .. import _C
from .._errors import HybridEPError
from .._failure import Failure
from .._settings import Settings
from .._window import Windows
from .barrier import CudaBarrier
from .movers import CudaMovers
from .planner import CudaPlanner
from .tables import CudaTables


class CudaBackend:
    def __init__(self, settings: Settings, windows: Windows | None = None) -> None:
        self._device = settings.device
        try:
            with torch.cuda.device(self._device):
                # From torch's pool: freeing pinned memory ourselves would wait for the device.
                self._pinned = torch.zeros(
                    ctypes.sizeof(Failure), dtype=torch.uint8, device="cpu", pin_memory=True
                )
                self.queue = _C.Queue(self._device.index, min(settings.num_sms or 0, 2**16))
                self.windows = windows or Windows(_Memory(self._device.index), settings.ranks)
                self.failure = Failure.from_address(self._pinned.data_ptr())
                self.barrier = CudaBarrier(settings, self.queue, self.windows, self.failure)
                self.planner = CudaPlanner(settings, self.queue, self.windows, self.failure)
                self.movers = CudaMovers(settings, self.queue, self.windows)
        except _C.CudaError as error:
            raise HybridEPError(
                f"hybrid-ep cannot start on {torch.cuda.get_device_name(self._device)} ({error}). "
                "It needs compute capability 8.0 or higher, an extension built for this card, and "
                "a driver as new as the nvcc that built it."
            ) from error

    def begin(self, tables: CudaTables | None) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if tables is None:
            self.planner.stream = stream
        elif tables.stream != stream:
            # The plan may be dropped while this stream's kernels are still queued.
            tables.record_stream(torch.cuda.current_stream(self._device))
        if self.queue.begin(stream) and tables is None:
            self.queue.end()
            raise HybridEPError(
                "plan() makes the host wait for the counts, so it cannot be captured in a CUDA "
                "graph. Make the plan before the capture."
            )

    def end(self) -> None:
        self.queue.end()

    def wait_idle(self, seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, 1e-5
        # Polling, so that Ctrl-C is heard.
        while not self.queue.idle():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 1e-3)
        return True

    def drain(self) -> None:
        self.wait_idle(math.inf)  # the barriers' own timeouts bound it
        if self.queue.was_captured:
            # A graph's replays pass no event of ours.
            torch.cuda.synchronize(self._device)

    def abandon(self) -> None:
        self.failure.abandon = 1


class _Memory(_C.Memory):
    def create(self, address: int, nbytes: int, shared: bool, /) -> int:
        try:
            return super().create(address, nbytes, shared)
        except _C.CudaError:
            # Torch's cache may hold most of the card without using it.
            torch.cuda.empty_cache()
            return super().create(address, nbytes, shared)
