"""One layer's dispatch and combine, in the form that the flex dispatcher calls."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from torch import Tensor

import hybrid_ep

from ._buffers import shared_buffer


class Manager:
    """Holds a micro-batch's plan only from dispatch to combine; autograd keeps it for backward.

    Megatron's schedules read and replace `token_probs`, `routing_map` and `dispatched_probs`.
    """

    def __init__(
        self, group: dist.ProcessGroup, num_experts: int, top_k: int, config: Any, fp8: bool
    ) -> None:
        self._fp8 = fp8
        self._group = group
        self._num_experts = num_experts
        self._top_k = top_k
        self._config = config
        self._plan: hybrid_ep.Plan | None = None
        self.routing_map: Tensor | None = None
        self.token_probs: Tensor | None = None
        self.dispatched_probs: Tensor | None = None
        self.tokens_per_expert: Tensor | None = None

    def setup_metadata(
        self,
        routing_map: Tensor,
        probs: Tensor,
        padding_mask: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> None:
        """Megatron compiles this, and may capture it in a graph, so planning waits for dispatch."""
        routing = routing_map.flatten(1)
        # With a capacity, masked tokens have already been counted against it and keep their rows.
        if padding_mask is not None and self._config.moe_expert_capacity_factor is None:
            # The mask is batch-first, and tokens are sequence-first.
            masked = padding_mask.transpose(0, 1).reshape(-1, 1).bool()
            routing = routing.masked_fill(masked, False if routing.dtype is torch.bool else -1)
        self.routing_map, self.token_probs = routing, probs.flatten(1)

    def dispatch(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        routing, probs = self.routing_map, self.token_probs
        assert routing is not None and probs is not None, "dispatch came before setup_metadata"
        if routing.dtype is not torch.bool:
            # The router gives ids, but probs for every expert.
            probs = probs.gather(1, routing.long().clamp(0, self._num_experts - 1))
        buffer = shared_buffer(
            self._group, hidden_states, self._num_experts, self._top_k, _num_sms(self._config)
        )
        self._plan = plan = buffer.plan(routing, pad_multiple=_pad_multiple(self._config))
        # On the CPU, where the experts read them without a second wait for the device.
        self.tokens_per_expert = torch.tensor(plan.split_sizes, dtype=torch.int64, device="cpu")
        rows, self.dispatched_probs = hybrid_ep.dispatch(hidden_states, plan, probs, fp8=self._fp8)
        return rows

    def combine(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """A plain sum: the experts have applied the probs."""
        plan, self._plan = self._plan, None
        assert plan is not None, "combine came before dispatch"
        self.routing_map = self.token_probs = self.dispatched_probs = None
        return hybrid_ep.combine(hidden_states, plan)

    def get_permuted_hidden_states_by_experts(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        return rows, self.dispatched_probs

    def get_number_of_tokens_per_expert(self) -> Tensor | None:
        return self.tokens_per_expert

    def get_restored_hidden_states_by_experts(self, rows: Tensor) -> Tensor:
        return rows

    def wrap_layer_input(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def finalize_layer_output(self, output: Tensor) -> Tensor:
        return output


def _pad_multiple(config: Any) -> int:
    # Where nothing needs padding, 0.21 answers 0, but 0.16.1 answers 16.
    needs = ("fp8", "fp4", "use_transformer_engine_op_fuser", "moe_use_grouped_tensor")
    if not any(getattr(config, setting, None) for setting in needs):
        return 1
    return max(1, int(get_align_size_for_quantization(config)))


def _num_sms(config: Any) -> int | None:
    chosen: int | None = getattr(config, "moe_flex_dispatcher_num_sms", None)
    return chosen if chosen is not None else getattr(config, "moe_hybridep_num_sms", None)
