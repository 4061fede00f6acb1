"""The record that a failed barrier leaves for the host, and the error that it stands for."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

from ._errors import HybridEPError, PeerTimeout, RankMismatch, name_ranks
from ._limits import MAX_RANKS
from ._signature import describe

HEALTHY, TIMEOUT, MISMATCH, ABANDONED = range(4)


class RankSet(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint32 * (MAX_RANKS // 32)),)

    @classmethod
    def of(cls, ranks: Iterable[int]) -> RankSet:
        result = cls()
        for rank in ranks:
            result.words[rank // 32] |= 1 << rank % 32
        return result

    def ranks(self) -> list[int]:
        return [rank for rank in range(MAX_RANKS) if self.words[rank // 32] >> rank % 32 & 1]


class Failure(ctypes.Structure):
    """Mirrors `Failure` in csrc/kernels/barrier.h, which describes the fields."""

    _fields_ = (
        ("kind", ctypes.c_int64),
        ("peer", ctypes.c_int64),
        ("signature", ctypes.c_uint64),
        ("plan", ctypes.c_uint64),
        ("peer_signature", ctypes.c_uint64),
        ("peer_plan", ctypes.c_uint64),
        ("missing", RankSet),
        ("abandon", ctypes.c_uint64),
    )

    def error(self, rank: int, timeout: float) -> HybridEPError:
        operation = describe(self.signature)
        if self.kind == TIMEOUT:
            missing = self.missing.ranks()
            if missing == [self.peer]:
                return PeerTimeout(
                    f"{operation}: rank {rank} needs rank {self.peer}, which has exited or was "
                    "interrupted. Its own error says why.",
                    missing,
                )
            waited = (
                f"rank {rank} waited {timeout:g} s"
                if self.peer == rank
                else f"rank {rank} stopped because rank {self.peer} had given up waiting"
            )
            return PeerTimeout(
                f"{operation}: {waited} for {name_ranks(missing)}. Look there for a crash or a "
                "skipped call, or raise `timeout` if it is only slow.",
                missing,
            )
        if self.kind == MISMATCH:
            if self.signature != self.peer_signature:
                return RankMismatch(
                    f"rank {rank} called {operation}, but rank {self.peer} called "
                    f"{describe(self.peer_signature)}. Every rank must make the same calls in "
                    "the same order, and agree on which inputs need gradients."
                )
            return RankMismatch(
                f"{operation}: rank {rank} used the plan made in the buffer's operation "
                f"{self.plan}, but rank {self.peer} the one made in operation {self.peer_plan}. "
                "Every rank must use its plans in the same order."
            )
        return HybridEPError(f"{operation}: rank {rank} left the group in the middle of it.")
