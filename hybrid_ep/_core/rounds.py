"""A plan's rounds between nodes: which tokens each one takes, and what it sends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .layout import Banks, ceil_div


class Round(NamedTuple):
    """As dispatch sees it. Combine moves the same rows the other way."""

    number: int
    last: bool
    first_token: int  # of this rank
    tokens: int
    own: int  # tokens that this rank relays to its own node; they come first in the relayed bank
    sent: list[int]  # tokens to each node; none to its own
    received: list[int]

    @property
    def relayed(self) -> int:
        return self.own + sum(self.received)


def list_rounds(
    banks: Banks,
    node: int,
    tokens: int,
    most_tokens: int,
    sizes: Sequence[tuple[list[int], list[int]]],
) -> list[Round]:
    """Every rank runs as many as the one with the most tokens needs. `sizes` has, for each round,
    the tokens sent to and received from each node, this rank's own included."""
    count = max(1, ceil_div(most_tokens, banks.round_tokens))
    rounds = []
    for number, (sent, received) in enumerate(sizes[:count]):
        own, sent[node], received[node] = sent[node], 0, 0
        first = min(tokens, number * banks.round_tokens)
        length = min(tokens - first, banks.round_tokens)
        rounds.append(Round(number, number == count - 1, first, length, own, sent, received))
    return rounds


def list_full_rounds(banks: Banks, node: int, nodes: int, tokens: int) -> list[Round]:
    """A static plan's. The host knows no counts, so each is as large as it could be."""
    full = [banks.round_tokens] * nodes
    sizes = [(full.copy(), full.copy()) for _ in range(banks.rounds)]
    return list_rounds(banks, node, tokens, banks.rounds * banks.round_tokens, sizes)
