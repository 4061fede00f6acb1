"""The counters that a back end keeps in its window."""

from __future__ import annotations

import ctypes

from .limits import MAX_LOCAL_RANKS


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
        ("waited_for_ns", ctypes.c_uint64 * MAX_LOCAL_RANKS),
        ("began", ctypes.c_uint64),
        ("stepped", ctypes.c_uint64),
    )

    def since(self, earlier: Counters) -> Counters:
        pairs = zip(self.words(), earlier.words(), strict=True)
        return Counters.from_words([new - old for new, old in pairs])

    def words(self) -> list[int]:
        return memoryview(bytes(self)).cast("Q").tolist()

    @classmethod
    def from_words(cls, words: list[int]) -> Counters:
        return cls.from_buffer_copy((ctypes.c_uint64 * len(words))(*words))
