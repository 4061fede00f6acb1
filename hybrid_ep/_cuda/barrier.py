"""Launches the barrier's kernels (csrc/kernels/barrier.cu)."""

from __future__ import annotations

import ctypes

from .. import _C
from .._failure import Failure
from .._settings import Settings
from .._window import Windows
from .tables import CudaTables


class CudaBarrier:
    def __init__(
        self, settings: Settings, queue: _C.Queue, windows: Windows, failure: Failure
    ) -> None:
        self._queue = queue
        timeout_ns = int(min(settings.timeout * 1e9, 2**62))
        address = ctypes.addressof(failure)
        self._setup = (windows.base, settings.rank, settings.ranks, timeout_ns, address)

    def wait_done(self, signature: int) -> None:
        self._queue.wait_done(self._setup, signature, 0)

    def ready(self, signature: int, tables: CudaTables | None) -> None:
        self._queue.ready(self._setup, signature, 0 if tables is None else tables.identity)

    def done(self) -> None:
        self._queue.done(self._setup, 0, 0)

    def leave(self, signature: int) -> None:
        self._queue.leave(self._setup, signature, 0)
