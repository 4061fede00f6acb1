"""A random batch for the whole group, with one rank's inputs and right results.

Values are small integers, so every sum is exact in any type and order, and so is FP8.
"""

import random
from typing import Any

import torch
from torch import Tensor

from ... import Buffer
from ..._core.layout import BLOCK_VALUES, round_up
from ..oracle import Oracle

MOST_TOP_K = 8
_LARGEST = 7  # in every block, whose scale is then a power of two
_PATTERNS = 1021


def make_patterns(buffer: Buffer) -> Tensor:
    """Every token is one of these rows. The same on every rank."""
    shape, generator = (_PATTERNS, buffer.hidden_size), torch.Generator().manual_seed(0)
    patterns = torch.randint(-_LARGEST, _LARGEST + 1, shape, generator=generator, device="cpu")
    patterns[:, ::BLOCK_VALUES] = _LARGEST
    return patterns.to(buffer.device, buffer.dtype)


class Batch:
    """Every rank draws the same one. A *salt* picks the tokens' values, so stale rows are wrong."""

    def __init__(
        self,
        draw: random.Random,
        buffer: Buffer,
        rank: int,
        patterns: Tensor,
        tokens: int,
        top_k: int,
        static: bool,
    ) -> None:
        """At most so many tokens on a rank, with so many experts each."""
        ranks, experts = buffer.num_nodes * buffer.ranks_per_node, buffer.num_experts
        generator = torch.Generator().manual_seed(draw.getrandbits(32))
        ids = torch.randint(experts, (ranks, tokens, top_k), generator=generator, device="cpu")
        chance = torch.rand(ids.shape, generator=generator, device="cpu")
        ids[chance < draw.choice((0, 0, 0.4))] = draw.randrange(experts)
        ids[chance > draw.choice((1, 1, 0.7))] = -1
        counts = [draw.choice((tokens, tokens, draw.randint(0, tokens), 0)) for _ in range(ranks)]
        for source, count in enumerate(counts):
            ids[source, count:] = -1
        options = [_draw_options(draw, experts // ranks, tokens * top_k, static) for _ in counts]
        self.options, self.ids = options[rank], ids[rank, : counts[rank]].to(buffer.device)
        self._oracle = Oracle(ids, experts, options, rank, buffer.device)
        routes = torch.arange(ids.numel(), device=buffer.device).view(ids.shape)
        self._own, self._patterns, self._top_k = routes[rank, : counts[rank]], patterns, top_k
        own = slice(rank * experts // ranks, (rank + 1) * experts // ranks)
        self.own_experts = torch.arange(own.start, own.stop, device=buffer.device)
        # With nothing dropped.
        self.routed_rows = ids[ids >= 0].bincount(minlength=experts)[own].to(buffer.device)

    def tokens(self, salt: int, width: int) -> Tensor:
        return self._values(self._own[:, 0], salt, width)

    def probs(self, salt: int) -> Tensor:
        return _probs(self._own, salt)

    def rows(self, salt: int, width: int) -> Tensor:
        """What dispatching those tokens gives."""
        return self._oracle.dispatched(lambda routes: self._values(routes, salt, width))

    def row_probs(self, salt: int) -> Tensor:
        return self._oracle.dispatched(lambda routes: _probs(routes, salt))

    def kept_probs(self, salt: int) -> Tensor:
        return self.probs(salt).where(self._oracle.kept[: len(self._own)], 0)

    def sums(self, salt: int, width: int, weighted: bool) -> Tensor:
        """What combining those rows gives, with those probs for weights or with none."""
        probs = self.probs(salt) if weighted else None
        return self._oracle.combined(self.tokens(salt, width), probs)

    def weights(self, experts: Tensor, salt: int, length: int, width: int) -> Tensor:
        """`[length, width]` in fp32 for each of these experts."""
        rows = experts[..., None] + salt + torch.arange(length, device=experts.device)
        return self._patterns[rows % _PATTERNS, :width].float()

    def _values(self, routes: Tensor, salt: int, width: int) -> Tensor:
        return self._patterns[:, :width].index_select(0, (routes // self._top_k + salt) % _PATTERNS)


def _probs(routes: Tensor, salt: int) -> Tensor:
    """1 or 2."""
    return (1 + (routes + salt) % 2).float()


def _draw_options(
    draw: random.Random, local_experts: int, routes: int, static: bool
) -> dict[str, Any]:
    multiple = draw.choice((1, 1, 8, 32))
    options: dict[str, Any] = {"pad_multiple": multiple}
    if static:
        name, share = draw.choice((("capacity", 1), ("expert_capacity", local_experts)))
        rows = round_up(int(draw.choice((0.5, 1, 2)) * routes / share), multiple)
        options |= {name: rows, "zero_unused": True}
    return options
