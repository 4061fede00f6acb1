"""DeepEP's layout of one row for each token and rank: a plan in which each rank is one expert."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from .. import Buffer, combine, dispatch, dispatch_quantized
from . import _checks as checks
from ._cache import Sizes


def sizes_by_rank(row_bytes: int, tokens: int, ranks: int, ids: Tensor | None) -> Sizes:
    """Includes the token for each rank that `BufferCache.all_gather` sends."""
    top_k = min(ranks, checks.MAX_TOP_K if ids is None else ids.shape[1])
    return Sizes(row_bytes, max(tokens, ranks), top_k)


class ByRank:
    def __init__(
        self, buffer: Buffer, in_rank: Tensor, capacity: int | None, bad_ids: Tensor | None
    ) -> None:
        """Collective. With a capacity, nothing waits, and the unused rows are zeros."""
        self.tokens = len(in_rank)
        self.plan = buffer.plan(in_rank, capacity=capacity, zero_unused=True)
        self.factors: Tensor | None = None
        if capacity is not None:
            # DeepEP's callers have no flag to read here, so a dropped route makes `combine` NaN.
            dropped = self.plan.overflowed if bad_ids is None else self.plan.overflowed | bad_ids
            ones = in_rank.new_ones(capacity, dtype=torch.float32)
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

    def combine(self, rows: Tensor) -> Tensor:
        return combine(rows, self.plan, self.factors)
