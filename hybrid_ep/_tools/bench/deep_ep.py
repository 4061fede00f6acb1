"""Hybrid-EP's interface, called as Megatron calls it: NVIDIA's own, and ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...compat._hybrid import HybridEPBuffer
from .cluster import Cluster
from .contenders import Unavailable
from .workload import Inputs, Workload


class _AsMegatron:
    pads = True

    def __init__(self, buffer_type: Any, workload: Workload, cluster: Cluster) -> None:
        self._pad_multiple = workload.pad_multiple
        self._local_experts = workload.experts // cluster.ranks
        limits = ("num_sms_dispatch_api", "num_sms_combine_api") if workload.num_sms else ()
        self._buffer = buffer_type(
            group=cluster.group,
            hidden_dim=workload.hidden,
            max_num_of_tokens_per_rank=workload.tokens,
            num_local_experts=self._local_experts,
            use_fp8=False,
            **dict.fromkeys(limits, workload.num_sms),
        )

    def plan_and_dispatch(self, inputs: Inputs) -> tuple[Tensor, Tensor, Any]:
        rows, probs, _, _, handle = self._buffer.dispatch_with_permute(
            hidden=inputs.x,
            routing_map=inputs.routing,
            probs=inputs.probs,
            num_of_experts_per_rank=self._local_experts,
            pad_multiple=self._pad_multiple,
        )
        return rows, probs, (handle, len(rows))

    def dispatch(self, inputs: Inputs, plan: Any) -> object:
        return self._buffer.dispatch_with_permute(
            hidden=inputs.x,
            probs=inputs.probs,
            handle=plan[0],
            pad_multiple=self._pad_multiple,
            num_permuted_tokens=plan[1],
        )

    def combine(self, rows: Tensor, plan: Any) -> Tensor:
        y: Tensor = self._buffer.combine_with_unpermute(
            hidden=rows, handle=plan[0], pad_multiple=self._pad_multiple
        )[0]
        return y


class DeepEP(_AsMegatron):
    name = "DeepEP Hybrid-EP"

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        try:
            import deep_ep

            theirs = deep_ep.HybridEPBuffer
        except (ImportError, AttributeError):
            raise Unavailable("not installed") from None
        if theirs is HybridEPBuffer:
            raise Unavailable("hybrid_ep.compat stands in for it")
        if cluster.group is None:
            raise Unavailable("needs a process group: run under torchrun")
        super().__init__(theirs, workload, cluster)


class Compat(_AsMegatron):
    name = "hybrid_ep.compat"

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        super().__init__(HybridEPBuffer, workload, cluster)


class CompatWithIds(Compat):
    """Megatron 0.21's default: int16 expert ids, with a prob for every expert."""

    name = "compat, expert ids"

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        super().__init__(workload, cluster)
        routing = workload.inputs(cluster.rank, cluster.device).routing
        self._ids = routing.float().topk(workload.top_k).indices.to(torch.int16)

    def plan_and_dispatch(self, inputs: Inputs) -> tuple[Tensor, Tensor, Any]:
        rows, probs, _, _, handle = self._buffer.dispatch_with_permute(
            hidden=inputs.x,
            topk_idx=self._ids,
            num_of_experts=inputs.probs.shape[1],
            probs=inputs.probs,
            num_of_experts_per_rank=self._local_experts,
            pad_multiple=self._pad_multiple,
        )
        return rows, probs, (handle, len(rows))
