"""The counters that a back end keeps in its window."""

from __future__ import annotations

import ctypes

from .layout import NOTES_OFFSET
from .limits import MAX_NODE_SIZE


class Counters(ctypes.Structure):
    """Mirrors `Counters` in csrc/counters.h, which describes the fields."""

    _fields_ = (
        ("calls", ctypes.c_uint64),
        ("rows_received", ctypes.c_uint64),
        ("network_bytes", ctypes.c_uint64),
        ("mover_ns", ctypes.c_uint64),
        ("span_ns", ctypes.c_uint64),
        ("wait_ns", ctypes.c_uint64),
        ("rail_wait_ns", ctypes.c_uint64),
        ("waited_for_ns", ctypes.c_uint64 * MAX_NODE_SIZE),
        ("began", ctypes.c_uint64),
        ("stepped", ctypes.c_uint64),
    )

    def since(self, earlier: Counters) -> Counters:
        now, then = (memoryview(bytes(counters)).cast("Q") for counters in (self, earlier))
        words = [new - old for new, old in zip(now, then, strict=True)]
        return Counters.from_buffer_copy((ctypes.c_uint64 * len(words))(*words))


COUNTERS_OFFSET = NOTES_OFFSET - ctypes.sizeof(Counters)
