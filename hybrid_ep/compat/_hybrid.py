"""`deep_ep.HybridEPBuffer`, and its calls that permute."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._arguments import integer, row_count
from .._core.config import is_capturing
from .._core.errors import HybridEPError
from .._core.limits import MAX_TOP_K
from .._functions import dispatch, dispatch_quantized
from .._plan import Plan
from . import _checks as checks
from . import _ids
from ._handle import Handle, make_handle, state_of
from ._hybrid_plain import PlainCalls
from ._permuted import Permuted
from ._routing import check_routing


class HybridEPBuffer(PlainCalls):
    """Hybrid-EP's interface. Arguments that are never read tune kernels that we do not have."""

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        handle: Any = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Handle]:
        """Rows grouped by expert, their probs and scales, the padded counts, and the handle."""
        x, scales = self._check_hidden(hidden, scaling_factor)
        if handle is not None:
            state = state_of(handle, Permuted, "dispatch_with_permute")
            checks.tensor("hidden", x, (state.tokens, None), None)
            checks.same("pad_multiple", pad_multiple or None, state.pad_multiple, "the handle's")
            plan, experts, index = state.plan, state.experts, state.index
            checks.same("num_permuted_tokens", num_permuted_tokens, plan.num_rows, "the handle's")
            routing = check_routing(x, experts, None, topk_idx, probs, topk_weights)
            sent = (
                routing.probs_by_expert(experts)
                if index is None
                else routing.probs_by_column(index)
            )
            return *_send(x, scales, plan, sent), state.counts, handle

        if use_host_meta is not None:
            non_blocking = not use_host_meta
        if non_blocking and num_permuted_tokens is None:
            raise ValueError("non_blocking=True needs num_permuted_tokens, the number of rows.")
        if not non_blocking and is_capturing(x.device):
            raise HybridEPError(
                "dispatch_with_permute needs non_blocking=True or a handle while a CUDA graph is "
                "being captured, since the host cannot wait there for the counts."
            )
        experts = self._count_experts(num_of_experts_per_rank, num_of_experts)
        routing = check_routing(x, experts, routing_map, topk_idx, probs, topk_weights)
        given, pad_multiple = routing.given(), integer("pad_multiple", pad_multiple or 1, 1)
        index = None if given is routing.map else _ids.as_index(given, experts)
        sent = routing.probs_by_expert(experts) if index is None else routing.probs_by_column(index)

        # From an exact plan's wait to the dispatch, the device is idle. So all else is outside.
        if num_permuted_tokens is None:
            buffer = self._exact_member(x, experts).buffer
            plan = buffer.plan(given, pad_multiple=pad_multiple)
            results = _send(x, scales, plan, sent)
            overflowed = self._never_overflowed
        else:
            plan = self._static_plan(
                x, given, experts, pad_multiple, num_permuted_tokens, num_of_tokens_per_rank
            )
            results = _send(x, scales, plan, sent)
            overflowed = plan.overflowed.int()[None]
        if non_blocking:
            counts = plan.padded_tokens_per_expert
        else:
            counts = torch.tensor(plan.split_sizes, dtype=torch.int64, device="cpu")
        state = Permuted(plan, x.shape[0], experts, pad_multiple, index, counts)
        items = (plan.tokens_per_expert, state.tokens, None, overflowed)
        return *results, counts, make_handle(state, *[None] * 7, *items)

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Any = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        non_blocking: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The plain sum of each token's rows, and their probs as `[tokens, experts]`."""
        state = state_of(handle, Permuted, "dispatch_with_permute")
        checks.same("pad_multiple", pad_multiple or None, state.pad_multiple, "the handle's")
        rows = checks.tensor("hidden", hidden, (state.plan.num_rows, None), checks.FLOATS)
        if probs is not None:
            probs = checks.tensor("probs", probs, (len(rows),), checks.FLOATS, rows)
        return state.combine(rows, probs)

    def _static_plan(
        self,
        x: Tensor,
        routing: Tensor,
        experts: int,
        pad_multiple: int,
        rows: int,
        group_tokens: int | None,
    ) -> Plan:
        rows = row_count("num_permuted_tokens", rows, pad_multiple)
        # A map may give a token every expert, as padding to a capacity does.
        top_k = routing.shape[1]
        if top_k > MAX_TOP_K:
            raise NotImplementedError(
                f"With num_permuted_tokens, hybrid-ep supports a routing_map of up to "
                f"{MAX_TOP_K} experts, not {top_k}. Give topk_idx."
            )
        need = self._room(x, top_k, group_tokens)
        buffer = self._permuting.static(x.device, experts, need, self._num_sms).buffer
        return buffer.plan(routing, pad_multiple=pad_multiple, capacity=rows, zero_unused=True)


def _send(
    x: Tensor, scales: Tensor | None, plan: Plan, probs: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if scales is None:
        return *dispatch(x, plan, probs), None
    rows, row_scales, row_probs = dispatch_quantized(x, plan, probs, scales=scales)
    return rows, row_probs, row_scales
