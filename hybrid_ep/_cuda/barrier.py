"""Launches the barrier's kernels (csrc/kernels/barrier.cu)."""

from __future__ import annotations

import ctypes

from torch import Tensor

from .. import _C
from .._core.config import Settings
from .._core.counters import COUNTERS_OFFSET
from .._core.payload import Cargo
from .._core.status import Failure
from .._transport.windows import Windows
from .structs import NO_SPAN, span_of
from .tables import CudaTables


class CudaBarrier:
    def __init__(
        self, settings: Settings, queue: _C.Queue, windows: Windows, failure: Failure
    ) -> None:
        self._queue = queue
        timeout_ns = int(min(settings.timeout * 1e9, 2**62))
        address = ctypes.addressof(failure)
        place = (windows.base, settings.position, settings.node_size)
        self._setup = (
            *place,
            timeout_ns,
            address,
            settings.nodes,
            windows.address(settings.position, COUNTERS_OFFSET),
        )

    def wait_done(self, signature: int) -> None:
        self._queue.wait_done(self._setup, signature, 0)

    def ready(self, signature: int, tables: CudaTables | None) -> None:
        self._queue.ready(self._setup, signature, _identity(tables))

    def lend(self, signature: int) -> None:
        self._queue.lend(self._setup, signature, 0)

    def done(self, signature: int = 0, cargo: Cargo | None = None) -> None:
        spans = NO_SPAN * 2 if cargo is None else span_of(cargo.rows) + span_of(cargo.row_scalars)
        self._queue.done(self._setup, signature, spans)

    def leave(self, signature: int) -> None:
        self._queue.leave(self._setup, signature, 0)

    def write_notes(self, signature: int, tables: CudaTables | None, notes: Tensor) -> None:
        self._queue.write_notes(self._setup, signature, _identity(tables), notes.data_ptr())

    def compare_notes(self, signature: int, tables: CudaTables | None, notes: Tensor) -> None:
        self._queue.compare_notes(self._setup, signature, _identity(tables), notes.data_ptr())

    def rest(self, network_bytes: int) -> None:
        self._queue.rest(self._setup, network_bytes)


def _identity(tables: CudaTables | None) -> int:
    return 0 if tables is None else tables.identity
