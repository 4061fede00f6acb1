"""The CPU back end's parts. Every step has finished when it returns."""

from __future__ import annotations

from .._failure import Failure
from .._settings import Settings
from .._window import Windows
from .barrier import CpuBarrier
from .memory import SharedMemory
from .movers import CpuMovers
from .planner import CpuPlanner, CpuTables


class CpuBackend:
    def __init__(self, settings: Settings, windows: Windows | None = None) -> None:
        self.windows = windows or Windows(SharedMemory(), settings.ranks)
        self.failure = Failure()
        self.barrier = CpuBarrier(settings, self.windows, self.failure)
        self.planner = CpuPlanner(settings, self.windows, self.barrier, self.failure)
        self.movers = CpuMovers(settings, self.windows, self.failure)

    def begin(self, tables: CpuTables | None) -> None:
        """There are no streams to order."""

    def end(self) -> None:
        """There are no streams to order."""

    def wait_idle(self, seconds: float) -> bool:
        return True

    def drain(self) -> None:
        """Nothing is ever queued."""

    def abandon(self) -> None:
        """Nothing is ever queued."""
