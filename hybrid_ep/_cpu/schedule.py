"""The order of csrc/device/schedule.cuh, for one worker: writes, and reads two chunks behind."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

from .._core.layout import ceil_div
from .barrier import CpuBarrier
from .layout import CHUNK_BYTES, SLICES

_LAG = 2


class Chunk(NamedTuple):
    number: int
    of: int

    def tokens(self, batch_size: int) -> slice:
        """Of a rank that has so many."""
        size = ceil_div(batch_size, SLICES)
        slices = (number * SLICES // self.of for number in (self.number, self.number + 1))
        return slice(*(min(batch_size, size * count) for count in slices))


class Schedule:
    def __init__(self, barrier: CpuBarrier) -> None:
        self.chunk_bytes, self.jitter_ns, self.stall_ns = CHUNK_BYTES, 0, 0
        self._barrier = barrier
        self._random = random.Random()

    def count_chunks(self, most_tokens: int, token_bytes: int) -> int:
        chunk_tokens = max(1, self.chunk_bytes // max(1, token_bytes))
        return min(max(most_tokens // chunk_tokens, 1), SLICES)

    def run(
        self,
        signature: int,
        chunks: int,
        write: Callable[[Chunk], None],
        read: Callable[[Chunk], None],
    ) -> None:
        """Stops at a failure."""
        for phase in range(chunks + _LAG):
            if phase < chunks:
                self.dawdle()
                write(Chunk(phase, chunks))
                self._barrier.signal_chunk(phase)
            if self.stall_ns and phase == (chunks - 1) // 2:
                time.sleep(self.stall_ns / 1e9)
            if phase >= _LAG:
                if not self._barrier.await_chunk(signature, phase - _LAG):
                    return
                self.dawdle()
                read(Chunk(phase - _LAG, chunks))

    def dawdle(self) -> None:
        if self.jitter_ns and self._random.randrange(4) == 0:
            time.sleep((self.jitter_ns >> self._random.randrange(8)) / 1e9)
