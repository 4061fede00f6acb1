"""One layer's dispatch and combine, in the form that the flex dispatcher calls."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from torch import Tensor

import hybrid_ep
from hybrid_ep._core.layout import round_up

from . import _buffers
from ._buffers import Purpose, SharedBuffer


class Planned(NamedTuple):
    plan: hybrid_ep.Plan
    counts: Tensor  # of each expert's rows, with its padding
    tokens: int  # the first so many are in the plan


class Planner:
    """One for each layer. It reads the config at every call, as Megatron's inference changes it."""

    def __init__(self, group: dist.ProcessGroup, top_k: int, config: Any) -> None:
        self._group = group
        self._top_k = top_k
        self._config = config
        # What eager steps have found out, for a capture, which cannot ask the other ranks.
        self._most_tokens = 0
        self._padded_rows: dict[tuple[int, float], int] = {}

    def exact(self, shared: SharedBuffer, routing: Tensor) -> Planned:
        config = self._config
        if _buffers.is_capturing(routing.device):
            raise hybrid_ep.HybridEPError(f"This MoE layer cannot be captured: {NEEDS_CAPACITY}.")
        plan = shared.plan(routing, pad_multiple=_pad_multiple(config))
        if config.moe_pad_expert_input_to_capacity:
            batch = (len(routing), config.moe_expert_capacity_factor)
            self._padded_rows[batch] = max(plan.split_sizes)
        if has_capacity(config):
            shared.catch_up(self._group, self._top_k)
        # On the CPU, where the experts read them without a second wait for the device.
        counts = torch.tensor(plan.split_sizes, dtype=torch.int64, device="cpu")
        return Planned(plan, counts, len(routing))

    def within_budget(self, shared: SharedBuffer, routing: Tensor, factor: float) -> Planned:
        """For `moe_expert_rank_capacity_factor`, whose experts read their counts on the device."""
        tokens, multiple = len(routing), _pad_multiple(self._config)
        shared.make_room(self._group, top_k=self._top_k)
        if getattr(self._config, "moe_hybridep_pad_uneven_dispatch_inputs", False):
            if not _buffers.is_capturing(routing.device):
                most = torch.tensor([tokens], device=routing.device)
                dist.all_reduce(most, dist.ReduceOp.MAX, self._group)
                self._most_tokens = int(most)
                shared.make_room(self._group, self._most_tokens)
            tokens = max(tokens, self._most_tokens)
        budget = int(tokens * self._config.moe_router_topk * factor)
        plan, planned = shared.static_plan(
            self._group,
            routing,
            pad_multiple=multiple,
            capacity=round_up(budget, multiple),
            zero_unused=True,
        )
        return Planned(plan, plan.padded_tokens_per_expert, planned)

    def padded_to_capacity(self, shared: SharedBuffer, routing: Tensor, probs: Tensor) -> Planned:
        """For drop-and-pad under capture: as many rows as the exact plan of the warm-up had."""
        config = self._config
        rows = self._padded_rows.get((len(routing), config.moe_expert_capacity_factor))
        if rows is None:
            raise _buffers.not_warmed_up()
        # The router fills an expert up with tokens of zero prob, and one token may fill them all.
        # Rows of zeros do as well, and keep the plan's tables to `top_k` routes a token.
        plan = shared.plan(routing & (probs != 0), expert_capacity=rows, zero_unused=True)
        device = routing.device if _reads_counts_on_device(config) else "cpu"
        counts = torch.full(plan.tokens_per_expert.shape, rows, dtype=torch.int64, device=device)
        return Planned(plan, counts, len(routing))


NEEDS_CAPACITY = (
    "the host waits for the counts, unless moe_pad_expert_input_to_capacity or "
    "moe_expert_rank_capacity_factor fixes the number of rows"
)


def rank_capacity_factor(config: Any) -> float | None:
    return getattr(config, "moe_expert_rank_capacity_factor", None)


def has_capacity(config: Any) -> bool:
    return config.moe_pad_expert_input_to_capacity or rank_capacity_factor(config) is not None


def _reads_counts_on_device(config: Any) -> bool:
    settings = ("use_transformer_engine_op_fuser", "moe_use_grouped_tensor")
    return any(getattr(config, setting, False) for setting in settings)


def _pad_multiple(config: Any) -> int:
    # Where nothing needs padding, 0.21 answers 0, but 0.16.1 answers 16.
    if not (config.fp8 or config.fp4 or _reads_counts_on_device(config)):
        return 1
    return max(1, int(get_align_size_for_quantization(config)))


class Manager:
    """Holds a micro-batch's plan only from dispatch to combine; autograd keeps it for backward.

    Megatron's schedules read and replace `token_probs`, `routing_map` and `dispatched_probs`.
    When it finds `over_budget` set, it clears `moe_expert_rank_capacity_factor` for one step.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_experts: int,
        top_k: int,
        config: Any,
        fp8: bool,
        timeout: float,
    ) -> None:
        self._fp8 = fp8
        self._timeout = timeout
        self._group = group
        self._num_experts = num_experts
        self._top_k = top_k
        self._config = config
        self._planner = Planner(group, top_k, config)
        self._plan: hybrid_ep.Plan | None = None
        self._left_out = 0  # tokens that the plan had no room for
        self.moe_expert_rank_capacity_factor = rank_capacity_factor(config)
        # Made now and only ever changed in place, so that a graph's replays can set it.
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
        self.over_budget = torch.zeros(1, dtype=torch.bool, device=device)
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
        """Megatron compiles this, and may capture it in a graph, so all else waits for dispatch.

        A replay runs no Python here, and restores only the dispatcher's `cudagraph_attrs`.
        """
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
        purpose = Purpose(self._num_experts, _num_sms(self._config), self._timeout)
        shared = _buffers.shared_buffer(self._group, purpose, hidden_states, self._top_k)
        factor = self.moe_expert_rank_capacity_factor
        pads = self._config.moe_pad_expert_input_to_capacity
        if pads and _buffers.is_capturing(routing.device):
            planned = self._planner.padded_to_capacity(shared, routing, probs)
            # Only an unknown router can overflow this plan, and nobody would look at a flag.
            probs = probs.masked_fill(planned.plan.overflowed, torch.nan)
        elif factor is not None and not pads:
            planned = self._planner.within_budget(shared, routing, factor)
            self.over_budget = self.over_budget.to(routing.device)
            self.over_budget |= planned.plan.overflowed
        else:
            planned = self._planner.exact(shared, routing)
        self._plan, self.tokens_per_expert, tokens = planned
        self._left_out = len(routing) - tokens
        if self._left_out:
            # Megatron runs the step again with exact plans, and they make room for the next.
            self.over_budget.fill_(True)
            hidden_states, probs = hidden_states[:tokens], probs[:tokens]
        rows, self.dispatched_probs = hybrid_ep.dispatch(
            hidden_states, planned.plan, probs, fp8=self._fp8
        )
        return rows

    def combine(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """A plain sum: the experts have applied the probs."""
        plan, self._plan = self._plan, None
        assert plan is not None, "combine came before dispatch"
        self.routing_map = self.token_probs = self.dispatched_probs = None
        y = hybrid_ep.combine(hidden_states, plan)
        return torch.nn.functional.pad(y, (0, 0, 0, self._left_out)) if self._left_out else y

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


def _num_sms(config: Any) -> int | None:
    chosen: int | None = getattr(config, "moe_flex_dispatcher_num_sms", None)
    return chosen if chosen is not None else getattr(config, "moe_hybridep_num_sms", None)
