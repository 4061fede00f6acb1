"""A random batch for the whole group, and the right results for one rank, with no communication.

Values are small integers, so every sum is exact in any type and order, and so is FP8.
"""

from __future__ import annotations

import random
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._core.config import Settings
from ..._core.layout import BLOCK_VALUES, round_up

MOST_TOP_K = 8
_LARGEST = 7  # in every block, whose scale is then a power of two
_PATTERNS = 1021


def make_patterns(settings: Settings) -> Tensor:
    """Every token is one of these rows. The same on every rank."""
    shape, generator = (_PATTERNS, settings.hidden_size), torch.Generator().manual_seed(0)
    patterns = torch.randint(-_LARGEST, _LARGEST + 1, shape, generator=generator, device="cpu")
    patterns[:, ::BLOCK_VALUES] = _LARGEST
    return patterns.to(settings.device, settings.dtype)


class Batch:
    """Every rank draws the same one. A *salt* picks the tokens' values, so stale rows are wrong."""

    def __init__(
        self,
        draw: random.Random,
        settings: Settings,
        patterns: Tensor,
        tokens: int,
        top_k: int,
        static: bool,
    ) -> None:
        """At most so many tokens on a rank, with so many experts each."""
        ranks, rank, experts = settings.ranks, settings.rank, settings.num_experts
        self._patterns, self._device = patterns, settings.device
        generator = torch.Generator().manual_seed(draw.getrandbits(32))
        ids = torch.randint(experts, (ranks, tokens, top_k), generator=generator, device="cpu")
        chance = torch.rand(ids.shape, generator=generator, device="cpu")
        ids[chance < draw.choice((0, 0, 0.4))] = draw.randrange(experts)
        ids[chance > draw.choice((1, 1, 0.7))] = -1
        counts = [draw.choice((tokens, tokens, draw.randint(0, tokens), 0)) for _ in range(ranks)]
        for source, count in enumerate(counts):
            ids[source, count:] = -1
        options = [_draw_options(draw, settings, tokens * top_k, static) for _ in range(ranks)]
        self.options = options[rank]
        self.ids = ids[rank, : counts[rank]].to(self._device)

        # A route's number is its place in `ids`.
        routes, starts = _sort_routes(ids.view(-1), experts)
        share = settings.local_experts
        rows = [
            _lay_out(routes, starts[theirs * share : (theirs + 1) * share + 1], **options[theirs])
            for theirs in range(ranks)
        ]
        arrived = torch.cat(rows)
        kept = ids.new_zeros(ids.numel(), dtype=torch.bool).index_fill_(
            0, arrived[arrived >= 0], True
        )
        own = torch.arange(ids.numel(), device="cpu").view(ids.shape)[rank, : counts[rank]]
        self._top_k = top_k
        self._own, self._kept = own.to(self._device), kept[own].to(self._device)
        self._row_routes = rows[rank].to(self._device)
        self._real = self._row_routes >= 0

    def tokens(self, salt: int, width: int) -> Tensor:
        return self._values(self._own[:, 0], salt, width)

    def probs(self, salt: int) -> Tensor:
        """1 or 2."""
        return (1 + (self._own + salt) % 2).float()

    def rows(self, salt: int, width: int) -> Tensor:
        """What dispatching those tokens gives."""
        return self._values(self._row_routes, salt, width).where(self._real[:, None], 0)

    def row_probs(self, salt: int) -> Tensor:
        return (1 + (self._row_routes + salt) % 2).float().where(self._real, 0)

    def kept_probs(self, salt: int) -> Tensor:
        return self.probs(salt).where(self._kept, 0)

    def sums(self, salt: int, width: int, weighted: bool) -> Tensor:
        """What combining those rows gives, with those probs for weights or with none."""
        factors = self.kept_probs(salt) if weighted else self._kept
        return self.tokens(salt, width) * factors.sum(1, keepdim=True).to(self._patterns.dtype)

    def _values(self, routes: Tensor, salt: int, width: int) -> Tensor:
        return self._patterns[:, :width].index_select(0, (routes // self._top_k + salt) % _PATTERNS)


def _draw_options(
    draw: random.Random, settings: Settings, routes: int, static: bool
) -> dict[str, Any]:
    multiple = draw.choice((1, 1, 8, 32))
    options: dict[str, Any] = {"pad_multiple": multiple}
    if static:
        name, share = draw.choice((("capacity", 1), ("expert_capacity", settings.local_experts)))
        rows = round_up(int(draw.choice((0.5, 1, 2)) * routes / share), multiple)
        options |= {name: rows, "zero_unused": True}
    return options


def _sort_routes(ids: Tensor, experts: int) -> tuple[Tensor, list[int]]:
    """By expert, and where each expert's start."""
    by_expert, routes = ids.sort(stable=True)
    return routes, torch.searchsorted(by_expert, torch.arange(experts + 1, device="cpu")).tolist()


def _lay_out(routes: Tensor, starts: list[int], **options: int) -> Tensor:
    """The route of each of a rank's rows, or -1."""

    def fitted(rows: Tensor, length: int) -> Tensor:
        return torch.nn.functional.pad(rows[:length], (0, max(0, length - len(rows))), value=-1)

    blocks = []
    for start, end in pairwise(starts):
        padded = round_up(end - start, options["pad_multiple"])
        blocks.append(fitted(routes[start:end], options.get("expert_capacity", padded)))
    rows = torch.cat(blocks)
    return fitted(rows, options.get("capacity", len(rows)))
