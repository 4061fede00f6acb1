"""`deep_ep.HybridEPBuffer`."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import (
    HybridEPError,
    Plan,
    combine,
    combine_with_probs,
    dispatch,
    dispatch_quantized,
)
from . import _checks as checks
from . import _ids
from ._by_rank import ByRank, sizes_by_rank
from ._cache import BufferCache, Sizes, likely_device, row_bytes
from ._checks import integer
from ._handle import Handle, make_handle, state_of
from ._streams import is_capturing

_USUAL_TOP_K = 8


class Routing(NamedTuple):
    """A call's checked arguments. A map takes precedence over ids, and probs over weights."""

    map: Tensor | None
    ids: Tensor | None
    probs: Tensor | None  # [tokens, experts]
    weights: Tensor | None  # of the ids' shape

    def given(self) -> Tensor:
        routing = self.ids if self.map is None else self.map
        if routing is None:
            raise ValueError("Give routing_map, topk_idx or handle.")
        return routing

    def probs_by_expert(self, experts: int) -> Tensor | None:
        if self.weights is None or self.ids is None:
            return self.probs
        return _ids.spread_routed(self.ids, self.weights, experts)

    def probs_by_column(self, index: Tensor) -> Tensor | None:
        if self.probs is not None:
            return self.probs.gather(1, index)
        if self.weights is None:
            return None
        return checks.tensor("topk_weights", self.weights, tuple(index.shape), None)


def check_routing(
    x: Tensor, experts: int, routing_map: Any, topk_idx: Any, probs: Any, topk_weights: Any
) -> Routing:
    tokens, weights = x.shape[0], None
    if routing_map is not None:
        routing_map = checks.tensor("routing_map", routing_map, (tokens, experts), checks.BOOL, x)
    if topk_idx is not None:
        topk_idx = checks.tensor("topk_idx", topk_idx, (tokens, None), checks.IDS, x)
    if probs is not None:
        probs = checks.tensor("probs", probs, (tokens, experts), checks.FLOATS, x)
    elif topk_weights is not None:
        if topk_idx is None:
            raise ValueError("topk_weights needs topk_idx.")
        weights = checks.tensor("topk_weights", topk_weights, topk_idx.shape, checks.FLOATS, x)
    return Routing(routing_map, topk_idx, probs, weights)


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """A boolean map and fp32 probs, without the ids that name no expert. Differentiable."""
    ids = checks.tensor("topk_idx", topk_idx, (num_of_tokens, None), checks.IDS)
    experts = integer("num_of_experts", num_of_experts, 1)
    routed = _ids.count_routes(ids, experts) > 0
    if topk_weights is None:
        return routed, None
    checks.tensor("topk_weights", topk_weights, ids.shape, checks.FLOATS, ids)
    return routed, _ids.spread_routed(ids, topk_weights.float(), experts)


@dataclass(slots=True)
class _Permuted:
    """Behind a handle of `dispatch_with_permute`."""

    plan: Plan
    tokens: int
    experts: int
    pad_multiple: int
    index: Tensor | None  # of a plan made from ids
    counts: Tensor


class _Plain(NamedTuple):
    """Behind a handle of `dispatch`."""

    by_rank: ByRank


class HybridEpConfigInstance:
    """Callers take its `topk` to mean that `HybridEPBuffer` accepts expert ids."""

    topk = 0


@dataclass(frozen=True)
class BufferConfig:
    """What a `HybridEPBuffer` was built for. Callers read it to decide on building another."""

    hidden_dim: int
    max_num_of_tokens_per_rank: int
    num_of_experts_per_rank: int
    num_of_ranks_per_node: int
    num_of_nodes: int


@dataclass(frozen=True)
class Configurer:
    buffer_config: BufferConfig


class HybridEPBuffer:
    """Hybrid-EP's interface. Arguments that are never read tune kernels that we do not have."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        self.group = group
        self.rank, self.group_size = checks.rank_and_size(group)
        self._row_bytes = 2 * integer("hidden_dim", hidden_dim, 1)
        self._tokens = integer("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0)
        self._local_experts = integer("num_local_experts", num_local_experts, 1)
        limits = {"dispatch": num_sms_dispatch_api, "combine": num_sms_combine_api}
        self._num_sms = max(
            (integer(f"num_sms_{of}_api", sms, 1) for of, sms in limits.items() if sms is not None),
            default=None,
        )
        self._permuting = BufferCache(group, num_of_hybrid_ep_ranks_per_nvlink_domain)
        self._plain = BufferCache(group, num_of_hybrid_ep_ranks_per_nvlink_domain)

        # Built now, because callers read the number of nodes at once.
        device, experts = likely_device(group), self._local_experts * self.group_size
        need = Sizes(self._row_bytes, self._tokens, min(experts, _USUAL_TOP_K))
        node_size = self._permuting.exact(device, experts, need, self._num_sms).ranks_per_node
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = node_size
        self.num_of_nodes = self.group_size // node_size
        self.node_rank, self.local_rank = divmod(self.rank, node_size)
        sizes = (self._row_bytes // 2, self._tokens, self._local_experts)
        self.configurer = Configurer(BufferConfig(*sizes, node_size, self.num_of_nodes))
        # Copied from the host, which waits for it, so any stream may read it.
        self._never_overflowed = torch.tensor([0], dtype=torch.int32, device=device)

    def empty_jit_cache(self) -> None:
        """There is none: nothing is compiled at run time."""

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
            by_rank, routed = self._plan_by_rank(x, routing, experts, count, num_of_tokens_per_rank)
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
            state = state_of(handle, _Permuted, "dispatch_with_permute")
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

        if num_permuted_tokens is None:
            need = self._sizes(x, min(experts, _USUAL_TOP_K))
            buffer = self._permuting.exact(x.device, experts, need, self._num_sms)
            # The device is idle from this plan's wait to the dispatch, so nothing comes between.
            plan = buffer.plan(given, pad_multiple=pad_multiple)
            results = _send(x, scales, plan, sent)
            overflowed = self._never_overflowed
        else:
            rows = _check_capacity(num_permuted_tokens, pad_multiple, given)
            # A map may give a token every expert, as padding to a capacity does.
            need = self._sizes(x, given.shape[1], num_of_tokens_per_rank)
            buffer = self._permuting.static(x.device, experts, need, self._num_sms)
            plan = buffer.plan(given, pad_multiple=pad_multiple, capacity=rows, zero_unused=True)
            results = _send(x, scales, plan, sent)
            overflowed = plan.overflowed.int()[None]
        if non_blocking:
            counts = plan.padded_tokens_per_expert
        else:
            counts = torch.tensor(plan.split_sizes, dtype=torch.int64, device="cpu")
        state = _Permuted(plan, x.shape[0], experts, pad_multiple, index, counts)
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
        state = state_of(handle, _Permuted, "dispatch_with_permute")
        checks.same("pad_multiple", pad_multiple or None, state.pad_multiple, "the handle's")
        rows = checks.tensor("hidden", hidden, (state.plan.num_rows, None), checks.FLOATS)
        if probs is None:
            return combine(rows, state.plan), None
        probs = checks.tensor("probs", probs, (len(rows),), checks.FLOATS, rows)
        y, probs = combine_with_probs(rows, state.plan, probs)
        if state.index is not None:
            probs = _ids.spread(state.index, probs, state.experts)
        return y, probs

    def _plan_by_rank(
        self, x: Tensor, routing: Routing, experts: int, rows: int | None, group_tokens: int | None
    ) -> tuple[ByRank, Tensor]:
        """Also returns the routing as a map."""
        routed, ranks, bad_ids = routing.given(), self.group_size, None
        ids = None if routed is routing.map else routed
        row_bytes, tokens, _ = self._sizes(x, 1, group_tokens)
        # A token's fp32 probs and its map travel behind it, from a 16-byte boundary.
        need = sizes_by_rank(row_bytes + 5 * experts + 32, tokens, ranks, ids)
        if rows is not None:
            rows = integer("num_dispatched_tokens", rows, 0)
            buffer = self._plain.static(x.device, ranks, need, self._num_sms)
        elif is_capturing(x.device):
            raise HybridEPError(
                "dispatch needs num_dispatched_tokens or a handle while a CUDA graph is being "
                "captured, since the host cannot wait there for the number of rows."
            )
        else:
            buffer = self._plain.exact(x.device, ranks, need, self._num_sms)
        if ids is not None:
            routed = _ids.count_routes(ids, experts) > 0
            bad_ids = _ids.any_out_of_range(ids, experts)
            if rows is None:
                flags = self._plain.all_gather(buffer, bad_ids.int())[:, 0]
                _ids.raise_if_out_of_range(flags, experts, partial(self._plain.name, buffer))
        in_rank = routed.unflatten(1, (ranks, self._local_experts)).any(2)
        return ByRank(buffer, in_rank, rows, bad_ids), routed

    @staticmethod
    def _check_hidden(hidden: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Hybrid-EP moves scales only with 8-bit tokens, and its callers pass them regardless."""
        if isinstance(hidden, Tensor) and hidden.itemsize > 1:
            return checks.tensor("hidden", hidden, (None, None), checks.FLOATS), None
        return checks.tokens("hidden", hidden, "scaling_factor", scales)

    def _count_experts(self, per_rank: int | None, total: int | None) -> int:
        if per_rank is None:
            per_rank = self._local_experts
        experts = integer("num_of_experts_per_rank", per_rank, 1) * self.group_size
        checks.same("num_of_experts", total, experts, "the local experts times the ranks")
        return experts

    def _sizes(self, x: Tensor, top_k: int, group_tokens: int | None = None) -> Sizes:
        tokens = x.shape[0]
        if group_tokens is not None:
            tokens = integer("num_of_tokens_per_rank", group_tokens, tokens)
        return Sizes(max(self._row_bytes, row_bytes(x)), max(self._tokens, tokens), top_k)


def _share(matrix: Tensor, which: int, shares: int) -> Tensor:
    width = matrix.shape[1] // shares
    return matrix.narrow(1, which * width, width).contiguous()


def _check_capacity(given: Any, pad_multiple: int, routing: Tensor) -> int:
    rows = integer("num_permuted_tokens", given, 0)
    if rows % pad_multiple:
        raise ValueError(
            f"num_permuted_tokens={rows} must be a multiple of pad_multiple={pad_multiple}."
        )
    if routing.shape[1] > checks.MAX_TOP_K:
        raise NotImplementedError(
            f"With num_permuted_tokens, hybrid-ep supports a routing_map of up to "
            f"{checks.MAX_TOP_K} experts, not {routing.shape[1]}. Give topk_idx."
        )
    return rows


def _send(
    x: Tensor, scales: Tensor | None, plan: Plan, probs: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if scales is None:
        return *dispatch(x, plan, probs), None
    rows, row_scales, row_probs = dispatch_quantized(x, plan, probs, scales=scales)
    return rows, row_probs, row_scales
