"""Where things lie in a window of host memory."""

import ctypes
from typing import NamedTuple

from .._core.config import Config
from .._core.counters import Counters, History
from .._core.layout import REPLICA_PIECE_BYTES, WIDEST_PROB_BYTES, Layout, WindowSizes, round_up
from .._core.limits import HEADER_BYTES, MAX_LOCAL_RANKS, MAX_NODES, WINDOW_STRIDE
from .._core.status import RankSet

SLICES, CHUNK_BYTES = 32, 128 * 14336  # as `kSlices` and `kChunkBytes`
SUMMARY_WORDS = 6  # a `RequiredSize`, and the shape of the routes that are published behind it


class Arrival(ctypes.Structure):
    _fields_ = (
        ("epoch", ctypes.c_uint64),
        ("signature", ctypes.c_uint64),
        ("plan", ctypes.c_uint64),
    )


class Mailbox(ctypes.Structure):
    _fields_ = (
        ("arrivals", Arrival * 2),
        ("signals", ctypes.c_uint64 * SLICES),
        ("pulled", ctypes.c_uint64),
        ("gave_up", ctypes.c_uint64),
        ("invalidated", ctypes.c_uint64),
        ("missing", RankSet),
    )


class Handshake(ctypes.Structure):
    _fields_ = (
        ("signature", ctypes.c_uint64),
        ("plan", ctypes.c_uint64),
        ("number", ctypes.c_uint64),
    )


class Header(ctypes.Structure):
    """As `WindowHeader` in csrc/host/layout.h."""

    _fields_ = (
        ("epoch", ctypes.c_uint64),
        ("pulled", ctypes.c_uint64),
        ("operations", ctypes.c_uint64),
        ("handshakes_sent", ctypes.c_uint64),
        ("mailboxes", Mailbox * MAX_LOCAL_RANKS),
        ("aborted", ctypes.c_uint64 * MAX_LOCAL_RANKS),
        ("counters", Counters),
        ("handshakes", Handshake * (2 * MAX_NODES)),
        ("history", History),
    )

    def count_call(self, rows: tuple[int, int] | None = None, forward: bool = False) -> None:
        """`rows` are the real ones of a dispatch or a combine's backward pass, and what they would
        have been without balancing."""
        self.counters.calls += 1
        self.counters.rows_received += rows[0] if rows and forward else 0
        self.history.record(self.counters, rows, forward)


class Offsets(NamedTuple):
    """Between nodes, the round buffers and the slots all start at `staged`, as planning does."""

    planning: int
    staged: int
    replicas: int
    slots: int = 0
    probs: int = 0


def handshake_offsets(config: Config) -> range:
    """One to each node, and then one from each."""
    start = Header.handshakes.offset
    return range(start, start + 2 * config.nodes * ctypes.sizeof(Handshake))


def slot_pitch(row_bytes: int) -> int:
    return round_up(row_bytes, 32)


def place(config: Config, sizes: WindowSizes) -> Layout:
    """In the order of `WindowLayout` in csrc/host/layout.h, which gives the reasons."""
    rounds, first_routes = sizes.rounds, config.max_tokens * config.top_k
    if config.nodes > 1:
        offsets = Offsets(HEADER_BYTES, HEADER_BYTES, HEADER_BYTES)
        rows_nbytes = (4 + sizes.slots_per_token) * rounds.buffer_rows * rounds.widest_pitch
        room = max(rows_nbytes, sizes.replica_bytes)
        nbytes = HEADER_BYTES + max(room, _planning_nbytes(sizes.routes))
    else:
        tokens_nbytes = sizes.max_tokens * slot_pitch(sizes.token_bytes)
        staged = HEADER_BYTES + _planning_nbytes(first_routes)
        slots = staged + (config.ranks > 1) * tokens_nbytes
        room = max(sizes.slots_per_token * tokens_nbytes, sizes.replica_bytes)
        probs = slots + room
        planning, nbytes = HEADER_BYTES, probs + sizes.routes * WIDEST_PROB_BYTES
        if sizes.routes > first_routes:
            planning, nbytes = nbytes, nbytes + _planning_nbytes(sizes.routes)
        offsets = Offsets(planning, staged, slots, slots, probs)
    pitch = room // config.spare_experts if sizes.replica_bytes else WINDOW_STRIDE
    pitch -= pitch % REPLICA_PIECE_BYTES
    return Layout(sizes, nbytes, offsets.staged, range(0), (1, 0, 0, 0), pitch, offsets)


def _planning_nbytes(routes: int) -> int:
    return round_up(8 * SUMMARY_WORDS + 2 * routes, 1024)
