"""The records that the device leaves for the host, and the errors that they stand for."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Iterable

from .config import Config
from .errors import (
    ABORTED_TEXT,
    HybridEPError,
    PeerTimeout,
    RankMismatch,
    RoutingError,
    needs_absent,
)
from .limits import MAX_LOCAL_RANKS
from .signature import describe

HEALTHY, TIMEOUT, MISMATCH, RAIL_MISMATCH, ABORTED = range(5)
# A barrier that is running has answered an abort by then.
_ANSWER_SECONDS = 0.5


class RankSet(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint32 * (MAX_LOCAL_RANKS // 32)),)

    @classmethod
    def of(cls, ranks: Iterable[int]) -> RankSet:
        result = cls()
        for rank in ranks:
            result.words[rank // 32] |= 1 << rank % 32
        return result

    def ranks(self) -> list[int]:
        return [rank for rank in range(MAX_LOCAL_RANKS) if self.words[rank // 32] >> rank % 32 & 1]


class Status(ctypes.Structure):
    """Mirrors `Status` in csrc/kernels/barrier.h, which describes the fields."""

    _fields_ = (
        ("failure", ctypes.c_int64),
        ("peer", ctypes.c_int64),
        ("signature", ctypes.c_uint64),
        ("plan", ctypes.c_uint64),
        ("peer_signature", ctypes.c_uint64),
        ("peer_plan", ctypes.c_uint64),
        ("missing", RankSet),
        ("abort", ctypes.c_uint64),
        ("operations", ctypes.c_uint64),
        ("heartbeat", ctypes.c_uint64),
        ("interrupts", ctypes.c_uint64),
        ("interrupts_seen", ctypes.c_uint64),
    )
    aborted_at = math.inf  # by `Buffer.abort`

    def raise_if_abort_is_unanswered(self) -> None:
        """For the host's waits on kernels, which may be queued behind other work that is stuck."""
        if time.monotonic() > self.aborted_at + _ANSWER_SECONDS:
            raise HybridEPError(ABORTED_TEXT)

    def count_interrupts(self) -> int:
        return ctypes.c_uint64.from_address(self.interrupts).value if self.interrupts else 0

    def error(self, config: Config) -> HybridEPError:
        """For a group of one node. Among several, a node's view is too narrow to lay blame."""
        own, name, operation = config.name, config.members.name, describe(self.signature)
        if self.failure == TIMEOUT:
            missing = self.missing.ranks()
            if missing == [self.peer]:
                return PeerTimeout(f"{operation}: {own} {needs_absent(name(self.peer))}", missing)
            waited = (
                f"waited {config.timeout:g} s"
                if self.peer == config.rank
                else f"stopped because {name(self.peer)} had given up waiting"
            )
            return PeerTimeout(
                f"{operation}: {own} {waited} for {name(*missing)}. Look there for a crash or a "
                "skipped call, or raise `timeout` if it is only slow.",
                missing,
            )
        return self.mismatch(config) or HybridEPError(
            f"{operation}: {own} left the group in the middle of it."
        )

    def mismatch(self, config: Config) -> RankMismatch | None:
        if self.failure == MISMATCH:
            peer = config.node * config.local_ranks + self.peer
        elif self.failure == RAIL_MISMATCH:
            peer = self.peer * config.local_ranks + config.local_rank
        else:
            return None
        own, other, operation = config.name, config.members.name(peer), describe(self.signature)
        if self.signature != self.peer_signature:
            return RankMismatch(
                f"{own} called {operation}, but {other} called "
                f"{describe(self.peer_signature)}. Every rank must make the same calls in the "
                "same order, and agree on which inputs need gradients."
            )
        return RankMismatch(
            f"{operation}: {own} used the plan made in the buffer's step {self.plan}, but "
            f"{other} the one made in step {self.peer_plan}. Every rank must use its plans in "
            "the same order."
        )


class Misrouting(ctypes.Structure):
    """Mirrors `Misrouting` in csrc/kernels/plan.h: what static plans have dropped of a routing."""

    _fields_ = (("bad_id", ctypes.c_int64), ("top_k", ctypes.c_int64))

    def raise_once(self, config: Config, top_k: int) -> None:
        bad_id, routes = self.bad_id, self.top_k
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
        if bad_id:
            error = bad_id_error(config.rank, bad_id, config)
            raise RoutingError(f"{error} A static plan has dropped that route.")
        if routes:
            raise RoutingError(
                f"{config.name} routed a token to {routes} experts, and a static plan kept "
                f"only the first {top_k}. Build the buffer with a larger top_k, or reserve() one."
            )


def bad_id_error(rank: int, bad_id: int, config: Config) -> RoutingError:
    return RoutingError(
        f"{config.members.name(rank)} routed a token to expert {bad_id}, but ids must be from 0 to "
        f"{config.num_experts - 1}, or -1 for no expert."
    )
