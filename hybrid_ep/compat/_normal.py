"""`deep_ep.Buffer` in normal mode: one row for each token and rank."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import integer
from .._core.config import is_capturing
from .._core.errors import HybridEPError
from .._core.layout import ceil_div, round_up
from . import _checks as checks
from . import _ids
from ._buffer_base import BufferBase
from ._by_rank import ByRank, room_by_rank
from ._config import Config, deep_ep_nodes
from ._handle import Handle, make_handle, state_of
from ._pool import Member, row_bytes
from ._streams import EventOverlap

Tokens = Tensor | tuple[Tensor, Tensor]
Received = tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None]

_EXTRA_BYTES = 256  # for a token's ids and weights; more would follow in a second exchange


class _Request(NamedTuple):
    x: Tensor
    scales: Tensor | None
    in_rank: Tensor
    per_expert: Tensor
    ids: Tensor | None
    weights: Tensor | None


class NormalMode(BufferBase):
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Tokens for each rank, node and expert, and which tokens go to which ranks. Local."""
        ids = checks.tensor("topk_idx", topk_idx, (None, None), checks.IDS)
        local, nodes = self._check_experts(num_experts), deep_ep_nodes(self.group_size)

        def work() -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
            routes = _ids.count_routes(ids, num_experts)
            in_rank = routes.unflatten(1, (self.group_size, local)).any(2)
            per_node = None if nodes == 1 else _count(in_rank.unflatten(1, (nodes, -1)).any(2))
            return _count(in_rank), per_node, _count(routes), in_rank

        layout, event = self._side.run(work, [ids], previous_event, async_finish)
        return *layout, event

    def dispatch(
        self,
        x: Tokens,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """The rows, their local ids and weights, each local expert's count, and the handle."""
        values, scales = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
        values, scales = checks.tokens("x", values, "scales, as x=(values, scales)", scales)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("With a handle, dispatch takes no topk_idx or topk_weights.")
            by_rank = state_of(handle, ByRank, "Buffer.dispatch")
            by_rank.check_tokens("x", values)
            moved, event = self._side.run(
                lambda: _pair(*by_rank.dispatch(values, {"scales": scales})),
                [values, scales],
                previous_event,
                async_finish,
            )
            return moved, None, None, None, None, event

        tokens, ranks = len(values), self.group_size
        in_rank = checks.tensor(
            "is_token_in_rank", is_token_in_rank, (tokens, ranks), checks.BOOL, values
        )
        per_expert = checks.tensor(
            "num_tokens_per_expert", num_tokens_per_expert, (None,), checks.IDS, values
        )
        self._check_experts(len(per_expert))
        ids = weights = None
        if topk_idx is not None or topk_weights is not None:
            ids = checks.tensor("topk_idx", topk_idx, (tokens, None), checks.IDS, values)
            if topk_weights is not None:
                weights = checks.tensor(
                    "topk_weights", topk_weights, ids.shape, checks.FP32, values
                )
        request = _Request(values, scales, in_rank, per_expert, ids, weights)
        alignment = integer("expert_alignment", expert_alignment, 1)
        capacity = integer("num_worst_tokens", num_worst_tokens, 0) or None
        member = self._member(request, capacity, config)
        received, event = self._side.run(
            lambda: self._dispatch(member, request, capacity, alignment),
            request,
            previous_event,
            async_finish,
        )
        return *received, event

    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """The plain sums of each token's rows and biases, and of its rows of `topk_weights`."""
        by_rank = state_of(handle, ByRank, "Buffer.dispatch")
        rows, weights = by_rank.check_rows("x", x), topk_weights
        if weights is not None:
            weights = by_rank.check_rows("topk_weights", weights, None, checks.FP32, rows)
        biases = [
            checks.tensor("bias", term, (by_rank.tokens, rows.shape[1]), checks.FLOATS, rows)
            for term in (bias if isinstance(bias, tuple) else [bias])
            if term is not None
        ]

        def work() -> tuple[Tensor, Tensor | None]:
            y = by_rank.combine(rows)
            if biases:
                y = sum(biases, y.float()).to(y.dtype)
            return y, None if weights is None else by_rank.combine(weights)

        inputs = [rows, weights, biases, by_rank.factors]
        sums, event = self._side.run(work, inputs, previous_event, async_finish)
        return *sums, event

    def _member(self, request: _Request, capacity: int | None, config: Config | None) -> Member:
        x, ranks = request.x, self.group_size
        num_sms = self.num_sms if config is None else config.num_sms
        # The worst case is every rank's tokens, so it tells all of them the same size.
        tokens = max(len(x), ceil_div(capacity or 0, ranks))
        need = room_by_rank(row_bytes(x) + _EXTRA_BYTES, tokens, ranks, request.ids)
        if capacity is not None:
            return self._normal.static(x.device, ranks, need, num_sms)
        if is_capturing(x.device):
            raise HybridEPError(
                "dispatch needs num_worst_tokens or a handle while a CUDA graph is being captured, "
                "since the host cannot wait there for the number of rows."
            )
        return self._normal.exact(x.device, ranks, need, num_sms)

    def _dispatch(
        self, member: Member, request: _Request, capacity: int | None, alignment: int
    ) -> Received:
        x, scales, in_rank, per_expert, ids, weights = request
        ranks, experts = self.group_size, len(per_expert)
        local = experts // ranks
        first = self.rank * local
        bad_ids = in_rank.new_zeros(1) if ids is None else _ids.any_out_of_range(ids, experts)
        table = member.gather(torch.cat([_count(in_rank), per_expert.int(), bad_ids.int()]))
        by_rank, counts = ByRank(member, in_rank, capacity, bad_ids), []
        if capacity is None:
            # Here, where the plan has just made the host wait, and not behind the tokens.
            on_host = table.cpu()
            _ids.raise_if_out_of_range(on_host[:, -1], experts)
            totals = on_host.narrow(1, ranks + first, local).sum(0)
            counts = [round_up(total, alignment) for total in totals.tolist()]

        origins = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None]
        # Plus one, so that the zeros of an unused row name no expert.
        sent_ids = None if ids is None else ids.int() + 1
        extras = {"scales": scales, "origins": origins, "ids": sent_ids, "weights": weights}
        rows, received = by_rank.dispatch(x, extras)
        if ids is not None:
            local_ids = received["ids"].to(ids.dtype) - (first + 1)
            elsewhere = (local_ids < 0) | (local_ids >= local)
            ids = local_ids.masked_fill_(elsewhere, -1)
            weights = None if weights is None else received["weights"].masked_fill_(elsewhere, 0)

        ends = table[:, :ranks].cumsum(0, dtype=torch.int32)
        items: tuple[object, ...] = (ends, None, None, received["origins"][:, 0], in_rank, None)
        if deep_ep_nodes(ranks) > 1:
            items = (in_rank, *[None] * 5, ends[:, self.rank].contiguous(), *[None] * 3)
        return _pair(rows, received), ids, weights, counts, make_handle(by_rank, *items)


def _count(matrix: Tensor) -> Tensor:
    return matrix.sum(0, dtype=torch.int32)


def _pair(rows: Tensor, received: dict[str, Tensor]) -> Tokens:
    return (rows, received["scales"]) if "scales" in received else rows
