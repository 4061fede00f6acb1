"""DeepEP V2's `ElasticBuffer`, which V2.5 calls `EPBuffer`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import Buffer, HybridEPError
from . import _checks as checks
from ._by_rank import EXTRA_BYTES, Tokens, sizes_by_rank
from ._cache import BufferCache, Sizes, likely_device, row_bytes
from ._checks import integer
from ._ep_handle import Call, CompactHandle, EPHandle, ExpandedHandle, Rows
from ._streams import (
    Event,
    EventHandle,
    EventOverlap,
    SideStream,
    check_event,
    is_capturing,
    wait_for,
)

_HINT_MULTIPLE = 2**21  # bytes, as DeepEP's sizes are
_TMA_BYTES = 16
_CPU_SMS = 20  # callers only pass it back
_QUEUE_PAIRS = 1  # likewise


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"hybrid-ep does not support DeepEP's {name}: it provides only dispatch and combine."
        )

    return refuse


class ElasticBuffer:
    """DeepEP V2's interface. Arguments that are never read tune kernels that we do not have.

    Positional arguments are in V2.1's order, and what later versions added is passed by keyword.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int | None = None,
        num_gpu_timeout_secs: int | None = None,
        explicitly_destroy: bool = False,
        *,
        lb_allocation_plan_or_num_bytes: Any = 0,
    ) -> None:
        checks.unsupported(num_cpu_bytes=num_cpu_bytes or None)
        self.group = group
        self.rank_idx, self.num_ranks = checks.rank_and_size(group)
        hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self.resize(hint if num_bytes is None else num_bytes, lb_allocation_plan_or_num_bytes)
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or _QUEUE_PAIRS
        self.explicitly_destroy = explicitly_destroy
        self._row_bytes = 2 * hidden
        limits = {"cpu": num_cpu_timeout_secs, "gpu": num_gpu_timeout_secs}
        timeout = max(
            (checks.seconds(f"num_{of}_timeout_secs", s) for of, s in limits.items() if s),
            default=None,
        )
        self._compact = BufferCache(group, timeout=timeout)
        self._expanded = BufferCache(group, timeout=timeout)
        self._side = SideStream()

        # Callers read the nodes at once. Only a dispatch gives `num_sms`, so this one is tiny.
        found = self._any_buffer()
        self.num_rdma_ranks, self.num_nvlink_ranks = found.num_nodes, found.ranks_per_node
        self.num_scaleup_ranks = self.num_nvlink_ranks if allow_hybrid_mode else self.num_ranks
        self.num_scaleout_ranks = self.num_ranks // self.num_scaleup_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )

    def destroy(self) -> None:
        """Frees the memory once this rank's queued work has run. Local, and may be repeated."""
        self._compact.close()
        self._expanded.close()

    def resize(self, num_bytes: int, lb_allocation_plan_or_num_bytes: Any = 0) -> None:
        """Only records the size, because each dispatch makes the room that it needs."""
        checks.unsupported(lb_allocation_plan_or_num_bytes=lb_allocation_plan_or_num_bytes or None)
        self.num_bytes = integer("num_bytes", num_bytes, 0)

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup | None,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """About a window's size in one node. Callers compare it, to decide on a new buffer."""
        ranks = checks.rank_and_size(group)[1]
        copies = min(ranks, 1 + (integer("num_topk", num_topk, 0) or ranks))
        tokens = integer("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        size = max(1, tokens * copies * 2 * integer("hidden", hidden, 0))
        return size + -size % _HINT_MULTIPLE

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """hybrid-ep's default among several ranks."""
        device = likely_device(self.group)
        if device.type == "cpu":
            return _CPU_SMS
        return int(torch.cuda.get_device_properties(device).multi_processor_count) // 3

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return _QUEUE_PAIRS

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of calls with `async_with_compute_stream`."""
        return self._side.stream

    def barrier(
        self,
        use_comm_stream: bool = True,
        with_cpu_sync: bool = False,
        sequential: bool = True,
        *,
        wait_comm_stream: bool = True,
    ) -> None:
        """The current stream waits until every rank's has come this far."""
        buffer = self._any_buffer()
        word = torch.zeros(1, dtype=torch.int32, device=buffer.device)
        self._side.run(lambda: self._compact.all_gather(buffer, word), [word], None, False)
        if with_cpu_sync:
            buffer.check()

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        *,
        defer_epilogue: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap] | EventOverlap:
        """The rows, their local ids unless expanded, their weights, the handle and the event."""
        _check_streams(previous_event, previous_event_before_epilogue)
        _check_deferral(defer_epilogue, async_with_compute_stream)
        parts, weights = checks.parts(x, 2), topk_weights
        if handle is None:
            ids = checks.tensor("topk_idx", topk_idx, (len(parts[0]), None), checks.IDS, parts[0])
        else:
            sizes = (num_experts, num_max_tokens_per_rank, expert_alignment)
            _check_reuse(handle, topk_idx, do_cpu_sync, do_expand, sizes)
            handle.layout.check_tokens("x", parts[0])
            ids = handle.topk_idx
        if weights is not None:
            weights = checks.tensor("topk_weights", weights, ids.shape, checks.FP32, parts[0])
        inputs: list[Any] = [*parts, ids, weights]

        if handle is None:
            waits = do_cpu_sync is None or bool(do_cpu_sync)
            call = self._check_call(
                ids, num_experts, num_max_tokens_per_rank, expert_alignment, num_sms, waits
            )
            if (totals := cumulative_local_expert_recv_stats) is not None:
                shape = (call.experts // call.ranks,)
                checks.tensor("cumulative_local_expert_recv_stats", totals, shape, checks.IDS, ids)
                inputs.append(totals)
            send = self._prepare(call, parts, weights, totals, do_expand, do_handle_copy)
        else:
            inputs.append(handle.tensors())
            send = partial(_send_again, handle, parts, weights)

        def work() -> tuple[Any, ...]:
            wait_for(previous_event_before_epilogue)
            made, (received, *routing) = send()
            if use_tma_aligned_col_major_sf and isinstance(received, tuple):
                received = (received[0], _column_major(received[1]))
            return received, *routing, made, made.tensors()

        (*results, made, _), event = self._side.run(
            work, inputs, previous_event, async_with_compute_stream
        )
        if handle is None and isinstance(made, ExpandedHandle):
            made.follow(event.event, is_capturing(ids.device))
        return _deliver((*results, made), event, defer_epilogue)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        defer_epilogue: bool = False,
        use_fp32_output: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap] | EventOverlap:
        """The plain sums of each token's rows and biases, its weights, and the event."""
        _check_streams(previous_event, previous_event_before_epilogue)
        _check_deferral(defer_epilogue, async_with_compute_stream)
        _check_handle(handle)
        layout, weights = handle.layout, topk_weights
        rows = layout.check_rows("x", x)
        if weights is not None:
            shape = (len(rows),) if handle.do_expand else (len(rows), handle.topk_idx.shape[1])
            weights = checks.tensor("topk_weights", weights, shape, checks.FP32, rows)
        biases = checks.biases(bias, layout.tokens, rows)

        def work() -> tuple[Tensor, Tensor | None]:
            wait_for(previous_event_before_epilogue)
            if use_fp32_output and rows.itemsize < 4:
                # In halves, each of which fits the buffer's row at twice the bytes.
                halves = rows.split(max(1, rows.shape[1] // 2), 1)
                y = torch.cat([layout.combine(half.float()) for half in halves], 1)
            else:
                y = layout.combine(rows)
            if biases:
                y = sum(biases, y.float()).to(y.dtype)
            return y, None if weights is None else handle.combine_weights(weights)

        inputs = [rows, weights, biases, handle.tensors()]
        results, event = self._side.run(work, inputs, previous_event, async_with_compute_stream)
        return _deliver(results, event, defer_epilogue)

    def _any_buffer(self) -> Buffer:
        """The compact layout's, in which each rank is one expert."""
        least = Sizes(row_bytes=1, tokens=self.num_ranks, top_k=1)
        return self._compact.exact(likely_device(self.group), self.num_ranks, least, None)

    def _check_call(
        self, ids: Tensor, experts: Any, most: Any, alignment: Any, num_sms: Any, waits: bool
    ) -> Call:
        ranks = self.num_ranks
        experts = checks.local_experts(experts, ranks) * ranks
        most = self.num_max_tokens_per_rank if most is None else most
        if len(ids) > (most := integer("num_max_tokens_per_rank", most, 0)):
            raise ValueError(f"x has {len(ids)} tokens, past num_max_tokens_per_rank={most}.")
        if waits and is_capturing(ids.device):
            raise HybridEPError(
                "dispatch needs do_cpu_sync=False or a handle while a CUDA graph is being "
                "captured, since the host cannot wait there for the number of rows."
            )
        alignment = integer("expert_alignment", 1 if alignment is None else alignment, 1)
        num_sms = integer("num_sms", num_sms, 0) or self.get_theoretical_num_sms(experts, 1)
        place = (self.rank_idx, ranks, self.num_scaleup_ranks)
        return Call(ids, experts, most, alignment, num_sms, waits, *place)

    def _prepare(
        self,
        call: Call,
        parts: tuple[Tensor, ...],
        weights: Tensor | None,
        totals: Tensor | None,
        expand: bool,
        copy_ids: bool,
    ) -> Callable[[], tuple[EPHandle, Rows]]:
        """Builds or grows the buffer now, and returns the work for the stream."""
        width = max(self._row_bytes, row_bytes(parts[0]))
        if expand:
            cache, experts = self._expanded, call.experts
            need = Sizes(width, call.most_tokens, call.ids.shape[1])
        else:
            cache, experts = self._compact, call.ranks
            need = sizes_by_rank(width + EXTRA_BYTES, call.most_tokens, call.ranks, call.ids)
        provide = cache.exact if call.waits else cache.static
        buffer = provide(call.ids.device, experts, need, call.num_sms)

        def send() -> tuple[EPHandle, Rows]:
            handle: EPHandle
            if expand:
                handle = expanded = ExpandedHandle(call)
                rows = expanded.first_dispatch(buffer, call, parts, weights)
            else:
                handle = compact = CompactHandle(call)
                rows = compact.first_dispatch(cache, buffer, call, parts, weights)
            if copy_ids:
                handle.topk_idx = call.ids.clone()
            if totals is not None:
                totals.add_(handle.num_unaligned_recv_tokens_per_expert)
            return handle, rows

        return send


# Engram, pipeline transfers, all-gathers, and DeepEP's own copying of experts.
for _name in (
    "get_engram_storage_size_hint", "engram_write", "engram_fetch",
    "get_pp_buffer_size_hint", "pp_set_config", "pp_send", "pp_recv",
    "get_agrs_num_max_session_bytes", "get_agrs_buffer_size_hint", "create_agrs_session",
    "destroy_agrs_session", "agrs_new_session", "agrs_set_config", "agrs_get_inplace_tensor",
    "all_gather",
    "lb_get_theoretical_num_sms", "lb_get_redundancy_mapping", "lb_prefetch_weights",
    "lb_reduce_grads",
):  # fmt: skip
    setattr(ElasticBuffer, _name, refusal(_name))


def get_logical_domain_size(
    group: dist.ProcessGroup | None, allow_hybrid_mode: bool = True
) -> tuple[int, int]:
    """Nodes, and ranks in each. Collective."""
    buffer = ElasticBuffer(group, allow_hybrid_mode=allow_hybrid_mode)
    buffer.destroy()
    return buffer.get_logical_domain_size()


def get_physical_domain_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return get_logical_domain_size(group)


def _check_streams(previous_event: object, before_epilogue: object) -> None:
    """Before a buffer is built, which is collective."""
    check_event("previous_event", previous_event)
    check_event("previous_event_before_epilogue", before_epilogue)


def _check_deferral(defer_epilogue: bool, is_async: bool) -> None:
    if defer_epilogue and not is_async:
        raise ValueError("defer_epilogue needs async_with_compute_stream=True.")


def _check_handle(handle: object) -> None:
    if not isinstance(handle, EPHandle):
        raise TypeError(
            f"handle must be one that ElasticBuffer.dispatch returned, not {type(handle).__name__}."
        )


def _check_reuse(
    handle: EPHandle, ids: object, waits: object, expand: bool, sizes: tuple[int | None, ...]
) -> None:
    _check_handle(handle)
    if ids is not None or waits:
        raise ValueError("With a handle, dispatch takes no topk_idx, and no do_cpu_sync=True.")
    if bool(expand) != handle.do_expand:
        raise ValueError(f"do_expand is {expand}, but must be {handle.do_expand}: the handle's.")
    names = ("num_experts", "num_max_tokens_per_rank", "expert_alignment")
    for name, given in zip(names, sizes, strict=True):
        checks.same(name, given, getattr(handle, name), "the handle's")


def _send_again(
    handle: EPHandle, parts: tuple[Tensor, ...], weights: Tensor | None
) -> tuple[EPHandle, Rows]:
    return handle, handle.dispatch(parts, weights)


def _deliver(
    results: tuple[Any, ...], event: EventOverlap, deferred: bool
) -> tuple[Any, ...] | EventOverlap:
    """Our calls have no epilogue, so deferring it only hands the results over later."""
    if not deferred:
        return *results, event
    event.register_hook_after_wait(lambda: results)
    return event


def _column_major(scales: Tensor) -> Tensor:
    """Each column starts on a boundary that TMA can load from."""
    rows, columns = scales.shape
    stride = rows + -rows % max(1, _TMA_BYTES // scales.itemsize)
    return scales.new_empty((columns, stride))[:, :rows].T.copy_(scales)
