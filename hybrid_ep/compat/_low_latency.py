"""`deep_ep.Buffer` in low-latency mode: static plans in which each expert has rows of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._functions import combine, dispatch, dispatch_quantized
from .._plan import Plan
from . import _checks as checks
from . import _scales
from ._buffer_base import BufferBase
from ._config import LowLatencyHint, low_latency_sizes, low_latency_token_bytes
from ._handle import Handle, make_handle, state_of
from ._pool import row_bytes
from ._streams import EventOverlap

Tokens = Tensor | tuple[Tensor, Tensor]
Hook = Callable[[], None] | None

_TOKEN_BITS = 16


@dataclass(slots=True)
class _Decoding:
    plan: Plan
    routing_shape: tuple[int, ...]
    rows_shape: tuple[int, int, int]
    lent: Tensor | None = None


class LowLatencyMode(BufferBase):
    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        sizes = low_latency_sizes(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        hint = LowLatencyHint(sizes[0] * low_latency_token_bytes(*sizes[1:]))
        hint.sizes = sizes
        return hint

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
    ) -> tuple[Tokens, Tensor, Handle, EventOverlap, Hook]:
        """`[local experts, ranks * most tokens, hidden]`, and each expert's real rows."""
        checks.lacking(
            dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats,
            use_nvfp4=use_nvfp4,
            x_global_scale=x_global_scale,
            use_ue8m0_for_sf=use_ue8m0_for_sf,
        )
        x = checks.tensor("x", x, (None, None), checks.FLOATS)
        ids = checks.tensor("topk_idx", topk_idx, (len(x), None), checks.IDS, x)
        sizes = low_latency_sizes(num_max_dispatch_tokens_per_rank, x.shape[1], num_experts)
        most, hidden, _ = sizes
        if len(x) > most:
            raise ValueError(
                f"x has {len(x)} tokens, past num_max_dispatch_tokens_per_rank={most}."
            )
        shape = (self._check_experts(num_experts), self.group_size * most)
        totals = cumulative_local_expert_recv_stats
        if totals is not None:
            checks.tensor("cumulative_local_expert_recv_stats", totals, shape[:1], checks.IDS, x)
        if use_fp8:
            if use_ue8m0 and not round_scale:
                raise ValueError("use_ue8m0 needs round_scale=True.")
            _scales.check_width(hidden, use_ue8m0)
        buffer = self._decoding_member(x.device, sizes, row_bytes(x), ids.shape[1]).buffer

        def work() -> tuple[Tokens, Tensor, Handle]:
            plan, tags = buffer.plan(ids, expert_capacity=shape[1]), self._tags(ids)
            received: Tokens
            if use_fp8:
                values, scales = (
                    _scales.quantise_by_powers_of_two(x, use_ue8m0) if round_scale else (x, None)
                )
                rows, scales, row_tags = dispatch_quantized(values, plan, tags, scales=scales)
                received = (
                    rows.unflatten(0, shape),
                    _scales.column_major(scales.unflatten(0, shape)),
                )
            else:
                rows, row_tags = dispatch(x, plan, tags)
                received = rows.unflatten(0, shape)
            counts = plan.tokens_per_expert.int()
            if totals is not None:
                totals.add_(counts)
            assert row_tags is not None
            origins = self._origins(row_tags.view(torch.int32).view(shape))
            state = _Decoding(plan, tuple(ids.shape), (*shape, hidden))
            return received, counts, make_handle(state, *origins, *sizes)

        results, event = self._side.run(work, [x, ids, totals], None, async_finish)
        return *results, event, _hook(return_recv_hook, event)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """The weighted sum of each token's rows."""
        checks.lacking(
            use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats
        )
        state = state_of(handle, _Decoding, "low_latency_dispatch")
        if zero_copy and state.lent is None:
            raise ValueError("zero_copy needs get_next_low_latency_combine_buffer(handle) first.")
        given = state.lent if zero_copy else x
        rows = checks.tensor("x", given, (*state.rows_shape[:2], None), checks.FLOATS)
        ids = checks.tensor("topk_idx", topk_idx, state.routing_shape, checks.IDS, rows)
        weights = checks.tensor("topk_weights", topk_weights, ids.shape, checks.FLOATS, rows)
        if out is not None:
            checks.tensor("out", out, (len(ids), rows.shape[2]), (rows.dtype,), rows)
        plan = state.plan

        def work() -> Tensor:
            # We weigh rows where they lie, so the weights have to go there first.
            sent = weights.float().masked_fill(ids < 0, 0)
            _, row_weights = dispatch(sent[:, :1], plan, sent)
            assert row_weights is not None
            # DeepEP's callers have no flag to read, so a dropped route makes the sums NaN.
            y = combine(
                rows.flatten(0, 1), plan, row_weights.masked_fill_(plan.overflowed, torch.nan)
            )
            return y if out is None else out.copy_(y)

        inputs = [rows, ids, weights, out, plan.overflowed]
        y, event = self._side.run(work, inputs, None, async_finish)
        return y, event, _hook(return_recv_hook, event)

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """What `zero_copy` reads. An ordinary tensor, since our combine copies none."""
        state = state_of(handle, _Decoding, "low_latency_dispatch")
        if state.lent is None:
            state.lent = handle[0].new_empty(state.rows_shape, dtype=torch.bfloat16)
        return state.lent

    def _tags(self, ids: Tensor) -> Tensor:
        """Each route's rank and token, as the bits of a prob. They are negative, so an expert's
        rows are in ascending order right through to the zeros of its unused ones."""
        first = (self.rank - self.group_size) << _TOKEN_BITS
        tags = torch.arange(first, first + len(ids), dtype=torch.int32, device=ids.device)
        return tags[:, None].expand(ids.shape).contiguous().view(torch.float32)

    def _origins(self, tags: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token; and for each expert and rank, `first row << 32 | rows`."""
        step = 1 << _TOKEN_BITS
        edges = torch.arange(
            -self.group_size * step, 1, step, dtype=torch.int32, device=tags.device
        )
        starts = torch.searchsorted(tags, edges.repeat(len(tags), 1))
        return tags & (step - 1), starts.diff().add_(starts[:, :-1], alpha=1 << 32)


def _hook(wanted: bool, event: EventOverlap) -> Hook:
    """A caller with a hook may overwrite its input at once, so the whole exchange is in line."""
    if not wanted:
        return None
    return (lambda: None) if event.event is None else event.current_stream_wait
