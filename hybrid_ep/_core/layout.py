"""The sizes that a window is laid out for, and its rounds between nodes.

Where things lie in the window is each back end's own affair: csrc/host/layout.h, _cpu/layout.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .config import Config
from .limits import MAX_NODES, MAX_ROUTES, MAX_TOKENS, MAX_TOP_K, WINDOW_STRIDE

BLOCK_VALUES = 128  # whose FP8 scales fill one word; `kBlockValues` in csrc/kernels/movers.h
WIDEST_PROB_BYTES = 8

# A round between two nodes moves a quarter of a send buffer: about 300 us at 400 Gbit/s, which is
# several times what the host needs to launch it.
SEND_BUFFER_BYTES = 60_000_000
# The CPU's copies are slow beside its calls, so there shorter rounds pay, by overlapping more.
CPU_ROUND_BYTES = 2**20
_CPU_ROUNDS = 16
# Replicas pass through the window's slots, which for them are at least this large. A pass of this
# many bytes takes several times as long as its two launches.
_REPLICA_BYTES = 2**24
REPLICA_PIECE_BYTES = 6144  # `kReplicaPieceBytes` in csrc/kernels/replicate.h


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def scales_offset(value_bytes: int) -> int:
    """A token's scales travel behind its values."""
    return round_up(value_bytes, 16)


def quantized_bytes(hidden: int) -> int:
    """In every recipe, a block's scales take four bytes: an fp32, or an e8m0 for each quarter."""
    return scales_offset(hidden) + 4 * ceil_div(hidden, BLOCK_VALUES)


def wire_pitch(token_bytes: int, probs_bytes: int) -> int:
    """The bytes that a token takes between nodes. Its probs travel in the last of them."""
    return round_up(max(1, round_up(token_bytes, WIDEST_PROB_BYTES) + probs_bytes), 32)


class Rounds(NamedTuple):
    """Between nodes, each round takes the next `tokens` of every rank's tokens.

    A *send buffer* holds this rank's tokens for each other node. A *receive buffer* holds what the
    rail has for this node: this rank's own tokens, and then each other node's. Rounds alternate
    between two buffers of each kind. In one node, every field is zero.
    """

    most: int = 0
    tokens: int = 0
    span: int = 0  # the most tokens that one round brings to a forwarder
    buffer_rows: int = 0  # the same for any number of nodes
    widest_pitch: int = 0


class WindowSizes(NamedTuple):
    """What a back end has to find room for."""

    max_tokens: int
    top_k: int
    token_bytes: int  # of the widest token, with its scales
    slots_per_token: int
    routes: int  # that a rank may publish to its node
    rounds: Rounds
    start: int  # between nodes, the lowest offset of the window that may be used
    replica_bytes: int = 0  # the least room for replicas on their way

    def holds(self, tokens: int, top_k: int) -> bool:
        return tokens <= self.max_tokens and top_k <= self.top_k


@dataclass(frozen=True, slots=True)
class Layout:
    """A back end's answer. A plan keeps the layout that it was made with: that fits any later
    window, and layouts may overlap, because no data stays in a window between operations."""

    sizes: WindowSizes
    nbytes: int
    input_offset: int  # of the zero-copy input; the same in all of a buffer's layouts
    transfers: range  # the offsets that have to lie in one allocation for a graph to send them
    table_words: Sequence[int]  # of a plan: fixed, and for each token, row and received token
    replica_pitch: int  # the bytes of each replica that one pass moves
    offsets: Any  # the back end's own

    def count_passes(self, expert_bytes: int) -> int:
        return max(1, ceil_div(expert_bytes, self.replica_pitch))


def lay_out(
    config: Config,
    max_tokens: int,
    top_k: int,
    place: Callable[[WindowSizes], Layout],
    start: int = 0,
) -> Layout:
    """`place` is the back end's. Raises ValueError past the limits."""
    _check_limits(config, max_tokens, top_k)
    # A row of a few values is wider when quantised.
    token_bytes = max(config.row_bytes, quantized_bytes(config.row_bytes // 2))
    # A rank's own rows bypass the window, so a token needs a slot for each *other* rank.
    slots = min(top_k, config.local_ranks - 1)
    rounds, tokens = Rounds(), max_tokens
    if config.nodes > 1:
        rounds = _size_rounds(config, tokens, wire_pitch(token_bytes, top_k * WIDEST_PROB_BYTES))
        tokens = rounds.most * rounds.span
    replica_bytes = 0
    if config.spare_experts and config.local_ranks > 1:
        replica_bytes = max(_REPLICA_BYTES, config.spare_experts * REPLICA_PIECE_BYTES)
    routes = tokens * top_k
    layout = place(
        WindowSizes(max_tokens, top_k, token_bytes, slots, routes, rounds, start, replica_bytes)
    )
    if layout.nbytes > WINDOW_STRIDE:
        raise ValueError(
            f"{max_tokens:,} tokens x {slots} slots x {config.row_bytes:,} bytes needs a window "
            f"of {layout.nbytes:,} bytes, past the limit of {WINDOW_STRIDE:,}. Lower max_tokens."
        )
    return layout


def count_rounds(max_tokens: int, buffer_rows: int, nodes: int) -> int:
    """Two or three nodes take no more at once than four, or they would have little to overlap."""
    return max(1, ceil_div(max_tokens, buffer_rows // max(nodes, 4)))


def _size_rounds(config: Config, max_tokens: int, pitch: int) -> Rounds:
    # A small batch crosses up to eight nodes in one round.
    rows = max(MAX_NODES, min(SEND_BUFFER_BYTES // pitch, 8 * max_tokens))
    count = count_rounds(max_tokens, rows, config.nodes)
    if config.device.type == "cpu":
        count = max(count, min(_CPU_ROUNDS, max_tokens, max_tokens * pitch // CPU_ROUND_BYTES))
    tokens = max(1, ceil_div(max_tokens, count))
    return Rounds(count, tokens, config.nodes * tokens, rows, pitch)


def _check_limits(config: Config, max_tokens: int, top_k: int) -> None:
    if max_tokens > MAX_TOKENS:
        raise ValueError(f"{max_tokens:,} tokens on a rank is past the limit of {MAX_TOKENS:,}.")
    if config.nodes > 1 and config.nodes * max_tokens > MAX_TOKENS:
        raise ValueError(
            f"{config.nodes} nodes x {max_tokens:,} tokens is past the limit of {MAX_TOKENS:,} "
            "tokens on a rail. Lower max_tokens."
        )
    if top_k > MAX_TOP_K:
        raise ValueError(f"{top_k:,} experts for a token is past the top_k limit of {MAX_TOP_K:,}.")
    if config.ranks * max_tokens * top_k > MAX_ROUTES:
        raise ValueError(
            f"{config.ranks} ranks x {max_tokens:,} tokens x top_k {top_k} could put more than "
            f"the limit of {MAX_ROUTES:,} rows on one rank. Lower max_tokens or top_k."
        )
