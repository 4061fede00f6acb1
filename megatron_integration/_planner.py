"""Which kind of plan a layer's settings call for, and the counts that its experts get."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from torch import Tensor

import hybrid_ep
from hybrid_ep._core.layout import round_up

from . import _buffers
from ._buffers import SharedBuffer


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
