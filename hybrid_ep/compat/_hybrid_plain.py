"""`HybridEPBuffer.dispatch` and `combine`, which leave the permute to their caller."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import integer
from .._core.config import is_capturing
from .._core.errors import HybridEPError
from . import _checks as checks
from . import _ids
from ._by_rank import ByRank, room_by_rank
from ._handle import Handle, make_handle, state_of
from ._hybrid_base import HybridBase
from ._routing import Routing, check_routing


class _Plain(NamedTuple):
    by_rank: ByRank


class PlainCalls(HybridBase):
    def dispatch(
        self,
        hidden: Tensor,
        scaling_factor: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts: int | None = None,
        probs: Tensor | None = None,
        routing_map: Tensor | None = None,
        num_dispatched_tokens_tensor: Tensor | None = None,
        num_dispatched_tokens: int | None = None,
        handle: Any = None,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Handle]:
        """A row for each token that comes here, its probs for this node's experts, its scales,
        and the handle."""
        x, scales = self._check_hidden(hidden, scaling_factor)
        experts, count = self._count_experts(None, num_of_experts), num_dispatched_tokens
        routing = check_routing(x, experts, routing_map, topk_idx, probs, topk_weights)
        if handle is None:
            by_rank, routed = self._plan(x, routing, experts, count, num_of_tokens_per_rank)
        else:
            by_rank, routed = state_of(handle, _Plain, "HybridEPBuffer.dispatch").by_rank, None
            by_rank.check_tokens("hidden", x)
            checks.same("num_dispatched_tokens", count, by_rank.plan.num_rows, "the handle's")
        extras = {"scales": scales, "probs": routing.probs_by_expert(experts), "map": routed}
        rows, received = by_rank.dispatch(x, extras)
        if handle is None:
            local_map = _share(received["map"], self.rank, self.group_size)
            if count is None:
                real = torch.tensor([len(rows)], dtype=torch.int32, device="cpu")
            else:
                real = by_rank.plan.tokens_per_expert.int()
            handle = make_handle(_Plain(by_rank), None, None, None, real, local_map, len(x), None)
        row_probs = received.get("probs")
        if row_probs is not None:
            row_probs = _share(row_probs, self.node_rank, self.num_of_nodes)
        return rows, row_probs, received.get("scales"), handle

    def combine(
        self, hidden: Tensor, probs: Tensor | None = None, handle: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """The sum of each token's rows, and of their probs as `[tokens, experts]`."""
        by_rank = state_of(handle, _Plain, "HybridEPBuffer.dispatch").by_rank
        rows = by_rank.check_rows("hidden", hidden)
        if probs is None:
            return by_rank.combine(rows), None
        width = self._local_experts * self.num_of_hybrid_ep_ranks_per_nvlink_domain
        probs = by_rank.check_rows("probs", probs, width, beside=rows)
        if self.num_of_nodes > 1:
            nodes_after = self.num_of_nodes - 1 - self.node_rank
            probs = torch.nn.functional.pad(probs, (self.node_rank * width, nodes_after * width))
        return by_rank.combine(rows), by_rank.combine(probs)

    def _plan(
        self, x: Tensor, routing: Routing, experts: int, rows: int | None, group_tokens: int | None
    ) -> tuple[ByRank, Tensor]:
        """Also returns the routing as a map."""
        routed, ranks, bad_ids = routing.given(), self.group_size, None
        ids = None if routed is routing.map else routed
        row_bytes, tokens, _ = self._room(x, 1, group_tokens)
        # A token's fp32 probs and its map travel behind it, from a 16-byte boundary.
        need = room_by_rank(row_bytes + 5 * experts + 32, tokens, ranks, ids)
        if rows is not None:
            rows = integer("num_dispatched_tokens", rows, 0)
            member = self._plain.static(x.device, ranks, need, self._num_sms)
        elif is_capturing(x.device):
            raise HybridEPError(
                "dispatch needs num_dispatched_tokens or a handle while a CUDA graph is being "
                "captured, since the host cannot wait there for the number of rows."
            )
        else:
            member = self._plain.exact(x.device, ranks, need, self._num_sms)
        if ids is not None:
            routed = _ids.count_routes(ids, experts) > 0
            bad_ids = _ids.any_out_of_range(ids, experts)
            if rows is None:
                _ids.raise_if_out_of_range(member.gather(bad_ids.int())[:, 0], experts)
        in_rank = routed.unflatten(1, (ranks, self._local_experts)).any(2)
        return ByRank(member, in_rank, rows, bad_ids), routed


def _share(matrix: Tensor, which: int, shares: int) -> Tensor:
    width = matrix.shape[1] // shares
    return matrix.narrow(1, which * width, width).contiguous()
