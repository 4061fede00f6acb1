"""Where things lie in a window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .config import Settings
from .limits import MAX_NODES, MAX_ROUTES, MAX_TOKENS, MAX_TOP_K, WINDOW_STRIDE

CONTROL_BYTES = 16384
NOTE_BYTES = 24  # `RailNote` in csrc/kernels/barrier.h
NOTES_OFFSET = CONTROL_BYTES - 2 * MAX_NODES * NOTE_BYTES  # outgoing, then incoming
BANKS_OFFSET = CONTROL_BYTES
_WIDEST_SCALAR = 8
BLOCK_VALUES = 128  # that share a scale; `kBlockValues` in csrc/kernels/movers.h

# A round between two nodes moves a quarter of a bank: about 300 us at 400 Gbit/s, which is
# several times what the host needs to launch it.
_BANK_BYTES = 60_000_000
# The CPU's copies are slow beside its calls, so there shorter rounds pay, by overlapping more.
CPU_ROUND_BYTES = 2**20
_CPU_ROUNDS = 16
_BANKS = 4  # two relayed, then two packed


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def window_pitch(row_bytes: int) -> int:
    """Bytes from one slot of a window to the next: whole 32-byte sectors, so none is shared."""
    return round_up(row_bytes, 32)


def scales_offset(value_bytes: int) -> int:
    """A token's scales travel behind its values."""
    return round_up(value_bytes, 16)


def widest_token(settings: Settings) -> int:
    """In bytes. A row of a few values is wider when quantised."""
    values = settings.row_bytes // 2
    return max(settings.row_bytes, scales_offset(values) + 4 * ceil_div(values, BLOCK_VALUES))


def tail_offset(row_bytes: int) -> int:
    """In a bank, a token's probs follow its row, so that one transfer carries both."""
    return round_up(row_bytes, _WIDEST_SCALAR)


def bank_pitch(row_bytes: int, tail_bytes: int) -> int:
    return window_pitch(max(1, tail_offset(row_bytes) + tail_bytes))


@dataclass(frozen=True)
class Banks:
    """Between nodes, each round takes the next `round_tokens` of every rank's tokens.

    A *packed* bank holds this rank's tokens for each other node, by node. A *relayed* bank holds
    what the rail has for this node: this rank's own tokens, and then each other node's. Rounds
    take turns in two banks of each kind, and the slots lie behind them.
    """

    rows: int  # of one bank; the same for any number of nodes
    rounds: int
    round_tokens: int
    span: int  # the most tokens that one round brings to a relay

    def relayed_row(self, index: int) -> int:
        return index % 2 * self.rows

    def packed_row(self, index: int) -> int:
        return (2 + index % 2) * self.rows

    @property
    def slots_row(self) -> int:
        return _BANKS * self.rows


@dataclass(frozen=True)
class Layout:
    """The same on every rank. In one node: control, the first layout's planning, staged tokens,
    slots, scalars, and a grown layout's planning. So no layout has rows where another plans, and
    staged tokens have a place that only staging writes. Among several nodes: control, then banks
    and slots, with planning on top of them.

    A plan keeps the layout that it was made with. It fits any later window, and layouts may overlap
    each other freely, because no data stays in a window from one operation to the next.
    """

    max_tokens: int
    top_k: int
    routes: int  # that a rank may publish to its node
    slots_per_token: int
    staged_offset: int
    slots_offset: int
    scalars_offset: int
    planning_offset: int
    nbytes: int
    banks: Banks | None

    def holds(self, tokens: int, top_k: int) -> bool:
        return tokens <= self.max_tokens and top_k <= self.top_k


def lay_out(
    settings: Settings, max_tokens: int, top_k: int, planning_bytes: Callable[[int, int], int]
) -> Layout:
    """Raises ValueError past the limits. `planning_bytes(routes, rounds)` is the back end's."""
    _check_limits(settings, max_tokens, top_k)
    # A rank's own rows bypass the window, so a token needs a slot for each *other* rank.
    slots = min(top_k, settings.node_size - 1)
    if settings.nodes == 1:
        banks, routes = None, max_tokens * top_k
        first_routes = settings.max_tokens * settings.top_k
        staged = round_up(CONTROL_BYTES + planning_bytes(first_routes, 0), 1024)
        pitch = window_pitch(widest_token(settings))
        slots_at = round_up(staged + max_tokens * min(slots, 1) * pitch, 1024)
        scalars = round_up(slots_at + max_tokens * slots * pitch, 128)
        planning, nbytes = CONTROL_BYTES, round_up(scalars + routes * _WIDEST_SCALAR, 128)
        if routes > first_routes:
            planning, nbytes = nbytes, nbytes + planning_bytes(routes, 0)
    else:
        pitch = bank_pitch(widest_token(settings), top_k * _WIDEST_SCALAR)
        banks = _size_banks(settings, max_tokens, pitch)
        routes, planning = banks.rounds * banks.span * top_k, BANKS_OFFSET
        staged = slots_at = scalars = 0
        rows_bytes = (_BANKS + slots) * banks.rows * pitch
        nbytes = BANKS_OFFSET + max(rows_bytes, planning_bytes(routes, banks.rounds))
    if nbytes > WINDOW_STRIDE:
        raise ValueError(
            f"{max_tokens:,} tokens x {slots} slots x {settings.row_bytes:,} bytes needs a window "
            f"of {nbytes:,} bytes, past the limit of {WINDOW_STRIDE:,}. Lower max_tokens."
        )
    return Layout(
        max_tokens, top_k, routes, slots, staged, slots_at, scalars, planning, nbytes, banks
    )


def count_rounds(max_tokens: int, bank_rows: int, nodes: int) -> int:
    """Two or three nodes take no more at once than four, or they would have little to overlap."""
    return max(1, ceil_div(max_tokens, bank_rows // max(nodes, 4)))


def _size_banks(settings: Settings, max_tokens: int, pitch: int) -> Banks:
    # A small batch crosses up to eight nodes in one round.
    rows = max(MAX_NODES, min(_BANK_BYTES // pitch, 8 * max_tokens))
    rounds = count_rounds(max_tokens, rows, settings.nodes)
    if settings.device.type == "cpu":
        rounds = max(rounds, min(_CPU_ROUNDS, max_tokens, max_tokens * pitch // CPU_ROUND_BYTES))
    round_tokens = max(1, ceil_div(max_tokens, rounds))
    return Banks(rows, rounds, round_tokens, settings.nodes * round_tokens)


def _check_limits(settings: Settings, max_tokens: int, top_k: int) -> None:
    if max_tokens > MAX_TOKENS:
        raise ValueError(f"{max_tokens:,} tokens on a rank is past the limit of {MAX_TOKENS:,}.")
    if settings.nodes > 1 and settings.nodes * max_tokens > MAX_TOKENS:
        raise ValueError(
            f"{settings.nodes} nodes x {max_tokens:,} tokens is past the limit of {MAX_TOKENS:,} "
            "tokens on a rail. Lower max_tokens."
        )
    if top_k > MAX_TOP_K:
        raise ValueError(f"{top_k:,} experts for a token is past the top_k limit of {MAX_TOP_K:,}.")
    if settings.ranks * max_tokens * top_k > MAX_ROUTES:
        raise ValueError(
            f"{settings.ranks} ranks x {max_tokens:,} tokens x top_k {top_k} could put more than "
            f"the limit of {MAX_ROUTES:,} rows on one rank. Lower max_tokens or top_k."
        )
