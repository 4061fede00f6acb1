"""`deep_ep.Buffer`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

import hybrid_ep

from .. import HybridEPError, Plan, combine, dispatch, dispatch_quantized
from . import _checks as checks
from . import _ids, _scales
from ._by_rank import EXTRA_BYTES, ByRank, Request, Tokens, dispatch_request, sizes_by_rank
from ._cache import BufferCache, Sizes, likely_device, row_bytes
from ._checks import integer
from ._handle import Handle, make_handle, state_of
from ._streams import EventHandle, EventOverlap, SideStream, is_capturing

Received = tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None]
Hook = Callable[[], None] | None

_NODE_SIZE = 8
_NVFP4_PARTS = 3  # values, their blocks' scales, and each token's scale
_TOKEN_BITS = 16  # of a low-latency row's tag; the others hold its rank
# What a low-latency buffer is first built for. Planning slows as the tokens grow.
_LOW_LATENCY_TOP_K = 16
_LOW_LATENCY_MOST_TOKENS = 1024


@dataclass
class Config:
    """Only `num_sms` has an effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return hidden_bytes * num_ranks * self.num_max_nvl_chunked_recv_tokens

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        nodes = deep_ep_nodes(num_ranks)
        return 0 if nodes == 1 else hidden_bytes * nodes * self.num_max_rdma_chunked_recv_tokens


class LowLatencyHint(int):
    """Remembers what it was asked for, so that a buffer given it can be built at once."""

    sizes: tuple[int, int, int]  # tokens, hidden, experts


def deep_ep_nodes(ranks: int) -> int:
    """DeepEP's normal mode takes its forms from this count, whatever the real nodes are."""
    return ranks // _NODE_SIZE if ranks % _NODE_SIZE == 0 else 1


def low_latency_token_bytes(hidden: int, num_experts: int) -> int:
    """Just under DeepEP's, so that any size which is enough there is enough here."""
    return 8 * hidden * num_experts


def low_latency_sizes(tokens: int, hidden: int, num_experts: int) -> tuple[int, int, int]:
    tokens = integer("num_max_dispatch_tokens_per_rank", tokens, 1, 2**_TOKEN_BITS)
    return tokens, integer("hidden", hidden, 1), integer("num_experts", num_experts, 1)


@dataclass(slots=True)
class _LowLatencyState:
    plan: Plan
    routing_shape: tuple[int, ...]
    rows_shape: tuple[int, int, int]
    combine_input: Tensor | None = None


class Buffer:
    """DeepEP's interface. Arguments that are never read tune kernels that we do not have.

    Normal mode gives one row for each token and rank. Low-latency mode uses static plans in which
    each expert has rows of its own.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        checks.unsupported(enable_shrink=enable_shrink, comm=comm if group is None else None)
        self.group = group
        self.rank, self.group_size = checks.rank_and_size(group)
        self.num_nvl_bytes = integer("num_nvl_bytes", num_nvl_bytes, 0)
        self.num_rdma_bytes = integer("num_rdma_bytes", num_rdma_bytes, 0)
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._normal, self._low_latency = BufferCache(group), BufferCache(group)
        self._side = SideStream()
        if low_latency_mode and isinstance(num_rdma_bytes, LowLatencyHint):
            self.clean_low_latency_buffer(*num_rdma_bytes.sizes)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning. This reserves these sizes, so it is collective."""
        sizes = low_latency_sizes(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        self._check_experts(num_experts)
        self._low_latency_buffer(likely_device(self.group), sizes, 2 * hidden, 1)

    def destroy(self) -> None:
        """Frees the memory once this rank's queued work has run. Local, and may be repeated."""
        self._normal.close()
        self._low_latency.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which here it does on any device."""
        return True

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """For normal mode, in buffers that have not dispatched yet."""
        cls.num_sms = integer("new_num_sms", new_num_sms, 1)

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of calls with `async_finish`."""
        return self._side.stream

    def get_local_buffer_tensor(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("hybrid-ep does not support DeepEP's get_local_buffer_tensor.")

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
        self._check_experts(num_experts)
        nodes = deep_ep_nodes(self.group_size)

        def work() -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
            in_rank, per_expert = _ids.lay_out(ids, num_experts, self.group_size)
            per_node = None if nodes == 1 else _ids.count(in_rank.unflatten(1, (nodes, -1)).any(2))
            return _ids.count(in_rank), per_node, per_expert, in_rank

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
        parts = checks.parts(x, _NVFP4_PARTS)
        values = parts[0]
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("With a handle, dispatch takes no topk_idx or topk_weights.")
            by_rank = state_of(handle, ByRank, "Buffer.dispatch")
            by_rank.check_tokens("x", values)
            moved, event = self._side.run(
                lambda: by_rank.dispatch_parts(parts)[0], parts, previous_event, async_finish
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
        request = Request(parts, in_rank, per_expert, ids, weights)
        alignment = integer("expert_alignment", expert_alignment, 1)
        capacity = integer("num_worst_tokens", num_worst_tokens, 0) or None
        buffer = self._normal_buffer(request, capacity, config)
        received, event = self._side.run(
            lambda: self._dispatch(buffer, request, capacity, alignment),
            [*parts, *request[1:]],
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
        biases = checks.biases(bias, by_rank.tokens, rows)

        def work() -> tuple[Tensor, Tensor | None]:
            y = by_rank.combine(rows)
            if biases:
                y = sum(biases, y.float()).to(y.dtype)
            return y, None if weights is None else by_rank.combine(weights)

        inputs = [rows, weights, biases, by_rank.factors, by_rank.dropped]
        sums, event = self._side.run(work, inputs, previous_event, async_finish)
        return *sums, event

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
        # Callers pass NVFP4's scales with other formats too, where they mean nothing.
        checks.unsupported(
            dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, use_nvfp4=use_nvfp4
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
        buffer = self._low_latency_buffer(x.device, sizes, row_bytes(x), ids.shape[1])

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
            state = _LowLatencyState(plan, tuple(ids.shape), (*shape, hidden))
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
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int | None = None,
        threshold: int | None = None,
        num_sms: int | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """The weighted sum of each token's rows."""
        checks.unsupported(
            use_logfmt=use_logfmt,
            combine_wait_recv_cost_stats=combine_wait_recv_cost_stats,
            overlap=overlap,  # the rows would still be being computed
        )
        state = state_of(handle, _LowLatencyState, "low_latency_dispatch")
        if zero_copy and state.combine_input is None:
            raise ValueError("zero_copy needs get_next_low_latency_combine_buffer(handle) first.")
        given = state.combine_input if zero_copy else x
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
            # As in `Layout.combine`, a dropped route makes the sums NaN.
            factors = row_weights.masked_fill_(plan.overflowed, torch.nan)
            y = combine(rows.flatten(0, 1), plan, factors).masked_fill_(plan.overflowed, torch.nan)
            return y if out is None else out.copy_(y)

        inputs = [rows, ids, weights, out, plan.overflowed]
        y, event = self._side.run(work, inputs, None, async_finish)
        return y, event, _hook(return_recv_hook, event)

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """What `zero_copy` reads. An ordinary tensor, since our combine copies none."""
        state = state_of(handle, _LowLatencyState, "low_latency_dispatch")
        if state.combine_input is None:
            state.combine_input = handle[0].new_empty(state.rows_shape, dtype=torch.bfloat16)
        return state.combine_input

    def _normal_buffer(
        self, request: Request, capacity: int | None, config: Config | None
    ) -> hybrid_ep.Buffer:
        x, ranks = request.parts[0], self.group_size
        num_sms = self.num_sms if config is None else config.num_sms
        # The worst case is every rank's tokens, so it tells all of them the same size.
        tokens = max(len(x), -(-(capacity or 0) // ranks))
        # Values of 4 bits come back as 16.
        width = 4 * x.shape[1] * x.itemsize if len(request.parts) == _NVFP4_PARTS else row_bytes(x)
        need = sizes_by_rank(width + EXTRA_BYTES, tokens, ranks, request.ids)
        if capacity is not None:
            return self._normal.static(x.device, ranks, need, num_sms)
        if is_capturing(x.device):
            raise HybridEPError(
                "dispatch needs num_worst_tokens or a handle while a CUDA graph is being captured, "
                "since the host cannot wait there for the number of rows."
            )
        return self._normal.exact(x.device, ranks, need, num_sms)

    def _dispatch(
        self, buffer: hybrid_ep.Buffer, request: Request, capacity: int | None, alignment: int
    ) -> Received:
        got = dispatch_request(
            self._normal, buffer, request, rank=self.rank, capacity=capacity, alignment=alignment
        )
        if got.ids is not None and got.weights is not None:
            got.weights.masked_fill_(got.ids < 0, 0)
        ends, in_rank = got.per_rank.cumsum(0, dtype=torch.int32), request.in_rank
        items: tuple[object, ...] = (ends, None, None, got.origins[:, 0], in_rank, None)
        if deep_ep_nodes(self.group_size) > 1:
            items = (in_rank, *[None] * 5, ends[:, self.rank].contiguous(), *[None] * 3)
        return got.x, got.ids, got.weights, got.counts, make_handle(got.by_rank, *items)

    def _low_latency_buffer(
        self, device: torch.device, sizes: tuple[int, int, int], width: int, top_k: int
    ) -> hybrid_ep.Buffer:
        """One buffer serves all that `num_rdma_bytes` allows, so ranks' graphs may differ."""
        most, hidden, experts = sizes
        allowed = self.num_rdma_bytes // low_latency_token_bytes(hidden, experts)
        if_new = Sizes(0, min(allowed, _LOW_LATENCY_MOST_TOKENS), min(experts, _LOW_LATENCY_TOP_K))
        return self._low_latency.static(device, experts, Sizes(width, most, top_k), None, if_new)

    def _check_experts(self, num_experts: int) -> int:
        """Returns how many are local."""
        return checks.local_experts(num_experts, self.group_size)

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
