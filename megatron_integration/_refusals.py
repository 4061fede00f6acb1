"""Settings that we cannot serve. They are refused when the model is built, not hours later."""

from typing import Any

import torch.distributed as dist
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP

from . import _transformer_engine
from ._balance import delays_weight_gradients
from ._buffers import unwrapped
from ._manager import NEEDS_CAPACITY, WIRE_TYPES, has_capacity
from ._replicas import cannot_balance

MAX_EXPERTS = 8192  # a buffer's limit, which it would report only at the first forward pass
_REASONS = {
    "moe_ep_invariant_combine": "the order of its sums depends on where the experts are",
    "moe_megakernel_backend": "a megakernel moves the tokens itself",
}
_ONE_EACH = "they copy each expert's own plain parameters"
_ONLY_BLOCKWISE = "their slots hold the model's own type, or blockwise FP8"
_REASONS_NOT_TO_BALANCE = {
    "moe_expert_rank_capacity_factor": "the host must know where the replicas' rows begin",
    "moe_pad_expert_input_to_capacity": "every rank has the same rows already",
    "moe_single_grouped_weight": _ONE_EACH,
    "moe_single_grouped_bias": _ONE_EACH,
    "use_transformer_engine_op_fuser": "its operators keep the weights that they first saw",
    "moe_training_matches_inference": "it computes the experts a second time, in its own way",
    "cpu_offloading": "it may read a slot after another layer has filled it",
    "fp4": _ONLY_BLOCKWISE,
    "use_kitchen": _ONLY_BLOCKWISE,
    "quant_recipe": "it chooses a precision by a module's name, and replicas have none",
}


def refuse_settings(config: Any) -> None:
    for setting, reason in _REASONS.items():
        if getattr(config, setting, None):
            raise _refusal(setting, reason)
    for setting in WIRE_TYPES:
        if (chosen := getattr(config, setting, "bf16")) not in ("bf16", "mxfp8"):
            raise _refusal(f"{setting}={chosen!r}", "it sends 'bf16' or 'mxfp8'")


def refuse_layer(config: Any, group: dist.ProcessGroup, num_experts: int) -> None:
    refuse_settings(config)
    if dist.get_backend(unwrapped(group)) == "fake":
        raise _refusal("fake_process_group", "it would wait for peers that do not exist")
    if num_experts > MAX_EXPERTS:
        raise _refusal(
            "num_moe_experts",
            f"times expert_tensor_parallel_size it is {num_experts:,}, past the limit of "
            f"{MAX_EXPERTS:,}",
        )
    if _captures_dispatch(config) and not has_capacity(config):
        raise _refusal(
            f"cuda_graph_impl={config.cuda_graph_impl!r} over whole MoE layers",
            f"{NEEDS_CAPACITY}. Set one, or capture only attn, moe_router and moe_preprocess, "
            "which in a GPTModel needs cuda_graph_impl='transformer_engine'",
        )


def refuse_balancing(layer: Any, ranks: int, spare_experts: int) -> None:
    config, experts = layer.config, layer.experts
    for setting, reason in _REASONS_NOT_TO_BALANCE.items():
        if getattr(config, setting, None):
            raise cannot_balance(setting, reason)
    if config.fp8 and config.fp8_recipe != "blockwise":
        recipe = getattr(config.fp8_recipe, "value", config.fp8_recipe)
        raise cannot_balance(f"fp8_recipe={recipe!r}", _ONLY_BLOCKWISE)
    if config.fp8_param and not _transformer_engine.transposer():
        raise cannot_balance("fp8_param", "Transformer Engine has no post_all_gather_processing")
    if getattr(config, "expert_gtp_weight_remat_size", 1) > 1:
        raise cannot_balance("expert_gtp_weight_remat_size", _ONE_EACH)
    if type(experts) not in (TEGroupedMLP, SequentialMLP):
        legacy = " (moe_use_legacy_grouped_gemm)" * (type(experts).__name__ == "GroupedMLP")
        raise cannot_balance(
            f"experts of class {type(experts).__name__}{legacy}",
            "they copy those of TEGroupedMLP and SequentialMLP",
        )
    linear = getattr(experts, "linear_fc1", None)
    has_hooks = hasattr(linear, "register_wgrad_accumulation_and_reduce_hooks")
    if delays_weight_gradients(config) and not has_hooks:
        overlap = "overlap_dispatch_backward_with_experts_wgrad"
        raise cannot_balance(
            "delay_wgrad_compute" if config.delay_wgrad_compute else overlap,
            "that needs moe_grouped_gemm, and a Transformer Engine with hooks on weight gradients",
        )
    if (blocks := ranks * (layer.num_local_experts + spare_experts)) > MAX_EXPERTS:
        raise _refusal(
            f"spare_experts={spare_experts}",
            f"{ranks} ranks would have {blocks:,} experts and slots, past the limit of "
            f"{MAX_EXPERTS:,}",
        )


def _captures_dispatch(config: Any) -> bool:
    # For inference, Megatron turns padding on later, or captures a dispatcher of its own. The
    # config of 0.16 does not say whether it will.
    kind = config.cuda_graph_impl
    pads_later = getattr(config, "moe_pad_experts_for_cuda_graph_inference", kind == "local")
    if kind == "none" or pads_later or config.transformer_impl == "inference_optimized":
        return False
    newer = hasattr(config, "cuda_graph_modules")
    scope = config.cuda_graph_modules if newer else config.cuda_graph_scope
    return not scope or any(part.name in ("moe", "full_iteration") for part in scope)


def _refusal(setting: str, reason: str) -> ValueError:
    return ValueError(f"The hybrid_ep dispatcher cannot serve {setting}: {reason}.")
