"""DeepEP's layout of one row for each token and rank: a plan in which each rank is one expert."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import Buffer, Plan, combine, dispatch, dispatch_quantized
from . import _checks as checks
from . import _ids
from ._cache import BufferCache, Sizes

Tokens = Tensor | tuple[Tensor, ...]  # values alone, or with their scales

EXTRA_BYTES = 256  # for a token's ids and weights; more would follow in a second exchange


def sizes_by_rank(row_bytes: int, tokens: int, ranks: int, ids: Tensor | None) -> Sizes:
    """Includes the token for each rank that `BufferCache.all_gather` sends."""
    top_k = min(ranks, checks.MAX_TOP_K if ids is None else ids.shape[1])
    return Sizes(row_bytes, max(tokens, ranks), top_k)


class Layout:
    """A plan whose callers have no flag to read, so that a dropped route makes `combine` NaN."""

    def __init__(self, plan: Plan, tokens: int, dropped: Tensor | None) -> None:
        self.plan, self.tokens, self.dropped = plan, tokens, dropped
        self.factors: Tensor | None = None
        if dropped is not None:
            ones = dropped.new_ones(plan.num_rows, dtype=torch.float32)
            self.factors = ones.masked_fill_(dropped, torch.nan)

    def check_tokens(self, name: str, x: Tensor) -> None:
        checks.tensor(name, x, (self.tokens, None), None)

    def check_rows(
        self,
        name: str,
        rows: object,
        columns: int | None = None,
        dtypes: tuple[torch.dtype, ...] = checks.FLOATS,
        beside: Tensor | None = None,
    ) -> Tensor:
        return checks.tensor(name, rows, (self.plan.num_rows, columns), dtypes, beside)

    def combine(self, rows: Tensor) -> Tensor:
        """The rank that dropped a route may have no rows or no tokens, so it marks both."""
        y = combine(rows, self.plan, self.factors)
        return y if self.dropped is None else y.masked_fill_(self.dropped, torch.nan)


class ByRank(Layout):
    def __init__(
        self, buffer: Buffer, in_rank: Tensor, capacity: int | None, bad_ids: Tensor | None
    ) -> None:
        """Collective. With a capacity, nothing waits, and the unused rows are zeros."""
        plan, dropped = buffer.plan(in_rank, capacity=capacity, zero_unused=True), None
        if capacity is not None:
            dropped = plan.overflowed if bad_ids is None else plan.overflowed | bad_ids
        super().__init__(plan, len(in_rank), dropped)

    def dispatch(
        self, x: Tensor, extras: Mapping[str, Tensor | None]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`extras` have a row for each token, and travel behind it in the same exchange."""
        given = {name: extra for name, extra in extras.items() if extra is not None}
        if not given:
            return dispatch(x, self.plan)[0], {}
        if len(given) == 1:
            ((name, extra),) = given.items()
            rows, received, _ = dispatch_quantized(x, self.plan, scales=extra)
            return rows, {name: received}

        # The widest type first, so that each is aligned. Gaps could hide a mismatch between ranks.
        names = sorted(given, key=lambda name: -given[name].itemsize)
        sizes = [given[name].shape[1] * given[name].itemsize for name in names]
        starts = dict(zip(names, itertools.accumulate([0, *sizes]), strict=False))

        def place(packed: Tensor, name: str) -> Tensor:
            extra = given[name]
            return packed.view(extra.dtype).narrow(
                1, starts[name] // extra.itemsize, extra.shape[1]
            )

        width = max(1, sum(sizes))
        width += -width % given[names[0]].itemsize
        sent = x.new_empty((len(x), width), dtype=torch.uint8)
        for name in names:
            place(sent, name).copy_(given[name])
        rows, received, _ = dispatch_quantized(x, self.plan, scales=sent)
        dense = torch.contiguous_format
        return rows, {name: place(received, name).clone(memory_format=dense) for name in names}

    def dispatch_parts(
        self, parts: tuple[Tensor, ...], **extras: Tensor | None
    ) -> tuple[Tokens, dict[str, Tensor]]:
        """The same for values with any scales, which come back in the same form."""
        scales = {f"scales {index}": part for index, part in enumerate(parts[1:])}
        rows, received = self.dispatch(parts[0], {**scales, **extras})
        return (rows, *(received[name] for name in scales)) if scales else rows, received


class Request(NamedTuple):
    """The checked arguments of a dispatch that also tells each row its experts."""

    parts: tuple[Tensor, ...]
    in_rank: Tensor
    per_expert: Tensor
    ids: Tensor | None
    weights: Tensor | None


class Received(NamedTuple):
    by_rank: ByRank
    x: Tokens
    ids: Tensor | None  # local ones, and -1 for other ranks' experts
    weights: Tensor | None  # all of the token's
    origins: Tensor  # each row's token, `[rows, 1]`
    per_rank: Tensor  # rows for each source and destination
    per_expert: Tensor  # routes for each source and local expert
    counts: list[int]  # their aligned totals, if the host waited


def dispatch_request(
    cache: BufferCache,
    buffer: Buffer,
    request: Request,
    *,
    rank: int,
    capacity: int | None,
    alignment: int,
    first_origin: int = 0,
) -> Received:
    """Collective. Without a capacity the host waits, and an id out of range raises everywhere."""
    parts, in_rank, per_expert, ids, weights = request
    ranks, experts = buffer.num_experts, len(per_expert)
    local = experts // ranks
    first = rank * local
    bad_ids = in_rank.new_zeros(1) if ids is None else _ids.any_out_of_range(ids, experts)
    own = torch.cat([_ids.count(in_rank), per_expert.int(), bad_ids.int()])
    table, mine = cache.all_gather(buffer, own), slice(ranks + first, ranks + first + local)
    by_rank, counts = ByRank(buffer, in_rank, capacity, bad_ids), []
    if capacity is None:
        # Read now: the plan has just made the host wait, and no tokens are queued yet.
        on_host = table.cpu()
        _ids.raise_if_out_of_range(on_host[:, -1], experts, partial(cache.name, buffer))
        counts = [total + -total % alignment for total in on_host[:, mine].sum(0).tolist()]

    end = first_origin + len(in_rank)
    origins = torch.arange(first_origin, end, dtype=torch.int32, device=in_rank.device)[:, None]
    # Plus one, so that the zeros of an unused row name no expert.
    sent_ids = None if ids is None else ids.int() + 1
    x, received = by_rank.dispatch_parts(parts, origins=origins, ids=sent_ids, weights=weights)
    if ids is not None:
        ids = received["ids"].to(ids.dtype) - (first + 1)
        ids.masked_fill_((ids < 0) | (ids >= local), -1)
    weights, origins = received.get("weights"), received["origins"]
    return Received(by_rank, x, ids, weights, origins, table[:, :ranks], table[:, mine], counts)
