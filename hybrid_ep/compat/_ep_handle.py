"""DeepEP V2's handle, and the two layouts of rows that may lie behind it."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Buffer, combine_with_probs, dispatch, dispatch_quantized
from . import _ids
from ._by_rank import ByRank, Layout, Request, Tokens, dispatch_request
from ._cache import BufferCache
from ._streams import EventHandle, wait_for

# A dispatch's rows, their local experts in the compact layout, and their weights.
Rows = tuple[Tokens, Tensor | None, Tensor | None]


class Call(NamedTuple):
    """What a dispatch with no handle was given, checked, and where its rank stands."""

    ids: Tensor
    experts: int
    most_tokens: int
    alignment: int
    num_sms: int
    waits: bool
    rank: int
    ranks: int
    node_size: int


class Sources(NamedTuple):
    """Of the tokens that came to this rank, each counted once."""

    ends: Tensor  # running totals, for each local rank of a source
    metadata: Tensor  # each token's number in the group, -1, and its row for each column


class EPHandle:
    """Made by `ElasticBuffer.dispatch`. What only DeepEP's kernels read is None."""

    do_expand: bool
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    layout: Layout
    sources: Sources
    dst_buffer_slot_idx = token_metadata_at_forward = channel_linked_list = None

    def __init__(self, call: Call) -> None:
        self.topk_idx, self.num_experts = call.ids, call.experts
        self.num_max_tokens_per_rank, self.expert_alignment = call.most_tokens, call.alignment
        self.num_sms = call.num_sms

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self.sources.ends

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        return self.sources.metadata

    @cached_property
    def num_recv_tokens(self) -> int:
        return len(self.sources.metadata)

    def tensors(self) -> list[Any]:
        """Those that it holds now, for `record_stream`."""
        return [*vars(self).values(), self.layout.factors, self.layout.dropped]

    def dispatch(self, parts: tuple[Tensor, ...], weights: Tensor | None) -> Rows:
        raise NotImplementedError

    def combine_weights(self, weights: Tensor) -> Tensor:
        raise NotImplementedError


class CompactHandle(EPHandle):
    """A row for each token, in the order of source rank and token."""

    do_expand = False
    layout: ByRank
    _local_ids: Tensor  # a copy, since callers renumber theirs in place

    def first_dispatch(
        self,
        cache: BufferCache,
        buffer: Buffer,
        call: Call,
        parts: tuple[Tensor, ...],
        weights: Tensor | None,
    ) -> Rows:
        in_rank, per_expert = _ids.lay_out(call.ids, call.experts, call.ranks)
        got = dispatch_request(
            cache,
            buffer,
            Request(parts, in_rank, per_expert, call.ids, weights),
            rank=call.rank,
            capacity=None if call.waits else call.ranks * call.most_tokens,
            alignment=call.alignment,
            first_origin=call.rank * call.most_tokens,
        )
        assert got.ids is not None
        self.layout, self._local_ids = got.by_rank, got.ids.clone()
        self.num_recv_tokens_per_expert_list = got.counts
        self.num_expanded_tokens = sum(got.counts) if call.waits else _most_expanded_rows(call)
        counts = self.num_unaligned_recv_tokens_per_expert = _ids.count(got.per_expert)
        aligned = counts + -counts % call.alignment
        self.psum_num_recv_tokens_per_expert = aligned.cumsum(0, dtype=torch.int32)
        metadata = torch.nn.functional.pad(got.origins, (0, 1 + call.ids.shape[1]), value=-1)
        self.sources = Sources(_ends(got.per_rank[:, call.rank], call), metadata)
        return got.x, got.ids, got.weights

    def dispatch(self, parts: tuple[Tensor, ...], weights: Tensor | None) -> Rows:
        x, received = self.layout.dispatch_parts(parts, weights=weights)
        return x, self._local_ids.clone(), received.get("weights")

    def combine_weights(self, weights: Tensor) -> Tensor:
        """Each column comes from the rank of its expert, whatever the others hold there."""
        return self.layout.combine(weights.masked_fill(self._local_ids < 0, 0))


class ExpandedHandle(EPHandle):
    """A row for each route, in hybrid-ep's own order."""

    do_expand = True
    _call: Call
    _tags: Tensor  # each row's route, numbered from 1 through the group; 0 if it has none
    _arrived: EventHandle | None = None

    def first_dispatch(
        self, buffer: Buffer, call: Call, parts: tuple[Tensor, ...], weights: Tensor | None
    ) -> Rows:
        ids, capacity = call.ids, None if call.waits else _most_expanded_rows(call)
        plan = buffer.plan(ids, pad_multiple=call.alignment, capacity=capacity)
        self.layout = Layout(plan, len(ids), None if call.waits else plan.overflowed)
        # A route's tag and its weight travel as the two halves of one prob.
        first = 1 + call.rank * call.most_tokens * ids.shape[1]
        tags = torch.arange(first, first + ids.numel(), dtype=torch.int32, device=ids.device)
        probs = tags.view(torch.float32).view(ids.shape)
        if weights is not None:
            halves = torch.stack([tags.view(ids.shape), weights.view(torch.int32)], 2)
            probs = halves.view(torch.float64)[:, :, 0]
        x, _, row_probs = self.dispatch(parts, probs)
        assert row_probs is not None
        halves = row_probs.view(torch.int32).view(-1, row_probs.itemsize // 4)
        self._call, self._tags = call, halves[:, 0]

        self.num_expanded_tokens = plan.num_rows
        self.num_recv_tokens_per_expert_list = plan.split_sizes if call.waits else []
        counts = self.num_unaligned_recv_tokens_per_expert = plan.tokens_per_expert.int()
        self.psum_num_recv_tokens_per_expert = plan.expert_offsets - -counts % call.alignment
        return x, None, None if weights is None else halves[:, 1].contiguous().view(torch.float32)

    def follow(self, arrived: EventHandle | None, capturing: bool) -> None:
        """Few callers read `sources`, so it waits for the first. A graph cannot add it later."""
        if capturing:
            _ = self.sources
        self._arrived = arrived

    @cached_property
    def sources(self) -> Sources:  # type: ignore[override]
        """By sorting and searching, which unlike a scatter never make the host wait."""
        wait_for(self._arrived)
        call, device = self._call, self._tags.device
        tokens, columns = call.ranks * call.most_tokens, call.ids.shape[1]
        wanted = torch.arange(1, 1 + tokens * columns, dtype=torch.int32, device=device)
        # The extra one is past every tag, so each search finds something.
        tags, order = torch.nn.functional.pad(self._tags, (0, 1), value=len(wanted) + 1).sort()
        found = torch.searchsorted(tags, wanted)
        rows = order[found].int().where(tags[found] == wanted, -1).view(tokens, columns)
        came = (rows >= 0).any(1)
        ends = _ends(came.view(call.ranks, call.most_tokens).sum(1), call)
        origins = came.logical_not().byte().argsort(stable=True)
        if call.waits:
            origins = origins[: int(ends[-1])]
        front = torch.nn.functional.pad(origins.int()[:, None], (0, 1), value=-1)
        return Sources(ends, torch.cat([front, rows[origins]], 1))

    def dispatch(self, parts: tuple[Tensor, ...], weights: Tensor | None) -> Rows:
        if len(parts) == 1:
            rows, row_weights = dispatch(parts[0], self.layout.plan, weights)
            return rows, None, row_weights
        values, scales = parts
        rows, scales, row_weights = dispatch_quantized(
            values, self.layout.plan, weights, scales=scales
        )
        return (rows, scales), None, row_weights

    def combine_weights(self, weights: Tensor) -> Tensor:
        return combine_with_probs(weights[:, None][:, :0], self.layout.plan, weights)[1]


def _most_expanded_rows(call: Call) -> int:
    """DeepEP's size for a call that does not wait."""
    local = call.experts // call.ranks
    rows = call.ranks * call.most_tokens * min(call.ids.shape[1], local)
    rows += (call.alignment - 1) * local
    return rows + -rows % call.alignment


def _ends(per_source: Tensor, call: Call) -> Tensor:
    return per_source.reshape(-1, call.node_size).sum(0).cumsum(0, dtype=torch.int32)
