"""One layer's dispatch and combine, in the form that the flex dispatcher calls."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from megatron.core.transformer.moe.token_dispatcher import _HybridEPManager
from torch import Tensor

import hybrid_ep

from . import _buffers, _options, _reports, _transformer_engine
from ._balance import BalancedBatch, Balancer
from ._buffers import SharedBuffer

NEEDS_CAPACITY = (
    "the host waits for the counts, unless moe_pad_expert_input_to_capacity or "
    "moe_expert_rank_capacity_factor fixes the number of rows"
)
WIRE_TYPES = ("moe_dispatch_fwd_dtype", "moe_combine_bwd_dtype")

Fp8 = bool | Literal["blockwise", "mxfp8"]


class Manager(_HybridEPManager):  # type: ignore[misc]
    """Holds a micro-batch's plan only from dispatch to combine; autograd keeps it for backward.

    It is a subclass because Megatron adds methods to its managers, and tests their class.
    Megatron's schedules read and replace `token_probs`, `routing_map` and `dispatched_probs`.
    When it finds `over_budget` set, it clears `moe_expert_rank_capacity_factor` for one step.
    The config is read at every call, because Megatron's inference changes it.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_experts: int,
        top_k: int,
        config: Any,
        announces: bool,
    ) -> None:
        # Not the base's own __init__, which needs DeepEP.
        self._built = next(_buffers.CLOCK)
        self._options = _options.current
        self._buffer_settings = self._options.for_buffer()
        self._announces = announces
        self._group = group
        self._num_experts = num_experts
        self._top_k = top_k
        self._config = config
        # What eager steps have found out, for a capture, which cannot ask the other ranks.
        self._most_tokens = 0
        self._padded_rows: dict[tuple[int, float], int] = {}
        self._plan: hybrid_ep.Plan | None = None
        self._balancer: Balancer | None = None
        self._balanced: BalancedBatch | None = None  # held as long as the plan
        self._fp8_backward: Fp8 = False
        self._row_bytes = 0  # of the plan's buffer
        self._left_out = 0  # tokens past the buffer's max_tokens, which the plan omits
        self.moe_expert_rank_capacity_factor = rank_capacity_factor(config)
        self._counts_every_row = (
            self.moe_expert_rank_capacity_factor is not None
            and _transformer_engine.splits_on_the_host(config)
        )
        # Made now and only ever changed in place, so that a graph's replays can set it.
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
        self.over_budget = torch.zeros(1, dtype=torch.bool, device=device)
        self.routing_map: Tensor | None = None
        self.token_probs: Tensor | None = None
        self.dispatched_probs: Tensor | None = None
        self.tokens_per_expert: Tensor | None = None

    def balance_with(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._buffer_settings["spare_experts"] = balancer.spare_experts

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
            routing = self._each_expert_once(routing)
            # The router gives ids, but probs for every expert.
            probs = probs.gather(1, routing.long().clamp(0, self._num_experts - 1))
        shared = _buffers.shared_buffer(
            self._group,
            self._built,
            hidden_states,
            self._top_k,
            num_experts=self._num_experts,
            device=hidden_states.device,
            num_sms=_num_sms(self._config),
            **self._buffer_settings,
        )
        if self._announces and not shared.is_announced:
            shared.is_announced = True
            least = self._balancer.min_replica_rows if self._balancer else None
            _reports.announce(shared.buffer, shared.settings["num_sms"], least)
        factor = self.moe_expert_rank_capacity_factor
        pads = self._config.moe_pad_expert_input_to_capacity
        self._left_out, self._row_bytes = 0, shared.row_bytes
        if pads and _buffers.is_capturing(routing.device):
            plan, counts = self._drop_and_pad_plan(shared, routing, probs)
            # Only an unknown router can overflow this plan, and nobody would look at a flag.
            probs = probs.masked_fill(plan.overflowed, torch.nan)
        elif factor is not None and not pads:
            plan, tokens = self._rank_capacity_plan(shared, routing, factor)
            counts, self._left_out = plan.padded_tokens_per_expert, len(routing) - tokens
            if self._counts_every_row:  # the last expert takes the unused ones, which are zeros
                counts = torch.cat([counts[:-1], plan.num_rows - counts[:-1].sum(0, keepdim=True)])
            self.over_budget = self.over_budget.to(routing.device)
            self.over_budget |= plan.overflowed
            if self._left_out:
                # Megatron runs the step again with exact plans, which reserve enough for the next.
                self.over_budget.fill_(True)
                hidden_states, probs = hidden_states[:tokens], probs[:tokens]
        else:
            plan = self._exact_plan(shared, routing)
            # On the CPU, where the experts read them without a second wait for the device.
            counts = torch.tensor(plan.split_sizes, dtype=torch.int64, device="cpu")
        fp8, self._fp8_backward = _fp8_formats(self._config, self._options)
        rows, self.dispatched_probs = hybrid_ep.dispatch(hidden_states, plan, probs, fp8=fp8)
        self._balanced = None
        if self._balancer and not has_capacity(self._config):
            self._balanced = self._balancer.begin(plan, counts)
            counts = self._balanced.own_counts
        self._plan, self.tokens_per_expert = plan, counts
        return rows

    def combine(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """A plain sum: the experts have applied the probs."""
        plan, self._plan = self._plan, None
        assert plan is not None, "combine came before dispatch"
        if self._balanced:
            hidden_states = self._balanced.before_combine(hidden_states)
        self.routing_map = self.token_probs = self.dispatched_probs = self._balanced = None
        columns, fp8 = self._row_bytes // hidden_states.itemsize, self._fp8_backward
        if hidden_states.shape[1] <= columns:
            y = hybrid_ep.combine(hidden_states, plan, fp8_backward=fp8)
        else:  # experts may return a wider type than they were given
            parts = hidden_states.split(columns, 1)
            y = torch.cat([hybrid_ep.combine(part, plan, fp8_backward=fp8) for part in parts], 1)
        return torch.nn.functional.pad(y, (0, 0, 0, self._left_out)) if self._left_out else y

    def get_permuted_hidden_states_by_experts(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._balanced and self.dispatched_probs is not None:
            return self._balanced.split(rows, self.dispatched_probs)
        return rows, self.dispatched_probs

    def get_number_of_tokens_per_expert(self) -> Tensor | None:
        return self.tokens_per_expert

    def get_restored_hidden_states_by_experts(self, rows: Tensor) -> Tensor:
        return self._balanced.join(rows) if self._balanced else rows

    def _each_expert_once(self, ids: Tensor) -> Tensor:
        """Megatron's dispatchers read ids as a map, in which a token has an expert only once."""
        repeated = (ids[:, :, None] == ids[:, None, :]).tril(-1).any(2)
        # So suspect a shape is worth the host's wait. A map's every row repeats a zero or a one.
        is_suspect = ids.shape[1] == self._num_experts > self._top_k and len(ids) > 0
        if is_suspect and repeated.any(1).all() and ids.min() >= 0:
            raise ValueError(
                f"The router's routing_map is {ids.dtype}, so it is read as expert ids, but it "
                f"has a column for each of the {self._num_experts} experts and repeats its "
                "values. Return a boolean map: routing_map.bool()."
            )
        return ids.masked_fill(repeated, -1)

    def _exact_plan(self, shared: SharedBuffer, routing: Tensor) -> hybrid_ep.Plan:
        config = self._config
        if _buffers.is_capturing(routing.device):
            raise hybrid_ep.HybridEPError(f"This MoE layer cannot be captured: {NEEDS_CAPACITY}.")
        if not has_capacity(config):
            return shared.buffer.plan(
                routing,
                pad_multiple=_pad_multiple(config),
                balance=self._balancer is not None,
                min_replica_rows=self._balancer.min_replica_rows if self._balancer else 0,
            )
        shared.reserve(top_k=self._top_k)
        plan = shared.exact_plan_and_reserve(routing, pad_multiple=_pad_multiple(config))
        if config.moe_pad_expert_input_to_capacity:
            batch = (len(routing), config.moe_expert_capacity_factor)
            self._padded_rows[batch] = max(plan.split_sizes)
        return plan

    def _rank_capacity_plan(
        self, shared: SharedBuffer, routing: Tensor, factor: float
    ) -> tuple[hybrid_ep.Plan, int]:
        """Also returns how many tokens are in the plan."""
        tokens, multiple = len(routing), _pad_multiple(self._config)
        shared.reserve(top_k=self._top_k)
        if getattr(self._config, "moe_hybridep_pad_uneven_dispatch_inputs", False):
            if not _buffers.is_capturing(routing.device):
                most = torch.tensor([tokens], device=routing.device)
                dist.all_reduce(most, dist.ReduceOp.MAX, _buffers.unwrapped(self._group))
                self._most_tokens = int(most)
                shared.reserve(tokens=self._most_tokens)
            tokens = max(tokens, self._most_tokens)
        budget = int(tokens * self._config.moe_router_topk * factor)
        capacity = budget + -budget % multiple
        return shared.static_plan(
            routing, pad_multiple=multiple, capacity=capacity, zero_unused=True
        )

    def _drop_and_pad_plan(
        self, shared: SharedBuffer, routing: Tensor, probs: Tensor
    ) -> tuple[hybrid_ep.Plan, Tensor]:
        """Under capture: a static plan and its counts, which are those of the warm-up's plan."""
        config = self._config
        rows = self._padded_rows.get((len(routing), config.moe_expert_capacity_factor))
        if rows is None:
            raise _buffers.not_warmed_up()
        # The router fills an expert up with tokens of zero prob, and one token may fill them all.
        # Rows of zeros do as well, and keep the plan's tables to `top_k` routes a token.
        plan = shared.buffer.plan(routing & (probs != 0), expert_capacity=rows, zero_unused=True)
        device = routing.device if _reads_counts_on_device(config) else "cpu"
        counts = torch.full(plan.tokens_per_expert.shape, rows, dtype=torch.int64, device=device)
        return plan, counts


def rank_capacity_factor(config: Any) -> float | None:
    return getattr(config, "moe_expert_rank_capacity_factor", None)


def has_capacity(config: Any) -> bool:
    return config.moe_pad_expert_input_to_capacity or rank_capacity_factor(config) is not None


def _reads_counts_on_device(config: Any) -> bool:
    settings = ("use_transformer_engine_op_fuser", "moe_use_grouped_tensor")
    return any(getattr(config, setting, False) for setting in settings)


def _pad_multiple(config: Any) -> int:
    # Where nothing needs padding, 0.21 answers 0, but 0.16 answers 16.
    if not (config.fp8 or config.fp4 or _reads_counts_on_device(config)):
        return 1
    return max(1, int(get_align_size_for_quantization(config)))


def _fp8_formats(config: Any, options: _options.Options) -> tuple[Fp8, Fp8]:
    """Of the tokens, and of the output's gradient."""
    both: Fp8 = False
    if options.fp8 and not _transformer_engine.keeps_this_layer_in_bf16(config):
        both = "mxfp8" if config.fp8 and config.fp8_recipe == "mxfp8" else "blockwise"
    forward, backward = (getattr(config, setting, None) == "mxfp8" for setting in WIRE_TYPES)
    return "mxfp8" if forward else both or options.fp8_dispatch, "mxfp8" if backward else both


def _num_sms(config: Any) -> int | None:
    for setting in ("moe_flex_dispatcher_num_sms", "moe_hybridep_num_sms"):
        if (chosen := getattr(config, setting, None)) is not None:
            return int(chosen)
    overlaps = config.overlap_moe_expert_parallel_comm or (
        config.moe_shared_expert_overlap and config.moe_shared_expert_intermediate_size
    )
    return _options.OVERLAP_SMS if overlaps else None
