"""What a window records for the statistics. Mirrors csrc/counters.h, which describes the fields."""

from __future__ import annotations

import ctypes
import time

from .limits import MAX_LOCAL_RANKS

SAMPLES = 512


class Counters(ctypes.Structure):
    _fields_ = (
        ("calls", ctypes.c_uint64),
        ("rows_received", ctypes.c_uint64),
        ("rows_dropped", ctypes.c_uint64),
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


class Sample(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_uint64),
        ("rows", ctypes.c_uint32),
        ("routed_rows", ctypes.c_uint32),
        ("forward", ctypes.c_uint64),
        ("waited_ns", ctypes.c_uint64),
        ("span_ns", ctypes.c_uint64),
        ("wait_ns", ctypes.c_uint64),
    )


class History(ctypes.Structure):
    _fields_ = (
        ("dispatches", ctypes.c_uint64),
        ("since_reset", ctypes.c_uint64),
        ("first_at", ctypes.c_uint64),
        ("last_at", ctypes.c_uint64),
        ("last_waited_ns", ctypes.c_uint64),
        ("open", ctypes.c_uint64),
        ("samples", Sample * SAMPLES),
    )
    dispatches: int
    first_at: int
    last_at: int
    last_waited_ns: int
    open: int

    def record(self, counters: Counters, rows: tuple[int, int] | None, forward: bool) -> None:
        """As `record_call` in csrc/device/history.cuh."""
        now, waited = time.monotonic_ns(), counters.wait_ns
        if self.open:
            sample = self.samples[self.open - 1]
            sample.span_ns = max(now - self.last_at, 1)
            sample.wait_ns = waited - self.last_waited_ns
        self.first_at = self.first_at or now
        self.last_at, self.last_waited_ns, self.open = now, waited, 0
        if rows is None:
            return
        self.dispatches = number = self.dispatches + 1
        if _is_chosen(number, self.since_reset // SAMPLES + 1):
            self.samples[number % SAMPLES] = Sample(number, *rows, forward, waited)
            self.open = number % SAMPLES + 1
        self.since_reset += 1


def _is_chosen(number: int, odds: int) -> bool:
    mixed = number * 0x9E3779B1 % 2**32
    return (mixed ^ mixed >> 15) * 0x85EBCA6B % 2**32 * odds < 2**32
