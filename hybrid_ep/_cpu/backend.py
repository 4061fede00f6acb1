"""The CPU back end's parts. Every step has finished when it returns."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.status import Failure, Misrouting
from .._protocol.backend import Allocate
from .._transport.windows import Windows
from .barrier import CpuBarrier
from .memory import SharedMemory, view
from .movers import CpuMovers
from .planner import CpuPlanner
from .rail_movers import CpuRailMovers
from .rail_planner import CpuRailPlanner
from .tables import CpuTables


class CpuBackend:
    def __init__(self, settings: Settings, windows: Windows) -> None:
        self.windows = windows
        self.failure = Failure()
        self.misrouting = Misrouting()
        self.barrier = CpuBarrier(settings, windows, self.failure)
        self.planner = CpuPlanner(settings, windows, self.barrier, self.failure, self.misrouting)
        self.movers = CpuMovers(settings, windows, self.failure)
        self.rail_planner = CpuRailPlanner(settings, self.planner, self.failure)
        self.rail_movers = CpuRailMovers(settings, windows, self.failure)

    @staticmethod
    def open_memory(device: torch.device) -> SharedMemory:
        return SharedMemory()

    def allocator(self) -> Allocate:
        return lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device="cpu")

    @torch.inference_mode(False)
    def view(self, address: int, nbytes: int) -> Tensor:
        return view(address, torch.uint8, nbytes)

    def must_stay_mapped(self) -> bool:
        return False

    def begin(self, tables: CpuTables | None, host_waits: bool = False) -> None:
        """There are no streams to order."""

    def end(self) -> None:
        """There are no streams to order."""

    def wait_idle(self, seconds: float) -> bool:
        return True

    def drain(self, whole_device: bool = False) -> None:
        """Nothing is ever queued."""
