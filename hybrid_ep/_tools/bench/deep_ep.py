"""Hybrid-EP's interface, called as Megatron calls it: NVIDIA's own, and ours."""

from typing import Any

import torch
from torch import Tensor

from ...compat._hybrid import HybridEPBuffer
from .cluster import Cluster
from .contenders import Unavailable
from .workload import Inputs, Workload


class _AsMegatron:
    pads = True

    def __init__(
        self, buffer_type: Any, workload: Workload, cluster: Cluster, **options: Any
    ) -> None:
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
            **options,
        )

    def plan_and_dispatch(self, inputs: Inputs, **options: Any) -> tuple[Tensor, Tensor, Any]:
        rows, probs, _, _, handle = self._buffer.dispatch_with_permute(
            hidden=inputs.x,
            probs=inputs.probs,
            num_of_experts_per_rank=self._local_experts,
            pad_multiple=self._pad_multiple,
            **(options or {"routing_map": inputs.routing}),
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
            raise Unavailable("needs a process group: give --ranks, or run under torchrun")
        # It would end the process on any of these.
        if workload.dtype is not torch.bfloat16 or workload.hidden % 16 or workload.experts % 4:
            raise Unavailable("needs bf16, a hidden size that 16 divides, and experts that 4 does")
        if workload.tokens % 4:
            raise Unavailable("needs a number of tokens that 4 divides")
        options: dict[str, int] = {"enable_custom_allgather": True}
        if workload.num_sms:
            # All blocks of its planning kernel must be resident at once, beside other ranks' too.
            options["num_sms_preprocessing_api"] = workload.num_sms
            # Its permute waits for no other block, so ranks on one GPU can let it use every SM.
            if cluster.ranks_on_gpu == 1:
                options["num_blocks_permute"] = options["num_blocks_unpermute"] = workload.num_sms
        super().__init__(theirs, workload, cluster, **options)

    def static_dispatch(self, inputs: Inputs, num_rows: int) -> tuple[Tensor, Tensor, Any]:
        return self.plan_and_dispatch(
            inputs, routing_map=inputs.routing, num_permuted_tokens=num_rows, non_blocking=True
        )


class Compat(_AsMegatron):
    name = "hybrid_ep.compat"

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        super().__init__(HybridEPBuffer, workload, cluster)


class CompatWithIds(Compat):
    """Megatron 0.21's default: int16 expert ids, with a prob for every expert."""

    name = "compat, expert ids"

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        super().__init__(workload, cluster)
        self._ids = workload.ids(cluster.rank, cluster.device).to(torch.int16)

    def plan_and_dispatch(self, inputs: Inputs, **options: Any) -> tuple[Tensor, Tensor, Any]:
        experts = inputs.probs.shape[1]
        return super().plan_and_dispatch(inputs, topk_idx=self._ids, num_of_experts=experts)
